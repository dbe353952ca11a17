"""Key-value backends: SQLite and Redis."""
