"""The layout of a value in a trace. A trace outlives its model's plan, so here alone it is read from the name."""

import numpy as np

from nextoken.arrays import Floats


def is_grid(name: str) -> bool:
    """Whether a value is [heads, tokens, positions so far]. Every other has the tokens first."""
    return name.endswith((".hook_attn_scores", ".hook_pattern"))


def by_token(name: str, value: Floats) -> Floats:
    """A view of the value that has the tokens first."""
    return value.swapaxes(0, 1) if is_grid(name) else value


def for_each_head(rows: Floats, heads: int) -> Floats:
    """[tokens, width] → [tokens, heads, width], as a read-only view."""
    return np.broadcast_to(rows[:, None], (len(rows), heads, rows.shape[1]))


def is_repeated(value: Floats) -> bool:
    """Whether it is such a view."""
    return value.ndim == 3 and not value.strides[1]


def compact(value: Floats) -> Floats:
    """The numbers that a value really holds: if it is repeated, one head's."""
    return value[:, :1] if is_repeated(value) else value
