"""Solvers for the group thresholds that meet a fairness constraint."""
