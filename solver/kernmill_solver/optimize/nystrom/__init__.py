"""Fits smooth losses with coefficients on a few rows, in time linear in the number of rows."""
