"""Presentation of results as text, tables and figures."""
