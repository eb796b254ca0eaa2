"""Alembic migrations. `kernmill migrate` and `kernmill serve` apply them."""
