"""Metrics with confidence intervals, and the reports and curves that are built from them."""
