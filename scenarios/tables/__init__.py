"""Reading and cleaning of a user's table, and assignment of a role to each column."""
