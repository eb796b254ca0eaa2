"""Pydantic models of queries and bodies. Their class names are public OpenAPI schema names."""
