"""Target values, class labels, row weights and groups."""
