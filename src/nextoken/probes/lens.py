"""The logit lens: put the residual stream after each block through the model's own final norm and head."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from nextoken.arrays import Floats
from nextoken.backends.cache import PAGE
from nextoken.checkpoint import Checkpoint
from nextoken.engine import Engine, Request
from nextoken.engine.kv.pages import PageTable
from nextoken.errors import OptionError
from nextoken.graph.edits import Edits
from nextoken.probes.patching import Rows
from nextoken.probes.prediction import leaders, rank
from nextoken.probes.provenance import require_same_weights
from nextoken.probes.resuming import borrowed, cache_is_full
from nextoken.probes.trace import Trace
from nextoken.probes.tracing import position_in, take_trace
from nextoken.probes.words import token_of
from nextoken.sampling import softmax
from nextoken.text import Tokenizer

TAPS = ("blocks.0.hook_resid_pre", "blocks.*.hook_resid_post")


@dataclass(frozen=True)
class Guess:
    id: int
    text: str
    logit: float
    prob: float


@dataclass(frozen=True, eq=False, repr=False)
class Lens:
    """One row for the embedding and one for each block. The last row is the model's output."""

    position: int
    labels: list[str]
    logits: Floats  # [rows, vocabulary]
    tokenizer: Tokenizer = field(repr=False)

    @cached_property
    def probs(self) -> Floats:
        return softmax(self.logits)

    def top(self, row: int = -1, count: int = 5) -> list[Guess]:
        row = position_in("row", row, len(self.labels))
        return [
            Guess(token, self.tokenizer.token_text(token), self.logits.item(row, token), self.probs.item(row, token))
            for token in leaders(self.logits[row, : self.tokenizer.size], count).tolist()
        ]

    def ranks(self, token: int | str) -> list[int]:
        """A token's rank in each row, from 1."""
        token = token_of(self.tokenizer, token)
        return [rank(row[: self.tokenizer.size], token) for row in self.logits]

    def __repr__(self) -> str:
        guesses = (repr(guess.text) for row in range(len(self.labels)) for guess in self.top(row, 1))
        return f"<Lens {' → '.join(guesses)}>"

    def _repr_html_(self) -> str:
        from nextoken.probes.notebook import lens_html

        return lens_html(self)


def apply_lens(checkpoint: Checkpoint, engine: Engine, run: Request | Trace, position: int) -> Lens:
    position = position_in("position", position, len(run.ids if isinstance(run, Trace) else run.prompt))
    if isinstance(run, Trace):
        require_same_weights(trace := run, checkpoint, engine)
    else:
        if not engine.editor.edits((), run.patches).called:  # only a function can look at later tokens
            run = replace(run, prompt=run.prompt[: position + 1])
        trace = take_trace(checkpoint, engine, run, TAPS, position, "last")
    if position < trace.start:
        raise OptionError(f"position is {position}, but the trace starts at {trace.start}.", "position")
    if late := [name for name in trace.patched if name.startswith("ln_final.")]:
        raise OptionError(f"The lens applies the final norm itself, and would miss the patch of {late[0]}.", "patches")
    names = engine.editor.match(TAPS)
    stream = np.stack([trace[name][position - trace.start] for name in names])
    labels = ["embedding", *(f"block {layer}" for layer in range(len(names) - 1))]
    rows = min(PAGE, engine.context)
    logits = [_head(engine, names[-1], stream[at : at + rows]) for at in range(0, len(stream), rows)]
    return Lens(position, labels, np.concatenate(logits), engine.tokenizer)


def _head(engine: Engine, last: str, stream: Floats) -> Floats:
    """Through the back end, so that the arithmetic is the output's own at any precision."""
    count, table = len(stream), PageTable(whole=True)
    with borrowed(engine) as (pool, tables):
        tables.append(table)
        if pool.open(table, (), count) is None:
            raise cache_is_full()
        segment = table.segment([0] * count, 0, count, {last: Rows(np.arange(count), stream, replace=True)})
        return engine.backend.step(engine.editor.prepare(Edits(entry=last)), [segment])[0].logits.copy()
