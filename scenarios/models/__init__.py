"""Construction of scorers, from a user's fitted model or by fitting one."""
