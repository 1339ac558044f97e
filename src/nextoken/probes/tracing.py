"""`Model.trace`: settle what to keep, check that it fits, and record it."""

from collections.abc import Iterable, Mapping
from math import prod
from numbers import Integral

from nextoken.checkpoint import Checkpoint
from nextoken.engine import Engine, Request
from nextoken.errors import CapacityError, OptionError
from nextoken.graph.ops import Op
from nextoken.probes.recording import Recording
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
    logits: str = "all",
    memory_limit: int | str | None = None,
) -> Trace:
    if logits not in ("all", "last"):
        raise OptionError(f"logits must be 'all' or 'last', not {logits!r}.", "logits")
    limit = MEMORY_LIMIT if memory_limit is None else memory.byte_count("memory_limit", memory_limit)
    editor, prompt_tokens, positions = engine.editor, len(request.prompt), request.reach(engine.context)
    start = position_in("start", start, prompt_tokens)
    logits_start = start if logits == "all" else prompt_tokens - 1
    logit_bytes = 4 * (positions - logits_start) * checkpoint.architecture.vocabulary

    def size(name: str) -> int:
        return 4 * (positions - start) * prod(editor.row_shape(name, positions))

    if taps is None:
        names = _fitting({op: size(name) for name, op in editor.hooks.items()}, limit - logit_bytes)
    else:
        names = editor.match(taps if isinstance(taps, Iterable) and not isinstance(taps, str) else [taps])
    _require(sum(map(size, names)), logit_bytes, limit)

    recording = Recording(engine, request, names, start, logits_start)
    values, scores = recording.run()
    return Trace(
        model=checkpoint.name,
        identity=checkpoint.network_identity,
        precision=engine.backend.precision,
        ids=recording.tokens,
        tokens=list(map(engine.tokenizer.token_text, recording.tokens)),
        prompt_tokens=prompt_tokens,
        start=start,
        logits=scores,
        taps=values,
        left_out=tuple(name for name in editor.hooks if name not in values) if taps is None else (),
        patched=tuple(request.patches),
        sampling=request.sampling,
        constrained=request.constraint is not None,
        reply=recording.reply if request.max_tokens else None,
        decisions=recording.decisions,
    )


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
