"""Transformers that turn a table into the finite, scaled matrix that kernels take."""
