"""Engines, the schema, migrations and notifications, for SQLite and Postgres."""
