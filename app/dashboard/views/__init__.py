"""Views of one round of a run. The size of a view is independent of the number of agents."""
