"""Files stored in the database as compressed chunks."""
