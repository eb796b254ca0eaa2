"""Entry points that validate, size and train a whole job."""
