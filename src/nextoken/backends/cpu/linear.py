"""A matrix outside any plan, such as a draft head's, packed at 8 bits and applied on the calling thread."""

import numpy as np

from nextoken.arrays import Floats, round_up
from nextoken.backends.cpu.kernels import isa as isas
from nextoken.backends.cpu.kernels import matmul
from nextoken.backends.cpu.kernels.jit import bind
from nextoken.backends.cpu.layouts import PANEL, input_bytes
from nextoken.backends.cpu.weights.store import Store
from nextoken.graph.plan import Plan
from nextoken.graph.weights import Tensor, Weights
from nextoken.quant.formats import rotated_format
from nextoken.quant.hadamard import ROTATION


class PackedLinear:
    def __init__(self, weights: Floats) -> None:
        isa, (rows, width) = isas.choose(), weights.shape
        store = Store(Plan((), {"matrix": weights.shape}), {"matrix": rotated_format(8)}, isa)
        store.fill(Weights({"matrix": Tensor.holding(weights)}), threads=1)
        matrix, self.nbytes = store.matrices["matrix"], store.size
        assert matrix.form.activations
        x, out = np.zeros(round_up(width, ROTATION), np.float32), np.zeros(round_up(rows, PANEL), np.float32)
        codes, self._x, self._out = np.zeros(input_bytes(matrix.form, width), np.uint8), x[:width], out[:rows]
        self._quantize = bind(
            matmul.quantize(matrix.form.activations, False), isa, 1, width, codes, x, matrix.channel_scales
        )
        self._multiply = bind(matmul.matmul(matrix.form, width), isa, 1, rows, out, codes, matrix.panels)

    def __call__(self, x: Floats) -> Floats:
        """weights · x, for one vector. The next call overwrites the result."""
        self._x[:] = x
        self._quantize()
        self._multiply()
        return self._out
