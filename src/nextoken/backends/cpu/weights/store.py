"""A model's weights, packed for the kernels in one block of memory, in the order in which a step reads them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod

import numpy as np

from nextoken.arrays import Array, Floats
from nextoken.backends.base import Progress
from nextoken.backends.cpu.compiler.table import run_once
from nextoken.backends.cpu.kernels.isa import Isa
from nextoken.backends.cpu.kernels.panels import embed
from nextoken.backends.cpu.layouts import (
    PANEL,
    ROTATION,
    TOKEN_FIELDS,
    Format,
    Quantised,
    round_up,
    weight_bytes,
)
from nextoken.backends.cpu.weights.packing import pack_codes, pack_dense
from nextoken.graph.plan import Plan
from nextoken.graph.weights import Codes, Tensor, Weights
from nextoken.quant.round_to_nearest import Feedback, plain_balance, round_weights
from nextoken.system.allocation import reserve
from nextoken.system.tasks import run_tasks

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
        step = round_up(CHUNK // self.width + 1, ROTATION)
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


def packed_bytes(plan: Plan, formats: Mapping[str, Format]) -> int:
    return sum(sum(weight_bytes(shape, formats.get(name))) for name, shape in plan.weights.items())


class Store:
    """Weights with no format in `formats` are kept as flat float32."""

    def __init__(self, plan: Plan, formats: Mapping[str, Format], isa: Isa) -> None:
        self._shapes, self._isa = plan.weights, isa
        self.memory = reserve(packed_bytes(plan, formats))
        self.matrices: dict[str, Matrix] = {}
        self._vectors: dict[str, Floats] = {}
        rest = self.memory
        for name in sorted(plan.weights, key=lambda name: name == "embed"):  # a tied head is read last
            shape, form = plan.weights[name], formats.get(name)
            numbers, balance = weight_bytes(shape, form)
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

    def fill(self, weights: Weights, threads: int, progress: Progress | None = None) -> None:
        """Pack every weight, knowing nothing of its inputs."""
        for name, vector in self._vectors.items():
            values = weights.tensors[name].floats().reshape(-1)
            vector[: len(values)] = values
        tasks = [task for name in self.matrices for task in self.packing(name, weights.tensors[name])]
        run_tasks(tasks, threads, lambda done: progress("Preparing weights", done, len(tasks)) if progress else None)

    def packing(
        self, name: str, tensor: Tensor, balance: Floats | None = None, feedback: Sequence[Feedback] = ()
    ) -> list[Callable[[], None]]:
        """Tasks that between them write a matrix."""
        matrix = self.matrices[name]
        if matrix.rotated:
            matrix.balance[:] = plain_balance(matrix.width) if balance is None else balance
        return [partial(self._pack, matrix, tensor, feedback, *chunk) for chunk in matrix.chunks()]

    def _pack(self, matrix: Matrix, tensor: Tensor, feedback: Sequence[Feedback], start: int, stop: int) -> None:
        form = matrix.form
        if isinstance(form, Quantised) and form.rotated:
            matrix.put(start, round_weights(tensor.floats(start, stop), form.grid, matrix.balance, self._isa, feedback))
        else:
            as_stored = tensor.stored == (form.grid if isinstance(form, Quantised) else form.dtype)
            matrix.put(start, tensor.read(start, stop) if as_stored else tensor.floats(start, stop))
