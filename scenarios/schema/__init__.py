"""Pydantic models of a scenario's sections."""
