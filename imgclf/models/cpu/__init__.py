"""Convolution, pooling and batch norm kernels for CPUs."""
