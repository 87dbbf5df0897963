"""Actions along the minimum-cost direction of a linear scorer."""
