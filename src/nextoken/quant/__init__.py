"""Weight quantization: formats, the Hadamard rotation, round-to-nearest, and GPTQ with its calibration.

It yields a `QuantizedMatrix`, whose codes belong to no back end. What it needs of one is in two protocols:
`kernels.Kernels` and `calibration.QuantizedModel`.
"""
