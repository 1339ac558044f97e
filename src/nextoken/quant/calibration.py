"""Calibration for GPTQ, on text that the model writes itself.

The model, quantized by round-to-nearest, samples some texts and reads them back a stage at a time. Each stage's
matrices are then replaced in place, so there is never a second copy of the model, nor more than one stage's Hessians.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Protocol

import numpy as np

from nextoken.arrays import Floats, Ints, ceil_div
from nextoken.graph import ops
from nextoken.graph.plan import Plan
from nextoken.graph.weights import Grid, Tensor, Weights
from nextoken.quant.formats import QuantizedMatrix, matrices_of
from nextoken.quant.gptq import Hessian
from nextoken.quant.kernels import Kernels
from nextoken.quant.round_to_nearest import quantize
from nextoken.quant.stages import Stage, stages
from nextoken.system.tasks import run_tasks

TEXTS, LENGTH = 32, 128  # a narrow model needs fewer texts
READ_TOGETHER = 2  # texts
CACHE_BYTES = 40 << 20  # for the texts that are sampled together; a seventh of the weights' size is added
_BIN = 256  # a draw picks among bins of so many tokens, then within one


class Runner(Protocol):
    """Forward passes over a few texts. Text i has the same KV cache in every call."""

    def decode(self, ids: Ints, position: int) -> Sequence[Floats]:
        """Each text's next logits, given its token at `position`."""

    def taps(self, plan: Plan, texts: Ints, given: Mapping[str, Sequence[Floats]]) -> Sequence[Mapping[str, Floats]]:
        """The plan's taps for each whole text. `given` has each text's rows of the plan's `Given` values."""


class QuantizedModel(Protocol):
    """What calibration needs of the back end that holds the quantized weights."""

    weight_bytes: int

    def cache_bytes(self, length: int) -> int:
        """For one text."""

    def runner(self, texts: int, length: int) -> Runner:
        """It sees each replacement as soon as that is done."""

    def replace(self, name: str, matrix: QuantizedMatrix) -> Iterable[Callable[[], None]]:
        """Tasks that between them overwrite a matrix in place."""


