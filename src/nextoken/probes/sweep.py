"""Activation patching: one run for each layer and position, each with one value copied in from another prompt's run.

A patch changes nothing before its layer or its position. So a run starts at its layer, from the unpatched run's
residual stream, and at its position, on the unpatched run's cache; and many runs share each step.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from nextoken.arrays import Floats
from nextoken.backends.base import Segment
from nextoken.checkpoint import Checkpoint
from nextoken.engine import Engine, Request
from nextoken.engine.builder import fitted
from nextoken.engine.kv.pages import PageTable
from nextoken.errors import OptionError, PromptError
from nextoken.graph.patches import AffinePatch, is_grid
from nextoken.probes.patching import combine, copy_from
from nextoken.probes.resuming import borrowed, cache_is_full
from nextoken.probes.trace import Trace
from nextoken.probes.tracing import take_trace
from nextoken.probes.words import token_of
from nextoken.sampling import log_softmax

_RUNS = 64  # in one step


@dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    hook: str
    over: Literal["positions", "heads"]
    layers: list[int]  # those that have the hook
    columns: list[str]  # the source's tokens, or the heads' numbers
    scores: Floats  # [layers, columns]
    baseline: float  # the prompt's score with no patch
    target: float  # the source's own score

    @property
    def recovered(self) -> Floats:
        """The share of the way from `baseline` to `target` that each patch goes."""
        with np.errstate(all="ignore"):
            return (self.scores - np.float32(self.baseline)) / np.float32(self.target - self.baseline)

    def __repr__(self) -> str:
        return (
            f"<Sweep of {self.hook}: {len(self.layers)} layers × {len(self.columns)} {self.over}, "
            f"from {self.baseline:.3f} towards {self.target:.3f}>"
        )

    def _repr_html_(self) -> str:
        from nextoken.probes.notebook import sweep_html

        return sweep_html(self)


@dataclass(frozen=True)
class _Run:
    column: int
    first: int  # the first position that its patch changes
    patches: dict[str, AffinePatch]


def run_sweep(
    checkpoint: Checkpoint,
    engine: Engine,
    request: Request,
    source_request: Request,
    token: int | str,
    other: int | str | None,
    hook: str,
    over: Literal["positions", "heads"],
    memory_limit: int | str | None,
) -> Sweep:
    if over not in ("positions", "heads"):
        raise OptionError(f"over must be 'positions' or 'heads', not {over!r}.", "over")
    if len(request.prompt) != len(source_request.prompt):
        raise PromptError(
            f"The prompt has {len(request.prompt)} tokens and the source has {len(source_request.prompt)}. "
            "Patching pairs them by position, so reword one until the counts agree."
        )
    wanted = token_of(engine.tokenizer, token)
    rival = None if other is None else token_of(engine.tokenizer, other)

    def score(logits: Floats) -> float:
        return log_softmax(logits).item(wanted) if rival is None else logits.item(wanted) - logits.item(rival)

    names = engine.editor.match([f"blocks.*.{hook}"], "hook")
    layers = [int(name.split(".")[1]) for name in names]
    shapes = {engine.editor.row_shape(name, 1)[:-1] for name in names}
    if len(set(layers)) < len(layers):
        raise OptionError(f"hook must name one value of a block, but {hook!r} matches {names[0]}, {names[1]}.", "hook")
    if over == "heads" and (len(shapes) > 1 or shapes == {()}):
        raise OptionError(f"{hook} has no axis of heads. Use a hook that has, such as attn.hook_z.", "hook")
    entries = [f"blocks.{layer}.hook_resid_pre" for layer in layers]
    source = take_trace(checkpoint, engine, source_request, names, logits="last", memory_limit=memory_limit)
    base = take_trace(checkpoint, engine, request, [*names, *entries], logits="last", memory_limit=memory_limit)

    columns = source.tokens if over == "positions" else list(map(str, range(shapes.pop()[0])))
    baseline = score(base.logits[-1])
    scores = np.full((len(layers), len(columns)), baseline, np.float32)
    for row, (name, entry) in enumerate(zip(names, entries, strict=True)):
        runs = deque(_runs(base, source, name, entry, over))
        while runs:
            for column, logits in _step(engine, request, entry, runs):
                scores[row, column] = score(logits)
    return Sweep(hook, over, layers, columns, scores, baseline, score(source.logits[-1]))


def _runs(base: Trace, source: Trace, name: str, entry: str, over: str) -> Iterator[_Run]:
    """Where the two runs agree already, a patch changes nothing and needs no run."""
    differs = base[name] != source[name]
    differs = differs.swapaxes(0, 1) if is_grid(name) else differs
    differs = differs.reshape(len(differs), differs.shape[1], -1).any(2)  # [positions, heads or width]
    resumed = copy_from(base)
    for column in np.flatnonzero(differs.any(int(over == "positions"))).tolist():
        if over == "positions":
            first, patch = column, copy_from(source, positions=column)
        else:
            first, patch = int(differs[:, column].argmax()), copy_from(source, heads=column)
        yield _Run(column, first, {entry: combine(resumed, patch)} if name == entry else {entry: resumed, name: patch})


def _step(engine: Engine, request: Request, entry: str, runs: deque[_Run]) -> list[tuple[int, Floats]]:
    """Take as many runs as fit in one step, and give each one's column and last logits."""
    ids, edits = request.prompt, engine.editor.edits((), runs[0].patches, entry)
    plan = engine.editor.prepare(edits, frozenset(runs[0].patches) - {entry})
    segments: list[Segment] = []
    columns: list[int] = []
    with borrowed(engine) as (pool, tables):
        while runs and len(segments) < _RUNS and sum(len(segment.ids) for segment in segments) < engine.backend.chunk:
            tables.append(table := PageTable(whole=True))
            start = pool.open(table, ids[: runs[0].first], len(ids))  # less than asked for only means more to compute
            if start is None:
                break
            run = runs.popleft()
            patches = {name: fitted(engine, request, name, patch) for name, patch in run.patches.items()}
            segments.append(table.segment(ids[start:], start, 1, patches))
            columns.append(run.column)
        if not segments:
            raise cache_is_full()
        outputs = engine.backend.step(plan, segments)
        return [(column, output.logits[0].copy()) for column, output in zip(columns, outputs, strict=True)]
