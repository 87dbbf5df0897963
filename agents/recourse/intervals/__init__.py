"""Recourse through derived features and decline rules, by branch and bound on intervals."""
