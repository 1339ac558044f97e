"""Weights packed into panels for the cpu's matmul kernels."""
