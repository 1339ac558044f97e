"""Quantization: formats, the Hadamard rotation, round-to-nearest, and GPTQ with its calibration."""
