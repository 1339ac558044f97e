"""Rounding a model again, knowing what each matrix is asked.

The roughly rounded model writes some texts and reads them back a stage at a time. Each stage's matrices are then
replaced where they lie, so there is never a second copy of the model, nor more than one stage's statistics.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from nextoken.arrays import Floats, Ints
from nextoken.backends.base import Progress
from nextoken.backends.cpu.kernels.isa import Isa
from nextoken.backends.cpu.weights.rehearsal import Rehearsal, Stage, sequence_bytes, stages
from nextoken.backends.cpu.weights.store import Store
from nextoken.graph import ops
from nextoken.graph.plan import LOGITS, Plan
from nextoken.graph.weights import Tensor, Weights
from nextoken.quant.formats import matrices_of
from nextoken.quant.gptq import Moments
from nextoken.system.tasks import run_tasks

TEXTS, LENGTH = 32, 128  # a narrow model needs fewer texts
READ_TOGETHER = 2  # texts
CACHE_BYTES = 40 << 20  # for the texts that are written together; a seventh of the weights' size is added


class Calibration:
    def __init__(
        self, plan: Plan, weights: Weights, store: Store, isa: Isa, threads: int, progress: Progress | None
    ) -> None:
        self._plan, self._weights, self._store, self._isa, self._threads = plan, weights, store, isa, threads
        self._progress = progress or (lambda label, done, total: None)
        tables = [op for op in plan.ops if isinstance(op, ops.Embed)]
        self._length = min([LENGTH, *(plan.weights[op.table][0] for op in tables if op.by == "position")])
        self._texts = min(max(tables[0].width // 16, 4), TEXTS)

    def run(self) -> None:
        with np.errstate(all="ignore"):  # a NaN is reported where a token is chosen
            texts = self._write()
            rehearsal, every = self._rehearsal(READ_TOGETHER), list(stages(self._plan))
            stream: list[Floats] = []  # the residual stream of each text
            for done, stage in enumerate(every):
                self._refine(stage, rehearsal, texts, stream, partial(self._report, done, len(every)))
            self._report(len(every), len(every))

    def _report(self, done: int, total: int, _tasks: int = 0) -> None:
        self._progress("Calibrating weights", done, total)

    def _rehearsal(self, sequences: int) -> Rehearsal:
        return Rehearsal(self._plan, self._store, self._isa, self._threads, self._length, sequences)

    def _write(self) -> Ints:
        """Logits do not depend on batch mates, so neither do the texts."""
        room = (CACHE_BYTES + self._store.memory.nbytes // 7) // sequence_bytes(self._plan, self._length)
        rounds = np.array_split(np.arange(self._texts), -(-self._texts // max(room, 1)))
        rehearsal, texts = self._rehearsal(len(rounds[0])), []

        def tick(before: int, written: int) -> None:
            self._progress("Writing sample text", before * self._length + written, len(rounds) * self._length)

        for index, seeds in enumerate(rounds):
            texts.append(rehearsal.write(seeds, partial(tick, index)))
        return np.concatenate(texts)

    def _refine(
        self, stage: Stage, rehearsal: Rehearsal, texts: Ints, stream: list[Floats], tick: Callable[[int], None]
    ) -> None:
        """Move the stream through a stage, then round the stage's matrices for the inputs that they met."""
        readers = self._readers(stage)
        moments = {value: Moments(self._plan.named[value].width, self._isa) for value in readers}
        onward = [] if stage.exit == LOGITS else [stage.exit]
        if not (readers or onward):
            return
        plan = stage.plan(self._plan, [*readers, *onward])
        for first in range(0, len(texts), READ_TOGETHER):
            some = slice(first, first + READ_TOGETHER)
            outputs = rehearsal.read(plan, texts[some], stage.entry, stream[some])
            stream[some] = [output.taps[name] for output in outputs for name in onward] or stream[some]
            for value, sums in moments.items():
                run_tasks(sums.add(np.concatenate([output.taps[value] for output in outputs])), self._threads, tick)
        for value, names in readers.items():
            self._round_again(names, moments.pop(value), tick)

    def _readers(self, stage: Stage) -> dict[str, list[str]]:
        """The rounded matrices that read each value. An expert's own hidden values are too seldom seen to count."""
        readers = defaultdict(list)
        for op in stage.ops:
            for name in matrices_of(op):
                matrix, value = self._store.matrices[name], self._plan.named[op.inputs[0]]
                if matrix.rotated and not (isinstance(op, ops.ExpertLinear) and len(value.shape) > 1):
                    readers[value.name].append(name)
        return readers

    def _round_again(self, names: Sequence[str], moments: Moments, tick: Callable[[int], None]) -> None:
        tensors = [self._weights.tensors[name] for name in names]
        columns = run_tasks([partial(_column_squares, tensor) for tensor in tensors], self._threads, tick)
        balance = moments.balance(np.sum(columns, axis=0))
        if not (np.isfinite(balance).all() and balance.all()):  # the inputs were all zero, or not numbers
            return
        feedback = run_tasks(moments.feedback(balance), self._threads, tick)
        for name, tensor in zip(names, tensors, strict=True):
            run_tasks(self._store.packing(name, tensor, balance, feedback), self._threads, tick)


def _column_squares(tensor: Tensor) -> Floats:
    """Each input's share of a matrix's sum of squares, judged from at most eight bands of rows."""
    count, band = tensor.shape[0], 64
    starts = range(0, count, max(band, -(-count // 8)))
    bands = (tensor.floats(start, min(start + band, count)) for start in starts)
    squares: Floats = np.sum([np.einsum("ij,ij->j", rows, rows) for rows in bands], axis=0)
    return squares / np.float32(squares.sum() or 1)
