"""A model's weights, packed for the kernels in one block of memory, in the order in which a step reads them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from math import prod

import numpy as np

from nextoken.arrays import Array, Floats, ceil_div, round_up
from nextoken.backends.base import Progress
from nextoken.backends.cpu.kernels.isa import Isa
from nextoken.backends.cpu.kernels.jit import run_once
from nextoken.backends.cpu.kernels.panels import embed
from nextoken.backends.cpu.layouts import PANEL, TOKEN_FIELDS, Dense, Layout, Quantized, layout_of, weight_bytes
from nextoken.backends.cpu.weights.packing import pack_codes, pack_dense, pack_pairs, unpack_codes
from nextoken.backends.cpu.weights.quant_kernels import CpuKernels
from nextoken.graph.plan import Plan
from nextoken.graph.weights import Codes, Tensor, Weights
from nextoken.quant.formats import Format, QuantizedMatrix
from nextoken.quant.hadamard import ROTATION
from nextoken.quant.round_to_nearest import quantize
from nextoken.system.allocation import reserve
from nextoken.system.tasks import run_tasks

CHUNK = 1 << 18  # weights that one thread reads and packs at a time


@dataclass(frozen=True)
class Matrix:
    form: Layout
    rows: int
    width: int
    panels: Array  # uint8 [panels, panel bytes]
    channel_scales: Floats  # empty unless the form is rotated. Matrices that read the same value have equal ones.

    @property
    def address(self) -> int:
        return self.panels.ctypes.data

    def packing(
        self, read: Callable[[int, int], Array | Codes], channel_scales: Floats | None = None
    ) -> list[Callable[[], None]]:
        """Tasks that between them write the matrix, from rows that are already in its format."""
        if channel_scales is not None:
            self.channel_scales[:] = channel_scales
        step = round_up(CHUNK // self.width + 1, ROTATION)
        return [partial(self._pack, read, start, min(start + step, self.rows)) for start in range(0, self.rows, step)]

    def unpacked(self) -> QuantizedMatrix | None:
        """A lazy view of its codes, if it has any."""
        if not isinstance(form := self.form, Quantized):
            return None
        read = partial(unpack_codes, form, self.panels)
        return QuantizedMatrix((self.rows, self.width), form.grid, read, self.channel_scales if form.rotated else None)

    def _pack(self, read: Callable[[int, int], Array | Codes], start: int, stop: int) -> None:
        rows, out = read(start, stop), self.panels[start // PANEL : ceil_div(stop, PANEL)]
        if isinstance(self.form, Quantized):
            assert isinstance(rows, Codes)
            pack_codes(self.form, rows, out)
            return
        assert not isinstance(rows, Codes)
        if isinstance(self.form, Dense):
            pack_dense(self.form, rows, out)
        else:
            pack_pairs(rows, out)


@dataclass(frozen=True)
class Lora:
    """Where a matrix's update is in the store. Its A is the rows of `down` from `first` on, and `up` is B, scaled."""

    down: str
    first: int
    up: str
    back: str  # Aᵀ, for the backward pass. Only a store at `exact` holds it.


def packed_bytes(plan: Plan, formats: Mapping[str, Format]) -> int:
    layouts = {name: layout_of(form, bfloat_dots=True) for name, form in formats.items()}  # never the smaller
    return sum(sum(weight_bytes(shape, layouts.get(name))) for name, shape in plan.weights.items())


class Store:
    """Weights with no format in `formats` are kept as flat float32."""

    def __init__(self, plan: Plan, formats: Mapping[str, Format], isa: Isa) -> None:
        self._shapes, self._isa = dict(plan.weights), isa
        self.memory = reserve(packed_bytes(plan, formats))
        self.size = self.memory.nbytes
        self.matrices: dict[str, Matrix] = {}
        self.loras: Mapping[str, Lora] = {}
        self._vectors: dict[str, Floats] = {}
        rest = self.memory
        for name in sorted(plan.weights, key=lambda name: name == "embed"):  # a tied head is read last
            shape, form = plan.weights[name], layout_of(formats[name], isa.bfloat16) if name in formats else None
            numbers, scales = weight_bytes(shape, form)
            if form is None:
                self._vectors[name] = rest[:numbers].view(np.float32)
            else:
                panels = rest[scales : scales + numbers].reshape(-1, form.panel_bytes(shape[1]))
                self.matrices[name] = Matrix(form, shape[0], shape[1], panels, rest[:scales].view(np.float32))
            rest = rest[numbers + scales :]

    def vector(self, name: str) -> int:
        return self._vectors[name].ctypes.data

    def floats(self, name: str, start: int, stop: int | None) -> Floats:
        """Rows of a weight, as the kernels see them."""
        shape = self._shapes[name]
        if name in self._vectors:
            return self._vectors[name][: prod(shape)].reshape(shape)[start:stop].copy()
        matrix, rows = self.matrices[name], np.arange(shape[0])[start:stop]
        tokens = np.repeat(rows[:, None], len(TOKEN_FIELDS), axis=1)
        out = np.empty((len(rows), round_up(matrix.width, ROTATION)), np.float32)
        places = tokens.ctypes.data, matrix.address, matrix.panels.shape[1], matrix.channel_scales.ctypes.data
        run_once(embed(matrix.form, "id"), self._isa, len(rows), matrix.width, out, *places)
        return np.ascontiguousarray(out[:, : matrix.width])

    def fill(self, weights: Weights, threads: int, progress: Progress | None = None) -> None:
        """Pack every weight. Those to be quantized get round-to-nearest."""
        for name, vector in self._vectors.items():
            values = weights.tensors[name].floats().reshape(-1)
            vector[: len(values)] = values
        tasks = [task for name in self.matrices for task in self._packing(name, weights.tensors[name])]
        run_tasks(tasks, threads, lambda done: progress("Preparing weights", done, len(tasks)) if progress else None)

    def _packing(self, name: str, tensor: Tensor) -> list[Callable[[], None]]:
        matrix = self.matrices[name]
        if not isinstance(form := matrix.form, Quantized):
            return matrix.packing(tensor.read if tensor.stored == form.dtype else tensor.floats)
        if not form.rotated:
            return matrix.packing(tensor.read)
        quantized = quantize(tensor, form.grid, CpuKernels(self._isa))
        return matrix.packing(quantized.read, quantized.channel_scales)
