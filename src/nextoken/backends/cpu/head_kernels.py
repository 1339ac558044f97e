"""Each head's own values, for taps and patches: scores, patterns, and its share of a projection.

They are many times the size of the residual stream. So they have no buffers in the step's arena: between the step's
native calls, kernels write them straight into the arrays that are returned.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from nextoken.arrays import Array, Floats, ceil_div, round_up
from nextoken.backends.base import Segment
from nextoken.backends.cache import kind_of
from nextoken.backends.cpu.compiler.jobs import TILE_ROWS, Argument, Buffer, Call, Domain, Fixed, Job
from nextoken.backends.cpu.compiler.table import Table
from nextoken.backends.cpu.kernels import matmul, patterns
from nextoken.backends.cpu.kernels.isa import Isa
from nextoken.backends.cpu.kernels.jit import Kernel
from nextoken.backends.cpu.kernels.vector import LANES
from nextoken.backends.cpu.kv_cache import KvCache
from nextoken.backends.cpu.layouts import PANEL, Dense
from nextoken.backends.cpu.runtime.thread_pool import ThreadPool
from nextoken.backends.cpu.weights.packing import pack_dense
from nextoken.backends.cpu.weights.store import Matrix, Store
from nextoken.backends.reference import require_room_for_scores, visible
from nextoken.graph import ops
from nextoken.quant.hadamard import ROTATION


@dataclass(frozen=True)
class HeadKernels:
    store: Store
    cache: KvCache
    thread_pool: ThreadPool
    isa: Isa

    def run(self, op: ops.Op, inputs: list[list[Floats]], segments: Sequence[Segment]) -> list[Floats] | None:
        match op:
            case ops.Scores():
                return [self._scores(op, q, segment) for q, segment in zip(inputs[0], segments, strict=True)]
            case ops.Softmax():
                return list(map(self._softmax, inputs[0]))
            case ops.HeadResults() | ops.HeadLinear():
                x = np.concatenate(inputs[0])
                y = self._results(op, x) if isinstance(op, ops.HeadResults) else self._linear(op, x)
                parts = np.split(y, np.cumsum([len(rows) for rows in inputs[0][:-1]], dtype=int))
                # A tap that is a view would keep the rows of every other sequence alive.
                return [part.copy() if len(parts) > 1 else np.ascontiguousarray(part) for part in parts]
        return None

    def _scores(self, op: ops.Scores, q: Floats, segment: Segment) -> Floats:
        spec, length, q = op.attention, segment.stop, np.ascontiguousarray(q)
        require_room_for_scores(spec, len(q), length)
        skipped = len(segment.ids) - len(q)  # by a `Tail`
        mask = np.zeros((len(q), round_up(length, LANES)), np.bool_)
        mask[:, :length] = visible(spec, replace(segment, ids=segment.ids[skipped:], start=segment.start + skipped))
        pages = np.array(segment.blocks[kind_of(op)], np.int64)  # those that are gone are masked, and so never read
        out = np.empty((spec.heads, len(q), length), np.float32)
        arguments = (
            *(*_rows(out.swapaxes(0, 1)), *_rows(q), *_rows(mask, by_column=0)),
            *(pages.ctypes.data, *self.cache.place(op), length, float(spec.scale)),
        )
        kernel = patterns.scores(self.cache.head(op), spec.heads // spec.kv_heads, spec.score_cap)
        self._launch(len(q), [_job(kernel, spec.heads, 1, arguments)])
        return out

    def _softmax(self, scores: Floats) -> Floats:
        scores, length = np.ascontiguousarray(scores), scores.shape[-1]
        out = np.empty_like(scores)
        arguments = *_rows(out.reshape(-1, length)), *_rows(scores.reshape(-1, length)), length
        self._launch(scores.size // length, [_job(patterns.softmax(), 1, 1, arguments)])
        return out

    def _results(self, op: ops.HeadResults, z: Floats) -> Floats:
        """A head's share is the matmul of its own inputs, which lie together in each panel."""
        matrix, (heads, width), head_width = self._dense(op.weight), op.shape, z.shape[-1]
        inputs, size = _by_head(z, matmul.input_stride(matrix.form, head_width)), matrix.panels.shape[1]
        out = np.empty((len(z), heads, round_up(width, PANEL)), np.float32)
        kernel, jobs = matmul.matmul(matrix.form, head_width), []
        for head, x in enumerate(inputs):
            weights = Fixed(matrix.address + head * size // heads, PANEL, size)
            jobs.append(_job(kernel, width, PANEL, (*_rows(out[:, head]), *_rows(x, by_column=0), weights)))
        self._launch(len(z), jobs)
        return out[..., :width]

    def _linear(self, op: ops.HeadLinear, x: Floats) -> Floats:
        """By the whole projection's kernels, so without an adapter a head whose input is unchanged keeps its bits."""
        matrix = self._dense(op.weight) if op.weight in self.store.loras else self.store.matrices[op.weight]
        heads, width = op.shape
        form, size = matrix.form, matrix.panels.shape[1]
        inputs = _by_head(x, matmul.input_stride(Dense("float32"), matrix.width))
        if form.activations:
            codes = np.empty((heads * len(x), matmul.input_stride(form, matrix.width)), np.uint8)
            scales = Fixed(matrix.channel_scales.ctypes.data)
            arguments: tuple[Argument, ...] = *_rows(codes), *_rows(inputs.reshape(len(codes), inputs.shape[2])), scales
            kernel = matmul.quantize(form.activations, matrix.width % ROTATION != 0)
            self._launch(len(codes), [_job(kernel, matrix.width, matrix.width, arguments)])
            inputs = codes.reshape(heads, len(x), codes.shape[1])
        # A head's outputs may start and end within panels.
        places = [divmod(head * width, PANEL) for head in range(heads)]
        whole = np.empty((heads, len(x), round_up(width, PANEL) + PANEL), np.float32)
        kernel, jobs = matmul.matmul(form, matrix.width), []
        for out, rows, (panel, lane) in zip(whole, inputs, places, strict=True):
            weights = Fixed(matrix.address + panel * size, PANEL, size)
            jobs.append(_job(kernel, lane + width, PANEL, (*_rows(out), *_rows(rows, by_column=0), weights)))
        self._launch(len(x), jobs)
        y = np.stack([out[:, lane : lane + width] for out, (_, lane) in zip(whole, places, strict=True)], axis=1)
        return y + self.store.floats(op.bias, 0, None).reshape(-1, width) if op.bias else y

    def _dense(self, name: str) -> Matrix:
        """The matrix in floats, since a group of codes can span heads, and with any adapter's update."""
        matrix, form = self.store.matrices[name], Dense("float32")
        if isinstance(matrix.form, Dense) and name not in self.store.loras:
            return matrix
        panels = np.empty((ceil_div(matrix.rows, PANEL), form.panel_bytes(matrix.width)), np.uint8)
        pack_dense(form, self.store.floats(name, 0, None), panels)
        return replace(matrix, form=form, panels=panels)

    def _launch(self, rows: int, jobs: list[Job]) -> None:
        """The jobs do not wait for each other."""
        table, counts = Table(jobs, self.isa, 0, 0), np.full(len(Domain), rows, np.int64)
        self.thread_pool.run(table.address, 0, len(jobs), counts.ctypes.data)


def _job(kernel: Kernel, width: int, columns: int, arguments: tuple[Argument, ...]) -> Job:
    call = Call(kernel, width, arguments, Buffer(Domain.TOKENS, 0))
    return Job(Domain.TOKENS, "alone", width, columns, TILE_ROWS, [call])


def _rows(array: Array, by_column: int | None = None) -> tuple[int, ...]:
    """The words from which `Tile.buffer` finds a tile in an array of [rows, columns, …]."""
    by_row = array.strides[0]
    return array.ctypes.data, 0, by_row, 1, array.strides[1] if by_column is None else by_column, by_row


def _by_head(x: Floats, stride: int) -> Array:
    """[tokens, heads, width] → [heads, tokens, …], with `stride` bytes to a row."""
    rows = np.empty((x.shape[1], len(x), stride // 4), np.float32)
    rows[..., : x.shape[2]] = x.swapaxes(0, 1)
    return rows