class Calibration:
    """Quantizes again the matrices of `model` that are named in `grids`, from their originals in `weights`."""

    def __init__(
        self,
        plan: Plan,
        weights: Weights,
        grids: Mapping[str, Grid],
        model: QuantizedModel,
        kernels: Kernels,
        threads: int,
        progress: Callable[[str, int, int], None] | None,
    ) -> None:
        self._plan, self._weights, self._grids = plan, weights, grids
        self._model, self._kernels, self._threads = model, kernels, threads
        self._progress = progress or (lambda label, done, total: None)
        tables = [op for op in plan.ops if isinstance(op, ops.Embed)]
        self._length = min([LENGTH, *(plan.weights[op.table][0] for op in tables if op.by == "position")])
        self._texts = min(max(tables[0].width // 16, 4), TEXTS)

    def run(self) -> None:
        with np.errstate(all="ignore"):  # a NaN is reported where a token is chosen
            texts = self._sample_texts()
            runner, every = self._model.runner(READ_TOGETHER, self._length), list(stages(self._plan))
            carried: dict[str, dict[int, Floats]] = {}  # by name, then by text
            for done, stage in enumerate(every):
                self._calibrate(stage, runner, texts, carried, partial(self._report, done, len(every)))
            self._report(len(every), len(every))

    def _report(self, done: int, total: int, _tasks: int = 0) -> None:
        self._progress("Calibrating weights", done, total)

    def _sample_texts(self) -> Ints:
        """From fixed seeds: a random first token, and the model's own unfiltered draws from there on.

        Logits do not depend on batch mates, so neither do the texts.
        """
        length = self._length
        chances = np.array([np.random.default_rng(seed).random(length) for seed in range(self._texts)])
        texts = (chances * self._plan.vocabulary).astype(np.int64)
        room = (CACHE_BYTES + self._model.weight_bytes // 7) // self._model.cache_bytes(length)
        batches = np.array_split(np.arange(self._texts), ceil_div(self._texts, max(room, 1)))
        runner = self._model.runner(len(batches[0]), length)
        for index, batch in enumerate(batches):
            for at in range(1, length):
                for text, logits in zip(batch, runner.decode(texts[batch, at - 1], at - 1), strict=True):
                    texts[text, at] = _draw(logits, chances[text, at])
                self._progress("Writing sample text", index * length + at + 1, len(batches) * length)
        return texts

    def _calibrate(
        self,
        stage: Stage,
        runner: Runner,
        texts: Ints,
        carried: dict[str, dict[int, Floats]],
        tick: Callable[[int], None],
    ) -> None:
        """Move the carried values through a stage, then quantize its matrices for the inputs that they met."""
        readers = self._readers(stage)
        hessians = {value: Hessian(self._plan.named[value].width, self._kernels) for value in readers}
        onward = [name for name in stage.carried if name not in carried]
        if not (readers or onward):
            return
        plan = stage.plan(self._plan, [*readers, *onward])
        for first in range(0, len(texts), READ_TOGETHER):
            some = range(len(texts))[first : first + READ_TOGETHER]
            given = {entry.name: [carried[entry.name][text] for text in some] for entry in stage.entries}
            tapped = runner.taps(plan, texts[some], given)
            for text, taps in zip(some, tapped, strict=True):
                for name in given.keys() - stage.carried:
                    del carried[name][text]
                for name in onward:
                    carried.setdefault(name, {})[text] = taps[name]
            for value, hessian in hessians.items():
                run_tasks(hessian.add(np.concatenate([taps[value] for taps in tapped])), self._threads, tick)
        for value, names in readers.items():
            self._requantize(names, hessians.pop(value), tick)

    def _readers(self, stage: Stage) -> dict[str, list[str]]:
        """The quantized matrices that read each value. An expert's own hidden values are too seldom seen to count."""
        readers = defaultdict(list)
        for op in stage.ops:
            for name in matrices_of(op):
                value = self._plan.named[op.inputs[0]]
                if name in self._grids and not (isinstance(op, ops.ExpertLinear) and len(value.shape) > 1):
                    readers[value.name].append(name)
        return readers

    def _requantize(self, names: Sequence[str], hessian: Hessian, tick: Callable[[int], None]) -> None:
        tensors = [self._weights.tensors[name] for name in names]
        columns = run_tasks([partial(_column_squares, tensor) for tensor in tensors], self._threads, tick)
        scales = hessian.channel_scales(np.sum(columns, axis=0))
        if not (np.isfinite(scales).all() and scales.all()):  # the inputs were all zero, or not numbers
            return
        feedback = run_tasks(hessian.feedback(scales), self._threads, tick)
        for name, tensor in zip(names, tensors, strict=True):
            matrix = quantize(tensor, self._grids[name], self._kernels, scales, feedback)
            run_tasks(self._model.replace(name, matrix), self._threads, tick)


def _column_squares(tensor: Tensor) -> Floats:
    """Each channel's share of a matrix's sum of squares, judged from at most eight bands of rows."""
    count, band = tensor.shape[0], 64
    starts = range(0, count, max(band, ceil_div(count, 8)))
    bands = (tensor.floats(start, min(start + band, count)) for start in starts)
    squares: Floats = np.sum([np.einsum("ij,ij->j", rows, rows) for rows in bands], axis=0)
    return squares / np.float32(squares.sum() or 1)


def _draw(logits: Floats, chance: float) -> int:
    """Inverse-CDF sampling at temperature 1."""
    masses = np.exp(logits - logits.max())
    bins = np.add.reduceat(masses, np.arange(0, len(masses), _BIN)).cumsum(dtype=np.float64)
    point = chance * bins[-1]
    chosen = int((bins[:-1] <= point).sum())
    within = masses[chosen * _BIN : (chosen + 1) * _BIN].cumsum() + (bins[chosen - 1] if chosen else 0)
    return chosen * _BIN + int((within[:-1] <= point).sum())
