"""Sources of agents and training data: a table's rows, or synthetic Gaussian groups."""
