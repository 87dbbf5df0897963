"""Studies of many runs: sensitivity analysis, disclosure design and replication of the papers."""
