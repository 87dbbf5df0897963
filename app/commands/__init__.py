"""The subcommands. Each imports its modules late, so that `--help` is instant."""
