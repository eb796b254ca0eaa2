"""The CPU `Backend`, and the compiled solvers behind it."""
