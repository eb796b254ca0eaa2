"""Multiple kernel learning (MKL): solvers that also learn the kernel weights."""
