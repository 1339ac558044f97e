"""Triton kernels. Each sum has one fixed order and nothing is atomic, so equal inputs give equal bits."""
