"""Kernel stages that all action models share."""
