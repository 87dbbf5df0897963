"""Recourse solver for tree ensembles."""
