"""Solvers for the logistic and squared losses."""
