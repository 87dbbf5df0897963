"""Compilation, caching, memory and thread utilities."""
