"""Scores on held-out rows, comparisons with baseline models, and permutation importance."""
