"""Report of a parameter sweep."""
