"""The way into SQLite and PostgreSQL. It knows their tables, and nothing of models or snapshots."""
