"""Integrated gradients: which prompt tokens mattered to a prediction.

Every token's embedding moves along a straight line, from the vocabulary's mean embedding to its own. A token's part
is the metric's gradient along its line, integrated. (From zero, the line would change only a length, which norms undo.)

The exact parts add up to the change in the metric, over any stretch of the path. So each stretch's error is known, and
Simpson's rule halves the worst stretches until the errors are small.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from html import escape
from itertools import compress
from typing import NamedTuple

import numpy as np

from nextoken.arrays import Array, Floats, Ints
from nextoken.checkpoint import Checkpoint
from nextoken.engine import Engine, Request
from nextoken.engine.stream import replies
from nextoken.graph.ops import Embed
from nextoken.graph.patches import AffinePatch
from nextoken.probes import notebook
from nextoken.probes.gradients import backward_request, metric_of, require_backward, require_memory, run_backward

TOLERANCE = 0.02  # of the change in the metric
ROUNDING = 1e-3  # an error in the metric that float32 may account for
FIRST_STRETCHES, MOST_RUNS = 4, 1000
MEAN_ROWS = 4096  # of an embedding table, that are read at a time


@dataclass(frozen=True, eq=False, repr=False)
class Saliency:
    ids: list[int]
    tokens: list[str]
    parts: Floats  # one for each of the prompt's tokens
    text: str  # of the token that is explained
    other_text: str | None
    score: float  # the token's log-probability, or its logit less the other's
    baseline: float  # the score when every embedding is the mean
    runs: int  # forward and backward passes

    @property
    def error(self) -> float:
        """By how much the parts miss adding up to `score` less `baseline`."""
        return float(self.parts.sum()) - (self.score - self.baseline)

    @property
    def metric(self) -> str:
        if self.other_text is None:
            return f"log-probability of {self.text!r}"
        return f"logit of {self.text!r} less that of {self.other_text!r}"

    def __repr__(self) -> str:
        order = np.argsort(-np.abs(self.parts), kind="stable")[:5]
        largest = ", ".join(f"{self.tokens[at]!r} {self.parts[at]:+.3f}" for at in order)
        return f"<Saliency for the {self.metric}, from {self.baseline:.3f} to {self.score:.3f}: {largest}>"

    def _repr_html_(self) -> str:
        largest = float(np.abs(self.parts).max()) or 1
        parts = zip(self.tokens, self.parts.tolist(), strict=True)
        shaded = "".join(notebook.token(token, part / largest, f"{part:+.4f}") for token, part in parts)
        caption = (
            f"Each token's part in the <code>{escape(self.metric)}</code>, from {self.baseline:.3f} to "
            f"{self.score:.3f}. Blue raises it and orange lowers it."
        )
        return notebook.table(caption, [], [[shaded]])


@dataclass(frozen=True)
class _Between(AffinePatch):
    """The embeddings, a share of the way from the mean to their own."""

    mean: Floats
    lines: Floats  # [positions, …]
    share: float

    def fill(self, keep: Floats, add: Floats, positions: Ints) -> None:
        keep[:] = 0
        add[:] = self.mean + self.share * self.lines[positions]


class _Point(NamedTuple):
    share: float
    score: float
    slopes: Array  # of the score along each token's line


class _Stretch(NamedTuple):
    start: _Point
    middle: _Point
    end: _Point

    @property
    def parts(self) -> Array:
        start, middle, end = self
        return np.asarray((start.slopes + 4 * middle.slopes + end.slopes) / 6 * (end.share - start.share))

    @property
    def error(self) -> float:
        return float(self.parts.sum()) - (self.end.score - self.start.score)


def integrate_gradients(
    checkpoint: Checkpoint, engine: Engine, request: Request, token: int | str | None, other: int | str | None
) -> Saliency:
    require_backward(checkpoint, engine)
    metric = metric_of(engine, _likeliest(engine, request) if token is None else token, other)
    tables = [op for op in checkpoint.plan.ops if isinstance(op, Embed) and op.by == "id"]
    paths = {op.name: _path(checkpoint, engine, op, request.prompt) for op in tables}
    request = backward_request(checkpoint, request, metric, list(paths))

    def at(share: float) -> Request:
        moved = {name: replace(path, share=share) for name, path in paths.items()}
        return replace(request, patches={**request.patches, **moved})

    def measure(shares: list[float]) -> Iterator[_Point]:
        for share, result in zip(shares, run_backward(engine, map(at, shares)), strict=True):
            slopes = [(result.gradient(name) * path.lines).reshape(len(path.lines), -1) for name, path in paths.items()]
            yield _Point(share, result.scores.item(), np.hstack(slopes).sum(1, dtype=np.float64))

    require_memory(engine, at(1), "Shorten the prompt.", copies=MOST_RUNS)
    points = list(measure(np.linspace(0, 1, 2 * FIRST_STRETCHES + 1).tolist()))
    baseline, score = points[0].score, points[-1].score
    allowed = max(TOLERANCE * abs(score - baseline), ROUNDING)
    while len(points) < MOST_RUNS and (shares := _refinements(_stretches(points), allowed)):
        points = sorted([*points, *measure(shares)], key=lambda point: point.share)

    text_of = engine.tokenizer.token_text
    return Saliency(
        ids=request.prompt,
        tokens=list(map(text_of, request.prompt)),
        parts=np.sum([stretch.parts for stretch in _stretches(points)], axis=0).astype(np.float32),
        text=text_of(metric.tokens[0]),
        other_text=None if metric.other is None else text_of(metric.other),
        score=score,
        baseline=baseline,
        runs=len(points),
    )


def _stretches(points: list[_Point]) -> list[_Stretch]:
    return list(map(_Stretch, points[::2], points[1::2], points[2::2]))


def _refinements(stretches: list[_Stretch], allowed: float) -> list[float]:
    """The new shares that halve the worst stretches. There are none once the errors are within what is `allowed`.

    That goes for their sum, and also for their root sum of squares, since errors that cancel still blur the parts.
    """
    errors = np.array([stretch.error for stretch in stretches])
    if not max(abs(errors.sum()), np.linalg.norm(errors)) > allowed:
        return []
    worst = compress(stretches, np.abs(errors) >= np.abs(errors).max() / 4)
    return [(side.share + middle.share) / 2 for start, middle, end in worst for side in (start, end)]


def _path(checkpoint: Checkpoint, engine: Engine, op: Embed, ids: Iterable[int]) -> _Between:
    count, read = checkpoint.plan.weights[op.table][0], partial(engine.backend.weight, op.table)
    sums = np.stack([read(start, start + MEAN_ROWS).sum(0) for start in range(0, count, MEAN_ROWS)])
    mean = sums.sum(0).reshape(op.shape) / count
    rows = np.concatenate([read(id, id + 1) for id in ids]).reshape(-1, *op.shape)
    return _Between(mean, rows - mean, 1)


def _likeliest(engine: Engine, request: Request) -> int:
    found: list[int] = []

    def choose(_: int, logits: Floats) -> None:
        found.append(int(logits[-1, : engine.tokenizer.size].argmax()))

    next(replies(engine, [replace(request, logits_from=len(request.prompt) - 1, on_logits=choose)]))
    return found[0]
