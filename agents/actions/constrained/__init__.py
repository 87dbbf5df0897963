"""Actions within feature constraints, selected from Pareto frontiers."""
