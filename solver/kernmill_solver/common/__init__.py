"""Helpers that every layer of the solver may import."""
