"""Numerical building blocks of the selection methods, mostly Numba kernels."""
