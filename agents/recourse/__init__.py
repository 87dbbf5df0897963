"""Recourse solvers, which build each row's Pareto frontier of actions for one type of scorer."""
