"""Arithmetic formulas on features: derived features and decline rules."""
