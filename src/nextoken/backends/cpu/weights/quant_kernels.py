"""The cpu's implementation of the kernels that quantization needs (see `quant/kernels.py`)."""

from dataclasses import dataclass

import numpy as np

from nextoken.arrays import Array, Floats
from nextoken.backends.cpu.kernels import gptq, matmul
from nextoken.backends.cpu.kernels.isa import Isa
from nextoken.backends.cpu.kernels.jit import run_once
from nextoken.backends.cpu.layouts import Int8Activations
from nextoken.quant.hadamard import HADAMARD, ROTATION
from nextoken.quant.kernels import BLOCK, Kernels


@dataclass(frozen=True)
class CpuKernels(Kernels):
    isa: Isa

    def quantize_int8(self, rows: Floats, multipliers: Floats) -> tuple[Array, Floats]:
        """By the kernel that quantizes activations."""
        form = Int8Activations(ROTATION, 0, rotated=True)
        out = np.empty((len(rows), len(multipliers) // ROTATION, form.group_bytes), np.uint8)
        run_once(matmul.quantize(form, False), self.isa, *rows.shape, out, rows, multipliers)
        return (out[..., :ROTATION] ^ 128).reshape(rows.shape), out[..., ROTATION : ROTATION + 4].view(np.float32)

    def quantize_strip(
        self, codes: Array, scales: Floats, strip: Floats, zero: int, trials: Floats, coefficients: Floats | None
    ) -> None:
        kernel, scratch = gptq.quantize_strip(zero, coefficients is not None), np.empty((2, BLOCK, BLOCK), np.float32)
        buffers = codes, scales, strip, scratch if coefficients is None else coefficients, HADAMARD, scratch, trials
        run_once(kernel, self.isa, len(strip), len(trials), *buffers)

    def add_matmuls(self, sums: Floats, left: Floats, right: Floats) -> None:
        run_once(gptq.add_matmuls(), self.isa, len(left), len(right), sums, left, right)

    def rotated_cholesky(self, hessian: Floats) -> None:
        run_once(gptq.rotated_cholesky(), self.isa, len(hessian), 0, hessian, HADAMARD, np.empty_like(HADAMARD))
