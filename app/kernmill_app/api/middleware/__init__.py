"""ASGI middleware and connection handling, which run before routing."""
