"""Activation patching: one run for each layer and position, each with one value copied in from another prompt's run.

A patch changes nothing before its layer or its position. So a run starts at its layer, from the unpatched run's
residual stream, and at its position, on the unpatched run's cache; and many runs share each step.
"""

from collections.abc import Iterator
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
from nextoken.probes.patching import combine, copy_from
from nextoken.probes.trace import Trace
from nextoken.probes.trace_names import by_token
from nextoken.probes.tracing import take_trace
from nextoken.probes.words import token_of
from nextoken.sampling import log_softmax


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
        rows = (
            [layer, *(notebook.token(f"{share:.2f}", share) for share in shares)]
            for layer, shares in zip(self.layers, self.recovered.tolist(), strict=True)
        )
        caption = f"Share recovered by patching {escape(self.hook)}"
        return notebook.table(caption, ["layer", *map(notebook.token, self.columns)], rows)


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
    layers = [block for name in names if (block := engine.editor.op(name).block) is not None]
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

    def keep(row: int, column: int, _position: int, logits: Floats) -> None:
        scores[row, column] = score(logits[-1])

    for row, (name, entry) in enumerate(zip(names, entries, strict=True)):  # one layer's runs have one plan
        runs = _runs(engine, request, base, source, name, entry, over)
        list(replies(engine, (replace(run, on_logits=partial(keep, row, column)) for column, run in runs)))
    return Sweep(hook, over, layers, columns, scores, baseline, score(source.logits[-1]))


def _runs(
    engine: Engine, request: Request, base: Trace, source: Trace, name: str, entry: str, over: str
) -> Iterator[tuple[int, Request]]:
    """One layer's columns and their requests. Where the traces agree, a patch changes nothing and needs no run."""
    differs = by_token(name, base[name]) != by_token(name, source[name])
    differs = differs.reshape(len(differs), differs.shape[1], -1).any(2)  # [positions, heads or width]
    resumed = fitted(engine, request, entry, copy_from(base))
    request = replace(request, start_at=entry, logits_from=len(request.prompt) - 1)
    for column in np.flatnonzero(differs.any(int(over == "positions"))).tolist():
        if over == "positions":
            first, patch = column, copy_from(source, positions=column)
        else:
            first, patch = int(differs[:, column].argmax()), copy_from(source, heads=column)
        patch = combine(copy_from(base), patch) if name == entry else patch
        patches = {entry: resumed} | {name: fitted(engine, request, name, patch)}
        yield column, replace(request, patches=patches, patches_from=first)
