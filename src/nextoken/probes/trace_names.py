"""The layout of a value in a trace. A trace outlives its model's plan, so here alone it is read from the name."""

from nextoken.arrays import Floats


def is_grid(name: str) -> bool:
    """Whether a value is [heads, tokens, positions so far]. Every other has the tokens first."""
    return name.endswith((".hook_attn_scores", ".hook_pattern"))


def by_token(name: str, value: Floats) -> Floats:
    """A view of the value that has the tokens first."""
    return value.swapaxes(0, 1) if is_grid(name) else value
