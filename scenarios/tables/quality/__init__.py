"""Data quality checks on a table's columns."""
