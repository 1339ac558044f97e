"""Mean activations over a data set, for mean ablation and for steering vectors."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from nextoken.arrays import Array, Floats
from nextoken.engine.checks import switch
from nextoken.errors import OptionError
from nextoken.probes.trace import Trace
from nextoken.probes.trace_names import is_grid


def mean_of(traces: Iterable[Trace], by_position: bool = False) -> dict[str, Floats]:
    """Each tapped value's mean over every token that the traces hold, which are read one at a time.

    With `by_position` each position has its own mean, and the traces must be equally long.
    """
    by_position = switch("by_position", by_position, False)
    sums: dict[str, Array] = {}
    counts = Counter[str]()
    for trace in [traces] if isinstance(traces, Trace) else traces:
        if not isinstance(trace, Trace):
            raise OptionError(f"mean_of takes traces, not a {type(trace).__name__}; see model.trace_many.", "traces")
        for name, value in trace.items():
            if is_grid(name) and not by_position:
                raise OptionError(f"{name} has a column for each position, so it needs by_position=True.", "traces")
            rows = value[None] if by_position else value
            if sums.setdefault(name, np.zeros(rows.shape[1:])).shape != rows.shape[1:]:
                raise OptionError(
                    f"{name} has shape {sums[name].shape} in one trace and {rows.shape[1:]} in another. "
                    "Give traces of one model and, with by_position, of one length.",
                    "traces",
                )
            sums[name] += rows.sum(0, np.float64)
            counts[name] += len(rows)
    if not sums:
        raise OptionError(
            "mean_of was given no values. Give it traces with taps, that have not been read yet.", "traces"
        )
    return {name: (total / counts[name]).astype(np.float32) for name, total in sums.items()}
