"""Hyperparameter search, probability calibration and nested cross-validation."""
