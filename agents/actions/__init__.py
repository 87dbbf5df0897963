"""Actions by which applicants change their scores, and their costs."""
