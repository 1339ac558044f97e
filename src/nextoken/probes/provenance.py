"""Whether a trace's values may be put through a model's weights, as the logit lens and logit attribution do."""

from itertools import takewhile

import numpy as np

from nextoken.checkpoint import Checkpoint
from nextoken.engine import Engine, Request
from nextoken.errors import OptionError
from nextoken.probes.recording import Recording
from nextoken.probes.trace import Trace

# How far a value may be from the same model's on another machine, as a share of its length.
EXACT_TOLERANCE, LOSSY_TOLERANCE = 1e-3, 0.1


def require_same_weights(trace: Trace, checkpoint: Checkpoint, engine: Engine) -> None:
    trace.require(checkpoint)
    if trace.precision != engine.backend.precision:
        raise OptionError(
            f"This trace was taken at precision {trace.precision}, and the model's weights are at "
            f"{engine.backend.precision}. Load it with precision={trace.precision!r}, or trace the prompt again."
        )
    if trace.identity is None and not _reproduces(trace, engine):
        raise trace.mismatch(checkpoint)


def _reproduces(trace: Trace, engine: Engine) -> bool:
    """Run the prompt again, and compare the last value that no patch came before."""
    last = trace.prompt_tokens - 1
    if last >= engine.context:
        raise OptionError(f"The trace's prompt has {last + 1} tokens and the context holds {engine.context}; raise it.")
    request, then = Request(trace.ids[: last + 1], trace.sampling, 0), trace.logits
    if trace.patched:
        unpatched = takewhile(lambda op: op.name not in trace.patched, engine.editor.hooks.values())
        if not (names := [op.name for op in unpatched if op.name in trace and not op.is_grid]):
            return True
        request.stop_at, then = names[-1], trace[names[-1]]
    _, now = Recording(engine, request, (), last, last).run()
    now, then = now[0], then[last - len(trace.ids)]
    tolerance = EXACT_TOLERANCE if trace.precision == "exact" else LOSSY_TOLERANCE
    return now.shape == then.shape and not np.linalg.norm(now - then) > tolerance * np.linalg.norm(then)
