"""Path patching: for each head, a run in which only chosen receivers see that head's output from another prompt.

The path is the residual stream itself: every sublayer between the head and a receiver is held at its own output. So
what a receiver reads needs no run, and each run starts at its first receiver's layer and its first changed position.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np

from nextoken.arrays import Floats
from nextoken.backends.base import Segment
from nextoken.backends.reference import evaluate
from nextoken.checkpoint import Checkpoint
from nextoken.engine import Engine, Request
from nextoken.engine.builder import fitted
from nextoken.errors import OptionError
from nextoken.graph import ops
from nextoken.graph.plan import Plan
from nextoken.probes.patching import Indices, Rows, copy_from
from nextoken.probes.prompt_lists import Pair
from nextoken.probes.sweep import Result, Sweep, scored, unpatched
from nextoken.probes.trace import Trace
from nextoken.probes.trace_names import for_each_head

Receivers = str | Iterable[str] | Mapping[str, Indices | None]  # names or globs, with their heads if not all

_BETWEEN_BLOCKS = (".hook_resid_pre", ".hook_resid_post")
_STREAMS = (*_BETWEEN_BLOCKS, ".hook_resid_mid", ".hook_mlp_in")
_UPDATES = ("mixer_update", "mlp_update", "layer_embedding")


def patch_paths(
    checkpoint: Checkpoint,
    engine: Engine,
    pairs: Sequence[Pair],
    receivers: Receivers | None,
    positions: Indices | None,
    memory_limit: int | str | None,
) -> Sweep:
    heads = _receivers(engine, receivers)
    streams = {name: _stream(engine.editor.hooks[name]) for name in heads}
    results = [op for op in engine.editor.hooks.values() if isinstance(op, ops.HeadResults)]
    senders = [sender for op in results if (sender := _Sender(checkpoint.plan, engine, op, streams)).reaches]
    if not senders:
        raise OptionError(f"No attention head comes before {[*heads][-1]}. Name a later receiver.", "receivers")
    names, shape = [sender.name for sender in senders], (len(senders), max(op.shape[0] for op in results))

    def patched() -> Iterator[Result]:
        updates = (op.name for op in engine.editor.hooks.values() if op.role in _UPDATES)
        taps = [*names, *heads, *streams.values(), *updates, "*.hook_resid_pre"]
        for pair, base, source in unpatched(checkpoint, engine, pairs, taps, names, memory_limit):
            slots = {name: _fitted(engine, pair, name, base, positions, own) for name, own in heads.items()}
            groups = (
                (((row, head), run) for row, sender in alike for head, run in sender.runs(pair, base, source, slots))
                for _, alike in groupby(enumerate(senders), lambda each: each[1].reaches)
            )
            yield scored(engine, pair, base, source, shape, groups)

    layers, columns = [sender.layer for sender in senders], list(map(str, range(shape[1])))
    return Sweep.of(f"attn.hook_result → {', '.join(heads)}", "heads", layers, columns, len(pairs), patched())


def _receivers(engine: Engine, given: Receivers | None) -> dict[str, Indices | None]:
    """By exact name, in running order."""
    editor = engine.editor
    if given is None:
        given = editor.match(["*.hook_resid_post"])[-1]
    if not isinstance(given, Mapping):
        given = dict.fromkeys([given] if isinstance(given, str) or not isinstance(given, Iterable) else given)
    found: dict[str, Indices | None] = {}
    for pattern, heads in given.items():
        for name in editor.match([pattern], "receivers"):
            if name in found:
                raise OptionError(f"Two receivers name {name}; list its heads once.", "receivers")
            if not _stream(editor.hooks[name]).endswith(_STREAMS):
                raise OptionError(
                    f"A receiver reads the residual stream, and {name} does not. Name a block's hook_q_input, "
                    "hook_k_input, hook_v_input, hook_attn_in, hook_mlp_in or hook_resid_post.",
                    "receivers",
                )
            found[name] = heads
    if not found:
        raise OptionError("receivers is empty. Name some, or leave it out.", "receivers")
    return {name: found[name] for name in editor.match(found)}


def _stream(receiver: ops.Op) -> str:
    return receiver.inputs[0] if isinstance(receiver, ops.Repeat) else receiver.name


def _fitted(
    engine: Engine, pair: Pair, name: str, base: Trace, positions: Indices | None = None, heads: Indices | None = None
) -> Rows:
    """The patch that gives a value its own rows back."""
    patch = fitted(engine, pair.prompt, name, copy_from(base, positions, heads))
    assert isinstance(patch, Rows)
    return patch


class _Sender:
    """One layer's heads, and the operations that carry their sum along the residual stream to the receivers."""

    def __init__(self, plan: Plan, engine: Engine, results: ops.HeadResults, streams: Mapping[str, str]) -> None:
        assert results.block is not None
        self.name, self.layer = results.name, results.block
        self._engine, self._streams, self._sum = engine, streams, results.sibling("out")
        projection = (op for op in plan.ops if isinstance(op, ops.Linear) and op.weight == results.weight)
        self._bias = engine.backend.weight(bias) if (bias := next(projection).bias) else np.float32(0)

        needed, earlier = set(streams.values()), []
        for op in reversed(plan.ops):
            frozen = op.role in _UPDATES and (op.role, op.block) != ("mixer_update", self.layer)
            if op.name in needed and op.name != self._sum and not frozen:
                needed.update(op.inputs)
                earlier.append(op)
        self._path: list[ops.Op] = []
        changed = {self._sum}
        for op in reversed(earlier):
            if not changed.isdisjoint(op.inputs):
                changed.add(op.name)
                self._path.append(op)
        self._last_reader = {name: op for op in self._path for name in op.inputs}
        self.reaches = [name for name, stream in streams.items() if stream in changed]

    def runs(self, pair: Pair, base: Trace, source: Trace, slots: Mapping[str, Rows]) -> Iterator[tuple[int, Request]]:
        """Each head and its request. A head whose output is the same in both traces needs none."""
        hooks, entry = self._engine.editor.hooks, self.reaches[0]
        wanted = slots[entry].slots >= 0
        differs = (source[self.name] != base[self.name]).any(2) & wanted[:, None]  # [positions, heads]
        entry = entry if entry.endswith(_BETWEEN_BLOCKS) else f"blocks.{hooks[entry].block}.hook_resid_pre"
        resumed, first = _fitted(self._engine, pair, entry, base), int(differs.any(1).argmax())
        changes = self._changes(base, source, first)
        for head in np.flatnonzero(differs.any(0)).tolist():
            patches = {entry: resumed}
            for name in self.reaches:
                rows = base[self._streams[name]].copy()
                rows[first:][wanted[first:]] += changes[name][head][wanted[first:]]
                rows = for_each_head(rows, hooks[name].shape[0]) if isinstance(hooks[name], ops.Repeat) else rows
                patches[name] = replace(patches.get(name, slots[name]), rows=rows)
            start = int(differs[:, head].argmax())
            yield head, replace(pair.prompt, patches=patches, start_at=entry, patches_from=start)

    def _changes(self, base: Trace, source: Trace, first: int) -> dict[str, Floats]:
        """How far each head of the source moves each receiver's input: [heads, positions from `first`, width]."""
        own, theirs = (trace[self.name][first:].swapaxes(0, 1) for trace in (base, source))
        unchanged = own.sum(0, keepdims=True) + self._bias
        sums = np.concatenate([unchanged + (theirs - own), unchanged])
        values = {self._sum: np.concatenate(sums)}
        for op in self._path:
            inputs = [values[at] if at in values else np.tile(base[at][first:], (len(sums), 1)) for at in op.inputs]
            values[op.name] = evaluate(op, inputs, Segment((), 0, ()), self._engine.backend)
            for name in op.inputs:
                if name not in self._streams.values() and self._last_reader[name] is op:
                    values.pop(name, None)
        read = {name: values[self._streams[name]].reshape(sums.shape) for name in self.reaches}
        return {name: rows[:-1] - rows[-1] for name, rows in read.items()}
