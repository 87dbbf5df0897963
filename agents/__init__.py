"""Applicants' behaviour in a round, from one source for the CPU and the GPU."""
