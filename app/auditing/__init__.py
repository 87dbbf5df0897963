"""Bias detection and mitigation on one table, without strategic responses."""
