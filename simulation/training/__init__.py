"""Training of the decision-maker's scorers and thresholds."""
