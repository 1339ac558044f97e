"""Integrated gradients: which prompt tokens mattered to a prediction.

Every token's embedding moves along a straight line, from a baseline to its own. A token's part is the metric's gradient
along its line, integrated, and averaged over a few baselines. Each is seeded Gaussian noise, with the mean and
deviation of the vocabulary's embeddings. Simpler ones fail on Llama-like models: at zero the gradients overflow, and
where all tokens are alike the metric is so rough that it takes a thousand runs to integrate.

The exact parts add up to the change in the metric, over any stretch of the path. So each stretch's error is known, and
Simpson's rule halves the worst stretches until the errors are small.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from html import escape
from itertools import compress
from statistics import fmean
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

TOLERANCE = 0.01  # of the change in the metric
ROUNDING = 1e-3  # an error in the metric that float32 may account for
BASELINES = 4
FIRST_SHARES = (0, 0.25, 0.5, 0.75, 1)  # of each path: two stretches
MOST_RUNS = 1000
TABLE_ROWS = 4096  # of an embedding table, that are read at a time


@dataclass(frozen=True, eq=False, repr=False)
class Saliency:
    ids: list[int]
    tokens: list[str]
    parts: Floats  # one for each of the prompt's tokens
    spread: Floats  # each part's standard error over the baselines
    text: str  # of the token that is explained
    other_text: str | None
    score: float  # the token's log-probability, or its logit less the other's
    baseline: float  # the mean score when every embedding is noise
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
        rows = zip(self.tokens, self.parts.tolist(), self.spread.tolist(), strict=True)
        shaded = "".join(notebook.token(text, part / largest, f"{part:+.3f} ± {by:.3f}") for text, part, by in rows)
        caption = (
            f"Each token's part in the <code>{escape(self.metric)}</code>, from {self.baseline:.3f} to "
            f"{self.score:.3f}. Blue raises it and orange lowers it."
        )
        return notebook.table(caption, [], [[shaded]])


@dataclass(frozen=True)
class _Between(AffinePatch):
    """The embeddings, a share of the way from a baseline to their own."""

    baseline: Floats  # [positions, …]
    lines: Floats
    share: float = 1

    def fill(self, keep: Floats, add: Floats, positions: Ints) -> None:
        keep[:] = 0
        add[:] = self.baseline[positions] + self.share * self.lines[positions]


class _Place(NamedTuple):
    path: int  # there is one from each baseline
    share: float


class _Point(NamedTuple):
    score: float
    slopes: Array  # of the score along each token's line


class _Stretch(NamedTuple):
    ends: tuple[_Place, _Place]
    middle: _Place
    parts: Array
    error: float  # in the mean over paths


def integrate_gradients(
    checkpoint: Checkpoint, engine: Engine, request: Request, token: int | str | None, other: int | str | None
) -> Saliency:
    require_backward(checkpoint, engine)
    metric = metric_of(engine, _likeliest(engine, request) if token is None else token, other)
    tables = [op for op in checkpoint.plan.ops if isinstance(op, Embed) and op.by == "id"]
    paths = {op.name: _paths(checkpoint, engine, op, request.prompt) for op in tables}
    request = backward_request(checkpoint, request, metric, list(paths))

    def at(place: _Place) -> Request:
        moved = {name: replace(each[place.path], share=place.share) for name, each in paths.items()}
        return replace(request, patches={**request.patches, **moved})

    points: dict[_Place, _Point] = {}
    places = [_Place(path, share) for path in range(BASELINES) for share in FIRST_SHARES]
    require_memory(engine, at(places[0]), "Shorten the prompt.", copies=MOST_RUNS)
    while places and len(points) + len(places) <= MOST_RUNS:
        for place, result in zip(places, run_backward(engine, map(at, places)), strict=True):
            terms = [result.gradient(name) * each[place.path].lines for name, each in paths.items()]
            points[place] = _Point(result.scores.item(), np.hstack(terms).sum(1, dtype=np.float64))
        baseline, score = (fmean(points[_Place(path, end)].score for path in range(BASELINES)) for end in (0, 1))
        stretches = list(_stretches(points))
        places = _refinements(stretches, max(TOLERANCE * abs(score - baseline), ROUNDING))

    by_path = np.zeros((BASELINES, len(request.prompt)), np.float32)
    for stretch in stretches:
        by_path[stretch.middle.path] += stretch.parts
    text_of = engine.tokenizer.token_text
    return Saliency(
        ids=request.prompt,
        tokens=list(map(text_of, request.prompt)),
        parts=by_path.mean(0),
        spread=by_path.std(0, ddof=1) / BASELINES**0.5,
        text=text_of(metric.tokens[0]),
        other_text=None if metric.other is None else text_of(metric.other),
        score=score,
        baseline=baseline,
        runs=len(points),
    )


def _stretches(points: Mapping[_Place, _Point]) -> Iterator[_Stretch]:
    """Simpson's rule on every three points of each path."""
    for path in range(BASELINES):
        places = sorted(place for place in points if place.path == path)
        for first, middle, last in zip(places[::2], places[1::2], places[2::2], strict=False):
            slopes = (points[first].slopes + 4 * points[middle].slopes + points[last].slopes) / 6
            parts, change = slopes * (last.share - first.share), points[last].score - points[first].score
            yield _Stretch((first, last), middle, parts, (parts.sum() - change) / BASELINES)


def _refinements(stretches: list[_Stretch], allowed: float) -> list[_Place]:
    """The new places that halve the worst stretches. There are none once the errors are within what is `allowed`.

    That goes for their sum, and also for their root sum of squares, since errors that cancel still blur the parts.
    """
    errors = np.array([stretch.error for stretch in stretches])
    if not max(abs(errors.sum()), np.linalg.norm(errors)) > allowed:
        return []
    worst = compress(stretches, np.abs(errors) >= np.abs(errors).max() / 4)
    return [_Place(end.path, (end.share + each.middle.share) / 2) for each in worst for end in each.ends]


def _paths(checkpoint: Checkpoint, engine: Engine, op: Embed, ids: Iterable[int]) -> list[_Between]:
    count, read = checkpoint.plan.weights[op.table][0], partial(engine.backend.weight, op.table)
    blocks = (read(start, start + TABLE_ROWS) for start in range(0, count, TABLE_ROWS))
    mean, square = np.sum([(block.sum(0), np.square(block).sum(0)) for block in blocks], axis=0) / count
    rows = np.concatenate([read(id, id + 1) for id in ids])
    noise = np.random.default_rng(0).standard_normal((BASELINES // 2, *rows.shape), np.float32)
    noise *= np.sqrt(np.maximum(square - mean * mean, 0))
    return [_Between(baseline, rows - baseline) for baseline in (*(mean + noise), *(mean - noise))]


def _likeliest(engine: Engine, request: Request) -> int:
    found: list[int] = []

    def choose(_: int, logits: Floats) -> None:
        found.append(int(logits[-1, : engine.tokenizer.size].argmax()))

    next(replies(engine, [replace(request, logits_from=len(request.prompt) - 1, on_logits=choose)]))
    return found[0]
