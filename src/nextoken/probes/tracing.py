"""`Model.trace` and `trace_many`: settle what to keep, check that it fits, and record it."""

from collections.abc import Generator, Iterable, Mapping
from dataclasses import replace
from numbers import Integral

import numpy as np

from nextoken.checkpoint import Checkpoint
from nextoken.engine import Engine, Request
from nextoken.errors import CapacityError, OptionError
from nextoken.graph.edits import Editor
from nextoken.graph.ops import Op
from nextoken.graph.plan import LOGITS
from nextoken.probes.recording import Recorded, Recording, recorded, tap_bytes
from nextoken.probes.trace import Trace
from nextoken.system import memory

MEMORY_LIMIT = 10**9  # bytes of values and logits in one trace
SMALL = 1 << 28  # bytes that are taken without asking the system what it has
_FIRST = ("hook_embed", "hook_pos_embed", "hook_resid_post", "hook_resid_pre", "attn.hook_pattern")


def take_trace(
    checkpoint: Checkpoint,
    engine: Engine,
    request: Request,
    taps: str | Iterable[str] | None,
    start: int = 0,
    logits: str | None = "all",
    memory_limit: int | str | None = None,
) -> Trace:
    (trace,) = take_traces(checkpoint, engine, [request], taps, start, logits, memory_limit)
    return trace


def take_traces(
    checkpoint: Checkpoint,
    engine: Engine,
    requests: Iterable[Request],
    taps: str | Iterable[str] | None,
    start: int = 0,
    logits: str | None = "all",
    memory_limit: int | str | None = None,
) -> Generator[Trace, None, None]:
    """The options are checked now, and each request as it is reached. Those under way stay within `memory_limit`."""
    if logits not in ("all", "last", None):
        raise OptionError(f"logits must be 'all', 'last' or None, not {logits!r}.", "logits")
    limit = MEMORY_LIMIT if memory_limit is None else memory.byte_count("memory_limit", memory_limit)
    editor, width = engine.editor, engine.editor.op(LOGITS).width
    if taps is not None:
        taps = editor.match(taps if isinstance(taps, Iterable) and not isinstance(taps, str) else [taps])

    def recording(request: Request) -> Recording:
        if logits is None and request.max_tokens:
            raise OptionError("A reply is chosen from logits, so max_tokens cannot go with logits=None.", "logits")
        first = position_in("start", start, len(request.prompt))
        logits_start = first if logits == "all" else len(request.prompt) - 1
        logit_bytes = 4 * (request.reach(engine.context) - logits_start) * width if logits else 0
        sizes = {editor.op(name): tap_bytes(engine, request, name, first) for name in editor.hooks if taps is None}
        names = _fitting(sizes, limit - logit_bytes) if taps is None else tuple(taps)
        _require(sum(tap_bytes(engine, request, name, first) for name in names), logit_bytes, limit)
        request = request if logits else replace(request, stop_at=_stop_after(editor, names))
        return Recording(engine, request, names, first, logits_start)

    def trace(run: Recording, result: Recorded) -> Trace:
        request, (values, scores) = run.request, result
        return Trace(
            model=checkpoint.name,
            identity=checkpoint.network_identity,
            precision=engine.backend.precision,
            ids=run.tokens,
            tokens=list(map(engine.tokenizer.token_text, run.tokens)),
            prompt_tokens=len(request.prompt),
            start=request.taps_from,
            logits=scores if logits else np.empty((0, width), np.float32),
            taps=values,
            left_out=tuple(name for name in editor.hooks if name not in values) if taps is None else (),
            patched=tuple(request.patches),
            sampling=request.sampling,
            constrained=request.constraint is not None,
            reply=run.reply if request.max_tokens else None,
            decisions=run.decisions,
        )

    return (trace(*done) for done in recorded(engine, map(recording, requests), min(limit, SMALL)))


def _stop_after(editor: Editor, names: tuple[str, ...]) -> str:
    """The first value between blocks that no tap comes after. All earlier layers then write their keys and values."""
    if not names:
        raise OptionError("With no taps and logits=None there is nothing to keep. Name some taps.", "taps")
    hooks = list(editor.hooks)
    later = hooks[hooks.index(names[-1]) :]
    return next((name for name in later if name.endswith((".hook_resid_pre", ".hook_resid_post"))), names[-1])


def position_in(name: str, position: int, count: int) -> int:
    """One of `count` positions; a negative one counts from the end."""
    if isinstance(position, bool) or not isinstance(position, Integral) or not -count <= position < count:
        raise OptionError(f"{name} must be a whole number from {-count} to {count - 1}, not {position!r}.", name)
    return int(position) % count


def _fitting(sizes: Mapping[Op, int], room: int) -> tuple[str, ...]:
    """A kind of value is kept for every layer or for none: the most used kinds first, and then the smallest."""
    kinds: dict[str, list[Op]] = {}
    for op in sizes:
        kinds.setdefault(op.name.removeprefix(f"blocks.{op.block}."), []).append(op)
    totals = {kind: sum(sizes[op] for op in alike) for kind, alike in kinds.items()}
    kept: set[Op] = set()
    for kind in sorted(kinds, key=lambda kind: ((*_FIRST, kind).index(kind), totals[kind])):
        if totals[kind] <= room:
            room -= totals[kind]
            kept.update(kinds[kind])
    return tuple(op.name for op in sizes if op in kept)


def require_room(size: int, what: str, cure: str) -> None:
    if size > SMALL and size > (free := memory.available()):
        raise CapacityError(f"{what} may need {memory.show(size)} and {memory.show(free)} is available. {cure}")


def _require(value_bytes: int, logit_bytes: int, limit: int) -> None:
    needed = value_bytes + logit_bytes
    if needed > limit:
        bound = f"memory_limit is {memory.show(limit)}. Raise it, or tap"
    elif needed > SMALL and needed > (free := memory.available()):
        bound = f"{memory.show(free)} is available. Tap"
    else:
        return
    raise CapacityError(
        f"This trace needs {memory.show(value_bytes)} for its values and {memory.show(logit_bytes)} for its logits, "
        f"and {bound} fewer values, keep fewer positions (start, max_tokens), or pass logits='last'."
    )
