"""A model's weights on the device. Quantized ones are the same codes that the cpu runs."""

from dataclasses import dataclass

import numpy as np
import torch

from nextoken.arrays import Array, Floats, round_up
from nextoken.backends.base import Progress
from nextoken.backends.cpu.preparation import quantized_matrices
from nextoken.backends.cuda.device import Device
from nextoken.backends.cuda.kernels.arguments import Matrix, fixed
from nextoken.graph import ops
from nextoken.graph.plan import Plan
from nextoken.graph.weights import Tensor, Weights
from nextoken.quant.formats import QuantizedMatrix, choose_formats, is_quantized

CHUNK = 1 << 22  # weights that are read and sent at a time


@dataclass(frozen=True, eq=False)
class Stored:
    matrix: Matrix
    channel_scales: torch.Tensor | None = None  # of rotated weights. Equal ones are one object.

    @property
    def quantized(self) -> bool:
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
        self.precision = precision or ("q8" if is_quantized(weights) else "exact")
        self.dtype = torch.float32 if self.precision == "exact" else torch.bfloat16  # of a matmul's operands
        lossy = self.precision in ("q8", "q4") or (self.precision == "bf16" and is_quantized(weights))
        level = "exact" if not lossy else "q4" if self.precision == "q4" else "q8"
        formats = choose_formats(plan, weights, level)
        coded = quantized_matrices(plan, weights, level, threads, progress) if lossy else {}

        matmuls = {op.weight for op in plan.ops if isinstance(op, ops.Linear)}
        self._channel_scales: dict[bytes, torch.Tensor] = {}
        self.matrices: dict[str, Stored] = {}
        for done, (name, form) in enumerate(formats.items(), 1):
            if name in coded:
                self.matrices[name] = self._codes(coded[name])
            else:
                narrow = name in matmuls and self.dtype == torch.bfloat16  # the matmul would narrow it anyway
                self.matrices[name] = self._floats(weights.tensors[name], "bfloat16" if narrow else str(form.stored))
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
        if stored.quantized:
            codes = torch.stack([rows & 15, rows >> 4], -1) if matrix.nibbles.value else rows
            scales = matrix.scales[start:stop, :, None]
            rows = (codes.reshape(*scales.shape[:2], matrix.group.value).float() - matrix.zero.value) * scales
            rows = (rows if matrix.minima is None else rows - matrix.minima[start:stop, :, None]).flatten(1)
        if stored.channel_scales is not None:
            rows = _hadamard(rows, matrix.group.value) * stored.channel_scales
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

    def _codes(self, coded: QuantizedMatrix) -> Stored:
        """Codes of 5 and 6 bits get a byte each."""
        grid, rows = coded.grid, coded.shape[0]
        width, nibbles = round_up(coded.shape[1], grid.span or grid.group), grid.bits <= 4
        numbers = self._device.empty((rows, width // 2 if nibbles else width), torch.uint8)
        dtype = torch.float32 if grid.span else torch.float16
        terms = [self._device.empty((rows, width // grid.group), dtype) for _ in range(1 + grid.minimum)]
        for start in range(0, rows, step := CHUNK // width + 1):
            stop = min(start + step, rows)
            chunk = coded.read(start, stop)
            codes = chunk.codes[:, ::2] | chunk.codes[:, 1::2] << 4 if nibbles else chunk.codes
            pieces: list[Array] = [codes, *np.moveaxis(chunk.terms(), -1, 0)]
            for target, piece in zip((numbers, *terms), pieces, strict=True):
                target[start:stop].copy_(torch.from_numpy(np.ascontiguousarray(piece)))
        facts = fixed(width=width, nibbles=nibbles, group=grid.group, zero=grid.zero)
        matrix = Matrix(numbers, terms[0], terms[1] if grid.minimum else None, **facts)
        if coded.channel_scales is None:
            return Stored(matrix)
        if (key := coded.channel_scales.tobytes()) not in self._channel_scales:
            self._channel_scales[key] = self._device.send(coded.channel_scales.copy())
        return Stored(matrix, self._channel_scales[key])


def _hadamard(rows: torch.Tensor, size: int) -> torch.Tensor:
    """Of each run of `size` columns, by sums and differences: a float32 matmul may be set to use TF32."""
    for level in range(size.bit_length() - 1):
        a, b = rows.reshape(len(rows), rows.shape[1] >> level + 1, 2, 1 << level).unbind(2)
        rows = torch.stack([a + b, a - b], 2).flatten(1)
    return rows
