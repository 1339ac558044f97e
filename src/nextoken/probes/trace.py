"""`Trace`: the activations and logits of one run. It is plain data: it outlives its model, and can be saved."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from html import escape

from nextoken.arrays import Floats
from nextoken.checkpoint import Checkpoint
from nextoken.engine import Reply
from nextoken.engine.checks import whole_number
from nextoken.errors import OptionError
from nextoken.graph.plan import LOGITS
from nextoken.probes import notebook
from nextoken.probes.prediction import Decision, Prediction
from nextoken.probes.trace_names import compact
from nextoken.sampling import Sampling
from nextoken.system.memory import show
from nextoken.text import Tokenizer

_SHOWN_TOKENS = 2000  # in a notebook


class UnknownName(OptionError, KeyError):
    """A failed look-up by name. It is a KeyError so that `in` and `get` work."""

    def __str__(self) -> str:
        return str(self.args[0])

    @classmethod
    def among(cls, names: Mapping[str, object], name: object, what: str, cure: str = "") -> "UnknownName":
        near = get_close_matches(str(name), names, n=3, cutoff=0.3)
        return cls(f"{what} {name!r:.120}.{cure}" + (f" Near names: {', '.join(near)}." if near else ""))


@dataclass(frozen=True, eq=False, repr=False)
class Trace(Mapping[str, Floats]):
    """The tapped values by name. Each has a row for every position from `start` on."""

    model: str
    identity: str | None  # the model's `network_identity`; files from release 0.1 have none
    precision: str
    ids: list[int]  # the prompt, then the reply
    tokens: list[str]  # each id's text
    prompt_tokens: int
    start: int
    logits: Floats  # for the last `len(logits)` positions: by default, all; with logits=None, none
    taps: Mapping[str, Floats]
    left_out: tuple[str, ...]  # what did not fit, when everything was asked for
    patched: tuple[str, ...]
    sampling: Sampling
    constrained: bool  # by a schema or a regular expression
    reply: Reply | None  # None when nothing was to be generated
    decisions: list[Decision]  # one for each chosen token, an end token included

    __eq__, __hash__ = object.__eq__, object.__hash__  # a mapping's own would compare arrays

    def __getitem__(self, name: str) -> Floats:
        if name in self.left_out:
            raise UnknownName(f"{name} did not fit in the memory limit. Name it in taps, or raise memory_limit.")
        if name not in self.taps:
            raise UnknownName.among(self.taps, name, "This trace does not hold", " Name it in taps.")
        return self.taps[name]

    def __contains__(self, name: object) -> bool:
        return name in self.taps

    def __iter__(self) -> Iterator[str]:
        return iter(self.taps)

    def __len__(self) -> int:
        return len(self.taps)

    @property
    def nbytes(self) -> int:
        return self.logits.nbytes + sum(compact(value).nbytes for value in self.taps.values())

    def logits_at(self, row: int) -> Floats:
        if not len(self.logits):
            raise OptionError("This trace was taken with logits=None. Trace the prompt again with logits='last'.")
        found: Floats = self.logits[row]
        return found

    def require(self, checkpoint: Checkpoint) -> None:
        """Refuse a model that this cannot be a trace of. Its name is no test, since a folder can move."""
        texts = map(checkpoint.tokenizer.token_text, self.ids)
        named = checkpoint.plan.named
        if (
            self.identity not in (None, checkpoint.network_identity)
            or self.logits.shape[1] != named[LOGITS].width
            or any(name in named and value.shape[1:] != named[name].shape for name, value in self.taps.items())
            or list(texts) != self.tokens
        ):
            raise self.mismatch(checkpoint)

    def mismatch(self, checkpoint: Checkpoint) -> OptionError:
        if self.model == checkpoint.name:
            return OptionError(f"{self.model} has changed since this trace was taken. Trace the prompt again.")
        return OptionError(f"This trace is of {self.model}, not of {checkpoint.name}. Load that model.")

    def prediction(self, tokenizer: Tokenizer, step: int = 0) -> Prediction:
        """The choice after the prompt and `step` generated tokens."""
        steps = len(self.ids) - self.prompt_tokens
        if whole_number("step", step, 0) > steps:
            raise OptionError(f"step must be from 0 to {steps} in this trace, not {step}.", "step")
        if self.constrained:
            raise OptionError("A trace does not keep what its constraint ruled out; see its decisions, or use predict.")
        ids = self.ids[: self.prompt_tokens + step]
        return Prediction.of(ids, self.logits_at(step - steps - 1), self.sampling, tokenizer, generated=step)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file, whole or not at all. `nextoken.load_trace` reads it."""
        from nextoken.probes import trace_file

        trace_file.write(vars(self), path)

    def __repr__(self) -> str:
        left_out = f", {len(self.left_out)} left out" if self.left_out else ""
        return f"<Trace of {self.model}: {len(self.ids)} tokens, {len(self)} values{left_out}>"

    def _repr_html_(self) -> str:
        decisions = {decision.position: decision for decision in self.decisions}
        tokens = []
        for position in range(len(self.ids))[-_SHOWN_TOKENS:]:
            title, shade = f"position {position}, id {self.ids[position]}", 0.0
            if decision := decisions.get(position):
                title += f", by the {decision.by}, rank {decision.rank}, probability {decision.prob:.3f}"
                shade = (0.2 + 0.8 * decision.prob) * (1 if decision.by == "model" else -1)
            tokens.append(notebook.token(self.tokens[position], shade, title))
        summary = f"{len(self)} values, {show(self.nbytes)}"
        summary += f"; {len(self.left_out)} left out" * bool(self.left_out)
        summary += f"; patched: {', '.join(self.patched)}" * bool(self.patched)
        shapes = notebook.table(
            "", ["name", "shape"], ([escape(name), list(value.shape)] for name, value in self.items())
        )
        return (
            f"<div><b>Trace of {escape(self.model)}</b> ({escape(self.precision)}, {len(self.ids)} tokens)"
            f"<p>{'… ' * (len(self.ids) > _SHOWN_TOKENS)}{' '.join(tokens)}</p>"
            + "<p>Blue: the model decided. Orange: the penalty or the draw. Darker is likelier.</p>" * bool(decisions)
            + f"<details><summary>{escape(summary)}</summary>{shapes}</details></div>"
        )


def load_trace(path: str | os.PathLike[str]) -> Trace:
    """Read what `Trace.save` wrote, in this release or an earlier one. It needs no model."""
    from nextoken.probes import trace_file

    return Trace(**trace_file.read(path))
