"""Fairness and accuracy metrics, with confidence intervals and permutation tests."""
