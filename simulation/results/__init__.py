"""Result tables, run records, and their storage."""
