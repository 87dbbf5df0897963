"""Replication of the papers' results."""
