"""Back ends replay a plan: `reference` in plain NumPy, `cpu` in threaded vector kernels."""
