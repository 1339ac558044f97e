"""The logit lens: put the residual stream after each block through the model's own final norm and head."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from nextoken.arrays import Floats
from nextoken.backends.cache import PAGE
from nextoken.checkpoint import Checkpoint
from nextoken.engine import Engine, Request
from nextoken.engine.stream import replies
from nextoken.errors import OptionError
from nextoken.probes import notebook
from nextoken.probes.patching import Rows
from nextoken.probes.prediction import leaders, rank
from nextoken.probes.provenance import require_same_weights
from nextoken.probes.trace import Trace
from nextoken.probes.tracing import position_in, take_trace
from nextoken.probes.words import token_of
from nextoken.sampling import Sampling, softmax
from nextoken.text import Tokenizer

TAPS = ("blocks.0.hook_resid_pre", "blocks.*.hook_resid_post")


@dataclass(frozen=True)
class TopToken:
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

    def top(self, row: int = -1, count: int = 5) -> list[TopToken]:
        row = position_in("row", row, len(self.labels))
        return [
            TopToken(token, self.tokenizer.token_text(token), self.logits.item(row, token), self.probs.item(row, token))
            for token in leaders(self.logits[row, : self.tokenizer.size], count).tolist()
        ]

    def ranks(self, token: int | str) -> list[int]:
        """A token's rank in each row, from 1."""
        token = token_of(self.tokenizer, token)
        return [rank(row[: self.tokenizer.size], token) for row in self.logits]

    def __repr__(self) -> str:
        texts = (repr(best.text) for row in range(len(self.labels)) for best in self.top(row, 1))
        return f"<Lens {' → '.join(texts)}>"

    def _repr_html_(self) -> str:
        rows = (
            [label, *(f"{notebook.token(best.text, best.prob)} {best.prob:.2f}" for best in self.top(row))]
            for row, label in enumerate(self.labels)
        )
        return notebook.table(f"What each layer would predict after position {self.position}", [], rows)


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
    if late := late_patches(engine, trace):
        raise OptionError(f"The lens applies the final norm itself, and would miss the patch of {late[0]}.", "patches")
    names = engine.editor.match(TAPS)
    stream = np.stack([trace[name][position - trace.start] for name in names])
    labels = ["embedding", *(f"block {layer}" for layer in range(len(names) - 1))]
    return Lens(position, labels, _unembed(checkpoint, engine, names[-1], stream), engine.tokenizer)


def late_patches(engine: Engine, trace: Trace) -> list[str]:
    """The values after the last block that were patched."""
    hooks = list(engine.editor.hooks)
    return [name for name in hooks[hooks.index(engine.editor.match(TAPS)[-1]) + 1 :] if name in trace.patched]


def _unembed(checkpoint: Checkpoint, engine: Engine, last: str, stream: Floats) -> Floats:
    """Run the model from its `last` residual stream, so that the arithmetic is the output's own at any precision."""
    logits = np.empty((len(stream), checkpoint.plan.vocabulary), np.float32)
    most = min(PAGE, engine.context)  # rows in one request: any cache holds so many

    def request(first: int) -> Request:
        def keep(position: int, values: Floats) -> None:
            logits[first + position :][: len(values)] = values

        rows = stream[first : first + most]
        patches = {last: Rows(np.arange(len(rows)), rows, replace=True)}
        return Request([0] * len(rows), Sampling.resolve(1.0), 0, patches=patches, start_at=last, on_logits=keep)

    list(replies(engine, map(request, range(0, len(stream), most))))
    return logits
