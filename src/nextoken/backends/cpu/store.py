"""A model's weights, packed for the kernels in one block of memory, in the order in which a step reads them."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from math import prod

import numpy as np

from nextoken import plan as p
from nextoken.arrays import Array, Floats
from nextoken.backends.base import Progress
from nextoken.backends.cpu.isa import Isa
from nextoken.backends.cpu.kernels.panels import embed
from nextoken.backends.cpu.layouts import PANEL, ROTATION, TOKEN_FIELDS, Dense, Format, Quantised, round_up
from nextoken.backends.cpu.allocation import reserve
from nextoken.backends.cpu.packing import pack_codes, pack_dense
from nextoken.backends.cpu.quantisers import plain_balance, round_weights
from nextoken.backends.cpu.table import run_once
from nextoken.weights import Codes, Tensor, Weights

CHUNK = 1 << 18  # weights that one thread reads and packs at a time


@dataclass(frozen=True)
class Matrix:
    form: Format
    rows: int
    width: int
    panels: Array  # uint8 [panels, panel bytes]
    balance: Floats  # empty unless the form is rotated. Matrices that read the same value have equal ones.

    @property
    def address(self) -> int:
        return self.panels.ctypes.data

    @property
    def rotated(self) -> bool:
        return isinstance(self.form, Quantised) and self.form.rotated

    def chunks(self) -> Iterator[tuple[int, int]]:
        step = round_up(CHUNK // self.width + 1, PANEL)
        return ((start, min(start + step, self.rows)) for start in range(0, self.rows, step))

    def put(self, start: int, rows: Array | Codes) -> None:
        count = len(rows.codes if isinstance(rows, Codes) else rows)
        out = self.panels[start // PANEL : round_up(start + count, PANEL) // PANEL]
        if isinstance(self.form, Quantised):
            assert isinstance(rows, Codes)
            pack_codes(self.form, rows, out)
        else:
            assert not isinstance(rows, Codes)
            pack_dense(self.form, rows, out)


def _sizes(shape: tuple[int, ...], form: Format | None) -> tuple[int, int]:
    """Bytes for a weight's numbers, and for its balance."""
    if form is None:
        return 4 * round_up(prod(shape), ROTATION), 0
    balance = 4 * round_up(shape[1], ROTATION) if isinstance(form, Quantised) and form.rotated else 0
    return round_up(shape[0], PANEL) // PANEL * form.panel_bytes(shape[1]), balance


def packed_bytes(plan: p.Plan, formats: Mapping[str, Format]) -> int:
    return sum(sum(_sizes(shape, formats.get(name))) for name, shape in plan.weights.items())


class Store:
    """Weights with no format in `formats` are kept as flat float32."""

    def __init__(self, plan: p.Plan, formats: Mapping[str, Format], isa: Isa) -> None:
        self._shapes, self._isa = plan.weights, isa
        self.memory = reserve(packed_bytes(plan, formats))
        self.matrices: dict[str, Matrix] = {}
        self._vectors: dict[str, Floats] = {}
        rest = self.memory
        for name in sorted(plan.weights, key=lambda name: name == "embed"):  # a tied head is read last
            shape, form = plan.weights[name], formats.get(name)
            numbers, balance = _sizes(shape, form)
            if form is None:
                self._vectors[name] = rest[:numbers].view(np.float32)
            else:
                panels = rest[balance : balance + numbers].reshape(-1, form.panel_bytes(shape[1]))
                self.matrices[name] = Matrix(form, shape[0], shape[1], panels, rest[:balance].view(np.float32))
            rest = rest[numbers + balance :]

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
        places = tokens.ctypes.data, matrix.address, matrix.panels.shape[1], matrix.balance.ctypes.data
        run_once(embed(matrix.form, "id"), self._isa, len(rows), matrix.width, out, *places)
        return np.ascontiguousarray(out[:, : matrix.width])

    def fill(
        self,
        weights: Weights,
        threads: int,
        progress: Progress | None = None,
        skip: Callable[[str], bool] = lambda _: False,
    ) -> None:
        for name, vector in self._vectors.items():
            values = weights.tensors[name].floats().reshape(-1)
            vector[: len(values)] = values
        tasks = []
        for name, matrix in self.matrices.items():
            if not skip(name):
                if matrix.rotated:
                    matrix.balance[:] = plain_balance(matrix.width)
                tasks += [(matrix, weights.tensors[name], *chunk) for chunk in matrix.chunks()]
        pool = ThreadPoolExecutor(threads)
        try:
            for done, _ in enumerate(pool.map(lambda task: self._pack(*task), tasks), 1):
                if progress:
                    progress("Preparing weights", done, len(tasks))
        finally:
            pool.shutdown(cancel_futures=True)

    def _pack(self, matrix: Matrix, tensor: Tensor, start: int, stop: int) -> None:
        form = matrix.form
        if isinstance(form, Quantised) and form.rotated:
            matrix.put(start, round_weights(tensor.floats(start, stop), form.grid, matrix.balance, self._isa))
        else:
            as_stored = tensor.stored == (form.grid if isinstance(form, Quantised) else form.dtype)
            matrix.put(start, tensor.read(start, stop) if as_stored else tensor.floats(start, stop))
