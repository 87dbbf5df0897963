"""Report of a single run."""
