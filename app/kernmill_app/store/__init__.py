"""Tables and queries, independent of HTTP."""
