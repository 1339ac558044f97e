"""A model's weights on the device. Quantised ones are the CPU's own codes, taken out of its packed store."""

from dataclasses import dataclass

import numpy as np
import torch

from nextoken.arrays import Array, Floats
from nextoken.backends.base import Progress
from nextoken.backends.cpu.kernels import isa
from nextoken.backends.cpu.layouts import PANEL, Quantised, round_up
from nextoken.backends.cpu.runtime.thread_pool import default_threads
from nextoken.backends.cpu.weights import store
from nextoken.backends.cpu.weights.preparation import prepare_store
from nextoken.backends.cuda.device import Device
from nextoken.backends.cuda.kernels.arguments import Matrix, fixed
from nextoken.backends.cuda.unpacking import unpack_codes
from nextoken.graph import ops
from nextoken.graph.plan import Plan
from nextoken.graph.weights import Tensor, Weights
from nextoken.quant.formats import choose_formats, is_quantised

CHUNK = 1 << 22  # weights that are read and sent at a time


@dataclass(frozen=True, eq=False)
class Stored:
    matrix: Matrix
    balance: torch.Tensor | None = None  # of rotated weights. Equal ones are one object.

    @property
    def quantised(self) -> bool:
        return self.matrix.scales is not None

    @property
    def size(self) -> int:
        return sum(part.nbytes for part in self.matrix if isinstance(part, torch.Tensor))


class Store:
    def __init__(
        self,
        device: Device,
        plan: Plan,
        weights: Weights,
        precision: str | None,
        threads: int | None,
        progress: Progress | None,
    ) -> None:
        self._device, self._shapes = device, plan.weights
        self.precision = precision or ("q8" if is_quantised(weights) else "exact")
        self.dtype = torch.float32 if self.precision == "exact" else torch.bfloat16  # of a product's operands
        lossy = self.precision in ("q8", "q4") or (self.precision == "bf16" and is_quantised(weights))
        level = "exact" if not lossy else "q4" if self.precision == "q4" else "q8"
        formats = choose_formats(plan, weights, level)
        packed = {}
        if lossy:
            packed = prepare_store(plan, weights, level, isa.choose(), threads or default_threads(), progress).matrices

        products = {op.weight for op in plan.ops if isinstance(op, ops.Linear)}
        self._balances: dict[bytes, torch.Tensor] = {}
        self.matrices: dict[str, Stored] = {}
        for done, (name, form) in enumerate(formats.items(), 1):
            if isinstance(form, Quantised):
                self.matrices[name] = self._codes(packed[name], form)
            else:
                rounded = name in products and self.dtype == torch.bfloat16  # the product would round it anyway
                self.matrices[name] = self._floats(weights.tensors[name], "bfloat16" if rounded else form.dtype)
            if progress:
                progress("Sending weights to the GPU", done, len(formats))

        offsets = {op.gain: op.offset for op in plan.ops if isinstance(op, ops.Affine)}
        self._originals = {name: weights.tensors[name].floats().copy() for name in plan.weights if name not in formats}
        self.vectors = {  # a gain has its offset added
            name: device.send(values + np.float32(offsets.get(name, 0))) for name, values in self._originals.items()
        }
        self.size = sum(it.size for it in self.matrices.values()) + sum(it.nbytes for it in self.vectors.values())

    def vector(self, name: str | None) -> torch.Tensor | None:
        return self.vectors[name] if name else None

    def floats(self, name: str, start: int, stop: int | None) -> Floats:
        """Rows of a weight, as the kernels see them."""
        if name in self._originals:
            return self._originals[name][start:stop].copy()
        stored = self.matrices[name]
        matrix, rows = stored.matrix, stored.matrix.numbers[start:stop]
        if stored.quantised:
            codes = torch.stack([rows & 15, rows >> 4], -1) if matrix.nibbles.value else rows
            scales = matrix.scales[start:stop, :, None]
            rows = (codes.reshape(*scales.shape[:2], matrix.group.value).float() - matrix.zero.value) * scales
            rows = (rows if matrix.minima is None else rows - matrix.minima[start:stop, :, None]).flatten(1)
        if stored.balance is not None:
            rows = _hadamard(rows, matrix.group.value) * stored.balance
        values: Floats = rows[:, : self._shapes[name][1]].to("cpu", torch.float32, copy=True).numpy()
        return values

    def _floats(self, tensor: Tensor, dtype: str) -> Stored:
        rows, width = tensor.shape
        numbers = self._device.empty(tensor.shape, getattr(torch, dtype))
        for start in range(0, rows, step := CHUNK // width + 1):
            stop = min(start + step, rows)
            if tensor.stored == "bfloat16":  # torch does not know NumPy's kind
                piece = torch.from_numpy(np.array(tensor.read(start, stop)).view(np.int16)).view(torch.bfloat16)
            else:
                piece = torch.from_numpy(np.array(tensor.floats(start, stop)))
            numbers[start:stop].copy_(piece)
        return Stored(Matrix(numbers, None, None, **fixed(width=width, nibbles=False, group=0, zero=0)))

    def _codes(self, packed: store.Matrix, form: Quantised) -> Stored:
        """Codes of 5 and 6 bits get a byte each."""
        grid, width = form.grid, round_up(packed.width, form.block)
        nibbles = grid.bits == 4
        numbers = self._device.empty((packed.rows, width // 2 if nibbles else width), torch.uint8)
        dtype = torch.float32 if grid.span else torch.float16
        terms = [self._device.empty((packed.rows, width // grid.group), dtype) for _ in range(form.terms)]
        for start in range(0, packed.rows, step := round_up(CHUNK // width + 1, PANEL)):
            count = min(step, packed.rows - start)
            codes, values = unpack_codes(form, packed.panels[start // PANEL : (start + step) // PANEL])
            pieces: list[Array] = [codes[:, ::2] | codes[:, 1::2] << 4 if nibbles else codes, *values]
            for target, piece in zip((numbers, *terms), pieces, strict=True):
                target[start : start + count].copy_(torch.from_numpy(np.ascontiguousarray(piece[:count])))
        facts = fixed(width=width, nibbles=nibbles, group=grid.group, zero=grid.zero)
        matrix = Matrix(numbers, terms[0], terms[1] if grid.minimum else None, **facts)
        if not form.rotated:
            return Stored(matrix)
        if (key := packed.balance.tobytes()) not in self._balances:
            self._balances[key] = self._device.send(packed.balance.copy())
        return Stored(matrix, self._balances[key])


def _hadamard(rows: torch.Tensor, size: int) -> torch.Tensor:
    """Of each run of `size` columns, by sums and differences: a float32 matrix product may be set to use TF32."""
    for level in range(size.bit_length() - 1):
        a, b = rows.reshape(len(rows), rows.shape[1] >> level + 1, 2, 1 << level).unbind(2)
        rows = torch.stack([a + b, a - b], 2).flatten(1)
    return rows
