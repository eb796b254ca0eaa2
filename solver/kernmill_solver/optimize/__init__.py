"""The dual problem that every task shares, and its solvers. The entry point is `solve.solve`."""
