"""Activation patching: one run for each layer and position, each with one value copied in from another prompt's run.

A patch changes nothing before its layer or its position. So a run starts at its layer, from the unpatched run's
residual stream, and at its position, on the unpatched run's cache; and many runs share each step.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from html import escape
from typing import Literal

import numpy as np

from nextoken.arrays import Floats
from nextoken.checkpoint import Checkpoint
from nextoken.engine import Engine, Request
from nextoken.engine.builder import fitted
from nextoken.engine.stream import replies
from nextoken.errors import OptionError, PromptError
from nextoken.probes import notebook
from nextoken.probes.gradient_patching import estimate_patching
from nextoken.probes.patching import combine, copy_from
from nextoken.probes.prompt_lists import Pair
from nextoken.probes.trace import Trace
from nextoken.probes.trace_names import by_token
from nextoken.probes.tracing import require_room, take_traces

Result = tuple[Floats, float, float]  # one prompt's scores, baseline and target


@dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    hook: str
    over: Literal["positions", "heads"]
    layers: list[int]  # those that have the hook
    columns: list[str]  # the (first) source's tokens, or the heads' numbers
    scores: Floats  # [layers, columns]. This and the next two are means over the prompts.
    baseline: float  # the prompt's score with no patch
    target: float  # the source's own score
    each: Floats  # [prompts, layers, columns]

    @classmethod
    def of(
        cls,
        hook: str,
        over: Literal["positions", "heads"],
        layers: list[int],
        columns: list[str],
        count: int,
        results: Iterable[Result],
    ) -> "Sweep":
        """From the results of `count` prompts."""
        require_room(4 * count * len(layers) * len(columns), "The scores", "Sweep fewer prompts at a time.")
        each, ends = np.empty((count, len(layers), len(columns)), np.float32), np.empty((count, 2))
        for index, (scores, *both) in enumerate(results):
            each[index], ends[index] = scores, both
        # As a change from the baseline, so that a patch that does nothing recovers exactly 0.
        baseline, target = ends.mean(0).tolist()
        change = (each - ends[:, :1, None].astype(np.float32)).mean(0, np.float64)
        mean = each[0] if count == 1 else (np.float32(baseline) + change).astype(np.float32)
        return cls(hook, over, layers, columns, mean, baseline, target, each)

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
        rows = (
            [layer, *(notebook.token(f"{share:.2f}", share) for share in shares)]
            for layer, shares in zip(self.layers, self.recovered.tolist(), strict=True)
        )
        caption = f"Share recovered by patching {escape(self.hook)}"
        return notebook.table(caption, ["layer", *map(notebook.token, self.columns)], rows)


def run_sweep(
    checkpoint: Checkpoint,
    engine: Engine,
    pairs: Sequence[Pair],
    hook: str,
    over: Literal["positions", "heads"],
    method: Literal["patch", "gradient"],
    memory_limit: int | str | None,
) -> Sweep:
    if over not in ("positions", "heads"):
        raise OptionError(f"over must be 'positions' or 'heads', not {over!r}.", "over")
    if method not in ("patch", "gradient"):
        raise OptionError(f"method must be 'patch' or 'gradient', not {method!r}.", "method")
    if over == "positions" and len(lengths := {len(pair.prompt.prompt) for pair in pairs}) > 1:
        raise PromptError(
            f"The prompts have from {min(lengths)} to {max(lengths)} tokens, so their positions cannot be averaged. "
            "Sweep each length apart, or over heads."
        )
    names = engine.editor.match([f"blocks.*.{hook}"], "hook")
    layers = [block for name in names if (block := engine.editor.op(name).block) is not None]
    shapes = {engine.editor.row_shape(name, 1)[:-1] for name in names}
    if len(set(layers)) < len(layers):
        raise OptionError(f"hook must name one value of a block, but {hook!r} matches {names[0]}, {names[1]}.", "hook")
    if over == "heads" and (len(shapes) > 1 or shapes == {()}):
        raise OptionError(f"{hook} has no axis of heads. Use a hook that has, such as attn.hook_z.", "hook")
    entries = [f"blocks.{layer}.hook_resid_pre" for layer in layers]
    columns = list(map(engine.tokenizer.token_text, pairs[0].source.prompt))
    columns = columns if over == "positions" else list(map(str, range(shapes.pop()[0])))

    def patched() -> Iterator[Result]:
        for pair, base, source in unpatched(checkpoint, engine, pairs, [*names, *entries], names, memory_limit):
            runs = (
                (((row, column), run) for column, run in _runs(engine, pair.prompt, base, source, name, entry, over))
                for row, name, entry in zip(range(len(names)), names, entries, strict=True)
            )
            yield scored(engine, pair, base, source, (len(layers), len(columns)), runs)

    def estimated() -> Iterator[Result]:
        for each in estimate_patching(checkpoint, engine, pairs, names, memory_limit):
            yield each.baseline + each.effects.sum(2 if over == "positions" else 1), each.baseline, each.target

    return Sweep.of(hook, over, layers, columns, len(pairs), patched() if method == "patch" else estimated())


def unpatched(
    checkpoint: Checkpoint,
    engine: Engine,
    pairs: Sequence[Pair],
    taps: Iterable[str],
    source_taps: Iterable[str],
    memory_limit: int | str | None,
) -> Iterator[tuple[Pair, Trace, Trace]]:
    """Each pair with its two traces. The sources leave the prefix cache to the prompts, whose runs resume there."""
    prompts, sources = (pair.prompt for pair in pairs), (replace(pair.source, cache=False) for pair in pairs)
    trace = partial(take_traces, checkpoint, engine, logits="last", memory_limit=memory_limit)
    return zip(pairs, trace(prompts, taps), trace(sources, source_taps), strict=True)


def scored(
    engine: Engine,
    pair: Pair,
    base: Trace,
    source: Trace,
    shape: tuple[int, int],
    groups: Iterable[Iterable[tuple[tuple[int, int], Request]]],
) -> Result:
    """Run each cell's request, a group with one plan at a time. A cell that has none keeps the baseline."""
    baseline = pair.score(base.logits[-1])
    scores = np.full(shape, baseline, np.float32)

    def keep(cell: tuple[int, int], _position: int, logits: Floats) -> None:
        scores[cell] = pair.score(logits[-1])

    for group in groups:
        runs = (replace(run, logits_from=len(run.prompt) - 1, on_logits=partial(keep, cell)) for cell, run in group)
        list(replies(engine, runs))
    return scores, baseline, pair.score(source.logits[-1])


def _runs(
    engine: Engine, request: Request, base: Trace, source: Trace, name: str, entry: str, over: str
) -> Iterator[tuple[int, Request]]:
    """One layer's columns and their requests. Where the traces agree, a patch changes nothing and needs no run."""
    differs = by_token(name, base[name]) != by_token(name, source[name])
    differs = differs.reshape(len(differs), differs.shape[1], -1).any(2)  # [positions, heads or width]
    resumed = fitted(engine, request, entry, copy_from(base))
    request = replace(request, start_at=entry)
    for column in np.flatnonzero(differs.any(int(over == "positions"))).tolist():
        if over == "positions":
            first, patch = column, copy_from(source, positions=column)
        else:
            first, patch = int(differs[:, column].argmax()), copy_from(source, heads=column)
        patch = combine(copy_from(base), patch) if name == entry else patch
        patches = {entry: resumed} | {name: fitted(engine, request, name, patch)}
        yield column, replace(request, patches=patches, patches_from=first)
