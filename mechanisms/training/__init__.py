"""Data splits, and the training of unconstrained, blinded and constrained scorers."""
