"""The mathematics: kernels, solvers, tables and models. Knows nothing of HTTP, SQL or queues."""

__version__ = "0.5.0.dev0"
