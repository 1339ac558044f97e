"""Run requests through the engine, and keep the tapped activations and the logits on the way."""

from collections import deque
from collections.abc import Generator, Iterable
from dataclasses import replace
from math import prod

import numpy as np

from nextoken.arrays import Floats
from nextoken.engine import Caller, Engine, Request, Sequence
from nextoken.engine.sequence import StoppedBy
from nextoken.graph import ops
from nextoken.graph.edits import TAIL, Editor
from nextoken.graph.plan import LOGITS
from nextoken.probes.prediction import Decision, Prediction
from nextoken.probes.trace_names import for_each_head
from nextoken.sampling import Sampler

AHEAD = 32  # recordings in the engine at once, which are enough to fill its steps

Recorded = tuple[dict[str, Floats], Floats]  # the taps and the logits


class Recording(Sequence):
    """A sequence that keeps the values of `taps` from position `start` on, and the logits from `logits_start` on.

    The reply's last token is read too, although nothing is chosen after it, so that every token has its row.
    """

    def __init__(self, engine: Engine, request: Request, taps: tuple[str, ...], start: int, logits_start: int) -> None:
        self._origins = {name: _origin(engine.editor, request, name) for name in taps}
        self.nbytes = sum(tap_bytes(engine, request, name, start) for name in taps)
        taps = tuple(dict.fromkeys(self._origins.values()))
        request = replace(request, taps=taps, taps_from=start, logits_from=logits_start)
        request.on_logits, request.on_taps, request.on_choice = self._keep_logits, self._keep_taps, self._keep_decision
        edits = engine.editor.edits(taps, request.patches, request.start_at, request.stop_at)
        if edits.whole:  # the prompt will be one step, so the plan must drop the rows before `start`
            edits = replace(edits, taps_from=start)
        super().__init__(request, edits, engine.tokenizer, engine.context)
        self.decisions: list[Decision] = []
        self._engine, self._logits_start = engine, logits_start
        self._op = engine.editor.op
        self._logits = np.empty((self.limit - logits_start, *self._op(request.stop_at or LOGITS).shape), np.float32)
        self.nbytes += self._logits.nbytes
        self._chunks: dict[str, list[Floats]] = {name: [] for name in taps}
        self._kept = start  # the first position whose taps are still to come
        self._ending: StoppedBy | None = None

    def run(self) -> Recorded:
        ((_, result),) = recorded(self._engine, [self], self.nbytes)
        return result

    def wait(self) -> Recorded:
        """Drive the engine, in which it is queued, until it is done."""
        deque(self._engine.pieces(self), maxlen=0)
        kept = {name: _joined(self._op(name), self._chunks.pop(name)) for name in self.request.taps}
        taps = {
            name: kept[name] if name == origin else for_each_head(kept[origin], self._op(name).shape[0])
            for name, origin in self._origins.items()
        }
        return taps, self._logits[: len(self.tokens) - self._logits_start]

    def close(self) -> None:
        """The observers refer back to this object, and would keep its arrays until the next collection."""
        self._engine.cancel(self)
        self.request.on_logits = self.request.on_taps = self.request.on_choice = None
        if self.error:
            self.take_error()

    def choose(self, logits: Floats) -> None:
        self._keep_logits(len(self.tokens) - 1, logits[None])
        if self._ending:
            super().finish(self._ending)
        else:
            super().choose(logits)

    def finish(self, why: StoppedBy) -> None:
        if self.computed < len(self.tokens):
            self._ending = why
        else:
            super().finish(why)

    def _keep_logits(self, first: int, rows: Floats) -> None:
        self._logits[first - self._logits_start :][: len(rows)] = rows

    def _keep_taps(self, first: int, values: dict[str, Floats]) -> None:
        first = max(first, self.request.taps_from)
        seen = self._kept - first  # rows that are being computed again
        for tap, value in values.items():
            name = tap.removesuffix(TAIL)
            is_grid = self._op(name).is_grid
            count = value.shape[is_grid]
            if seen < count:
                new = value[:, seen:] if is_grid else value[seen:]
                self._chunks[name].append(new.copy() if seen else value)
                self._kept = first + count

    def _keep_decision(self, sampler: Sampler, logits: Floats, token: int) -> None:
        step = Prediction(self.tokens, logits, sampler.explain(logits), sampler.settings, self._engine.tokenizer)
        self.decisions.append(step.decision)


def recorded(
    engine: Engine, recordings: Iterable[Recording], limit: int
) -> Generator[tuple[Recording, Recorded], None, None]:
    """In order, and computed in shared steps. Those under way keep at most `limit` bytes, unless one alone has more.

    If `recordings` fails, those that came before are finished first.
    """
    caller, queued = Caller(), deque[Recording]()

    def finish() -> tuple[Recording, Recorded]:
        result = queued[0].wait()
        queued[0].close()
        return queued.popleft(), result

    def is_full(more: int) -> bool:
        if len(queued) >= AHEAD or sum(len(each.tokens) for each in queued) >= 4 * engine.backend.chunk:
            return True
        return sum(each.nbytes for each in queued) + more > limit

    coming = iter(recordings)
    try:
        while True:
            try:
                recording = next(coming, None)
            except Exception:
                while queued:
                    yield finish()
                raise
            while queued and (recording is None or is_full(recording.nbytes)):
                yield finish()
            if recording is None:
                return
            recording.caller = caller
            queued.append(recording)
            engine.enqueue(recording)
    finally:
        for recording in queued:
            recording.close()


def tap_bytes(engine: Engine, request: Request, name: str, start: int) -> int:
    positions = request.reach(engine.context)
    return 4 * (positions - start) * prod(engine.editor.row_shape(_origin(engine.editor, request, name), positions))


def _origin(editor: Editor, request: Request, name: str) -> str:
    """The value to tap. Until they are patched, the heads' inputs are all the residual stream, which is kept once."""
    op = editor.op(name)
    repeats = isinstance(op, ops.Repeat) and not request.patches.keys() & {name, op.sibling("hook_attn_in")}
    return op.inputs[0] if repeats else name


def _joined(op: ops.Op, chunks: list[Floats]) -> Floats:
    if len(chunks) == 1:
        return chunks[0]
    if not op.is_grid:
        return np.concatenate(chunks)
    heads, _, positions = chunks[-1].shape
    masked = -np.inf if isinstance(op, ops.Scores) else 0
    grid, row = np.full((heads, sum(chunk.shape[1] for chunk in chunks), positions), masked, np.float32), 0
    for chunk in chunks:
        grid[:, row : row + chunk.shape[1], : chunk.shape[2]] = chunk
        row += chunk.shape[1]
    return grid
