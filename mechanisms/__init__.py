"""Scorers, training, thresholds and fairness metrics."""
