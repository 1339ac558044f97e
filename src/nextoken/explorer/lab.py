"""The model as the page's answers share it: its recent passes, and the forms in which numbers travel."""

import base64
import fnmatch
import re
import threading
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property, lru_cache
from typing import Any

from nextoken.arrays import Array
from nextoken.explorer.questions import Pass
from nextoken.graph.patches import PatchFunction
from nextoken.model import Model
from nextoken.probes import Trace, attribution, lens, zero_head

Answer = dict[str, Any]
Heads = Iterable[tuple[int, int]]

LAST_POSITIONS = 7  # that the page follows through the blocks
_TAPS = (*lens.TAPS, *attribution.TAPS, "ln_final.hook_normalized")


class Lab:
    """One pass answers every question about a step, so a slider runs only the sampler."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.is_toy = model.architecture.family == "toy"
        self.alone = threading.Lock()  # held while the model runs, so that a timed run has the engine to itself
        self._taps = None if self.is_toy else [name for name in _TAPS if fnmatch.filter(model.hooks, name)]
        self._recent = lru_cache(maxsize=16)(self._run)

    @cached_property
    def signature(self) -> str:
        """What the numbers depend on: the checkpoint's identity, and the precision."""
        return f"{self.model.checkpoint.identity}.{self.model.precision}"

    @property
    def title(self) -> str:
        """The model's name without its owner or folder, which a link should not give away."""
        return re.split(r"[/\\]", self.model.name.rstrip("/\\"))[-1]

    @cached_property
    def words(self) -> list[str] | None:
        """The toy's whole vocabulary. Other models can spell anything."""
        return [self.text(token).strip() for token in range(self.model.tokenizer.size)] if self.is_toy else None

    def unknown_word(self, text: str) -> Answer | None:
        """The first word that the toy lacks, and those that it has."""
        word = self.words and next((word for word in text.split() if word not in self.words), None)
        return {"word": word[:40], "words": " ".join(self.words)} if self.words and word else None

    def trace(self, question: Pass, intact: bool = False) -> Trace:
        """The last few positions of a pass; with `intact`, of the same pass with every head on."""
        return self._recent(tuple(question.ids), frozenset(() if intact else question.off))

    def _run(self, ids: tuple[int, ...], off: frozenset[tuple[int, int]]) -> Trace:
        with self.alone:
            return self.model.trace(ids, self._taps, switched_off(off), start=max(len(ids) - LAST_POSITIONS, 0))

    def text(self, token: int) -> str:
        return self.model.tokenizer.token_text(token)


def problem(code: str, **facts: object) -> Answer:
    """Why a lesson cannot use what was typed. The page words it, beside the text."""
    return {"problem": {"code": code, "facts": facts}}


def switched_off(off: Heads) -> dict[str, PatchFunction]:
    by_layer = defaultdict(list)
    for layer, head in off:
        by_layer[layer].append(head)
    return {f"blocks.{layer}.attn.hook_z": zero_head(heads) for layer, heads in by_layer.items()}


def packed(values: Array, dtype: str = "<f4") -> str:
    return base64.b64encode(values.astype(dtype).tobytes()).decode()
