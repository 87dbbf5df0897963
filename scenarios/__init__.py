"""Scenarios: the settings of a simulation, and the data that they name."""
