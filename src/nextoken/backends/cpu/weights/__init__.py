"""Weights packed for the cpu kernels, and kept in the disk cache."""
