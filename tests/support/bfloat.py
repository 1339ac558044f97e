"""AVX-512's bfloat16 dot product in software, so that the kernels built on it are tested on any processor."""

from nextoken.backends.cpu.kernels import arithmetic
from nextoken.backends.cpu.kernels.vector import isa
from nextoken.backends.cpu.layouts import layout_of


def _dot_bfloats(sums, a, b):
    if isa().bfloat16:
        return arithmetic.dot_bfloats(sums, a, b)
    for second in (1, 0):  # the instruction's order
        sums = arithmetic.fma(arithmetic.widen_bfloat(a, second), arithmetic.widen_bfloat(b, second), sums)
    return sums


def multiply_in_bfloat16(monkeypatch, paired=True):
    """Take the way of a processor that has the instruction, or else of one that lacks it."""
    monkeypatch.setattr("nextoken.backends.cpu.kernels.matmul.dot_bfloats", _dot_bfloats)
    monkeypatch.setattr("nextoken.backends.cpu.weights.store.layout_of", lambda form, *_, **__: layout_of(form, paired))
