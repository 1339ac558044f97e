"""The `cuda` back end. While the host chooses a token, the card is already running the step after it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import torch

from nextoken import plan as p
from nextoken.arrays import Array, Floats
from nextoken.backends.base import PAGE, Backend, Output, Segment
from nextoken.backends.cuda import tiles
from nextoken.backends.cuda.batch import Batch, Domain
from nextoken.backends.cuda.cache import Cache, Part
from nextoken.backends.cuda.card import Card
from nextoken.backends.cuda.guessing import Guesser
from nextoken.backends.cuda.lowering import Lowering
from nextoken.backends.cuda.program import Program, split
from nextoken.backends.cuda.store import Store

PROGRAMS = 32
PROGRAM_BYTES = 1 << 30  # what programs that are not running may keep


@dataclass
class Queued:
    """A step that the card has been given."""

    plan: p.Plan
    on_card: torch.Tensor  # its logits, until the next step is queued
    logits: Callable[[], Array]
    taps: list[dict[str, Floats]]


@dataclass
class Guessed:
    """A step that was queued before its tokens were known."""

    step: Queued
    histories: Sequence[Sequence[int]]  # held, so that no other list can come to have the id in `places`
    places: list[tuple[object, ...]]
    ids: Callable[[], Array]
    guesser: Guesser

    def answers(self, plan: p.Plan, segments: Sequence[Segment]) -> bool:
        same = plan is self.step.plan and self.places == [_place(segment) for segment in segments]
        return same and self.ids().tolist() == [segment.ids[0] for segment in segments]


class CudaBackend(Backend):
    name = "cuda"
    chunk = 2048
    runs_ahead = True

    def __init__(self, card: Card, plan: p.Plan, store: Store, cache: Cache) -> None:
        self.card, self.store, self.cache = card, store, cache
        self.precision, self.weight_bytes = store.precision, store.size
        pages, self.windows = cache.rooms
        self.pages, self.page_bytes, self.window = pages.count, pages.size, cache.window
        self._vocabulary = plan.named[p.LOGITS].width
        self._step_bytes = sum(store.matrices[op.weight].size for op in plan.ops if isinstance(op, p.Linear))
        self._programs: dict[tuple[p.Plan, bool, tuple[int, ...]], Program] = {}
        self._guessed: Guessed | None = None
        self._steady = False  # the last step could have been run ahead of, so this one is likely to be followed too
        self.steps_ahead = self.steps_wasted = 0

    def step(self, plan: p.Plan, segments: Sequence[Segment]) -> list[Output]:
        with self._working("this step"):
            guessed, self._guessed = self._guessed, None
            if guessed and not guessed.answers(plan, segments):
                self.steps_wasted += 1
                guessed = None
            replies = [segment for segment in segments if _replying(segment)]
            prompts = [segment for segment in segments if not _replying(segment)]
            # The two kinds run apart, so that a token's arithmetic does not depend on its company.
            groups = [group for group in (replies, prompts) if group]
            steps = [guessed.step] if guessed else [self._queue(plan, group) for group in groups]
            steady = not prompts and bool(replies) and all(segment.ahead for segment in replies)
            if steady and self._steady:
                self._run_ahead(steps[0], replies, guessed.guesser if guessed else None)
            self._steady = steady

            outputs = {}
            for group, step in zip(groups, steps, strict=True):
                for segment, logits, taps in zip(
                    group, split(step.logits(), group, Domain.PICKED), step.taps, strict=True
                ):
                    outputs[id(segment)] = Output(logits, taps)
            return [outputs[id(segment)] for segment in segments]

    def _queue(self, plan: p.Plan, segments: Sequence[Segment], ids: torch.Tensor | None = None) -> Queued:
        batch = Batch(segments, tiles.span(self.precision == "exact"), self._vocabulary, self.cache)
        program = self._program(plan, _replying(segments[0]), batch.capacities)
        taps = program.run(self, batch, ids)
        logits = program.logits(batch)
        if len(logits) > batch.counts[Domain.PICKED]:  # a patch or tap at the very end kept every row
            logits = logits[batch.picked]
        return Queued(plan, logits, self.card.fetch(logits), taps)

    def _run_ahead(self, step: Queued, segments: Sequence[Segment], guesser: Guesser | None) -> None:
        """It writes the cache one position past each sequence's end, where a step from the right token writes too."""
        aheads, histories = [it.ahead for it in segments if it.ahead], [it.history or () for it in segments]
        guesser = guesser or Guesser(self.card, aheads, histories)
        ids = guesser.guess(step.on_card, [ahead.draw for ahead in aheads])
        arriving, following = self.card.fetch(ids), [replace(segment, start=segment.stop) for segment in segments]
        places = [_place(segment) for segment in following]
        self._guessed = Guessed(self._queue(step.plan, following, ids), histories, places, arriving, guesser)
        self.steps_ahead += 1

    def _program(self, plan: p.Plan, replying: bool, capacities: tuple[int, ...]) -> Program:
        programs, key = self._programs, (plan, replying, capacities)
        if not (program := programs.pop(key, None)):
            while len(programs) >= PROGRAMS or sum(it.size for it in programs.values()) > PROGRAM_BYTES:
                del programs[next(iter(programs))]
            lowering = Lowering(plan, self.store, self.cache, replying)
            try:
                program = Program(self.card, lowering, capacities)
            except torch.OutOfMemoryError:
                programs.clear()
            program = program or Program(self.card, lowering, capacities)
        programs[key] = program
        return program

    def copy_page(self, source: int, target: int) -> None:
        self._copy(self.cache.memories[0], source, target)

    def copy_window_page(self, source: int, target: int) -> None:
        self._copy(self.cache.memories[1], source, target)

    def copy_state(self, source: int, target: int) -> None:
        raise NotImplementedError("models with recurrent layers are refused when they are opened")

    def _copy(self, memory: torch.Tensor, source: int, target: int) -> None:
        self._guessed = None
        with self._working("a page"):
            memory[target].copy_(memory[source])

    def recall(self, op: p.CacheOp, part: Part, segment: Segment) -> Floats:
        with self._working("a copy of one layer's cache"):
            return self.cache.recall(op, part, segment)

    def weight(self, name: str, start: int = 0, stop: int | None = None) -> Floats:
        with self._working(f"a copy of {name}"):
            return self.store.floats(name, start, stop)

    def _working(self, what: str) -> AbstractContextManager[None]:
        return self.card.working(what, "Use a shorter prompt or fewer taps, or load the model with lower cache_bytes.")

    def describe(self) -> dict[str, Any]:
        return {
            **super().describe(),
            "gpu": f"{self.card.name} (this back end is untested on hardware)",
            "kernels": "triton",
            "cache_format": str(self.store.dtype).removeprefix("torch."),
            "step_bytes": self._step_bytes,
        }


def _replying(segment: Segment) -> bool:
    return segment.history is not None and len(segment.ids) == segment.outputs == 1


def _place(segment: Segment) -> tuple[object, ...]:
    """Whose token it is, and where its keys and values go."""
    page = slice(segment.start // PAGE, segment.start // PAGE + 1)
    return id(segment.history), segment.start, _replying(segment), *segment.pages[page], *segment.window_pages[page]
