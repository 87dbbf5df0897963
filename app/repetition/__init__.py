"""Repetition of a saved run or audit, and its comparison with the original."""
