"""Runs migrations on the connection that `kernmill_app.store.db.migration` has locked."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], render_as_batch=True)
context.run_migrations()
