"""Kernels: Python functions that emit vector code. Each works on one tile of rows and columns."""
