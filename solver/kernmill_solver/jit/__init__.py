"""Compilation with Numba: decorators, the on-disk cache, and explicit SIMD vectors."""
