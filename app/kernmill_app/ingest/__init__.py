"""Reading and validating uploaded files."""
