"""A job spec resolved against its datasets, and its rows encoded for training."""
