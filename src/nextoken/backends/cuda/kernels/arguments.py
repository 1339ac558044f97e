"""Kernel arguments, in named tuples. Their numbers are `tl.constexpr`, and a part that is absent is None."""

from typing import Any, NamedTuple

import triton.language as tl


def fixed(**values: object) -> dict[str, Any]:
    """Fields that a kernel is compiled for."""
    return {name: tl.constexpr(value) for name, value in values.items()}


class Step(NamedTuple):
    """The tables that `batch.py` writes."""

    tokens: Any  # for each: id, position, its sequence's first entry in `pages`, tokens from it to its segment's end
    picked: Any  # the tokens whose logits are wanted
    spans: Any  # the first token of each run that attends together
    pages: Any  # pairs: a page, and the window page for the same positions


class Matrix(NamedTuple):
    """[rows, width] floats; or, with `scales`, codes that stand for scale · (code − zero) − minimum."""

    numbers: Any
    scales: Any  # [rows, width / group]
    minima: Any
    width: Any
    nibbles: Any  # two codes to a byte, the earlier in the low half
    group: Any
    zero: Any


class Pages(NamedTuple):
    """One layer's keys, or its values. Each page has [heads, PAGE, head width] of them."""

    memory: Any
    stride: Any  # from one page to the next
    windowed: Any  # 0 or 1: which of a pair in `Step.pages` to follow
    head_width: Any


class Source(NamedTuple):
    """A matmul's input. With `squares`, the rows still have to be divided by their root mean square."""

    rows: Any
    squares: Any  # [tokens, pieces]: each the sum over some columns
    width: Any
    pieces: Any
    terms: Any  # how many squares the pieces add up
    epsilon: Any


class Projection(NamedTuple):
    """One matrix of a fused matmul, and its epilogue, in this order."""

    matrix: Any
    bias: Any
    activation: Any
    up: Any  # a second matrix, whose result multiplies the first's
    up_bias: Any
    angles: Any  # [positions, (cos, sin), pairs]: each head is rotated
    pairs: Any
    factor: Any
    residual: Any  # added
    out: Any  # rows to write, unless there is a `cache`
    cache: Any
    gain: Any  # of the norm that comes next. With it, a `Source` is written too: `gained` and `squares`
    gained: Any
    squares: Any
    width: Any
    columns: Any  # for each program
    first: Any  # its programs, among the matmul's
    stop: Any
