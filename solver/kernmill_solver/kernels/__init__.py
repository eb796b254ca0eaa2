"""Kernel definitions, kernel banks, and the operators that evaluate them."""
