"""Action models: the ways in which applicants can change their features."""
