"""The three passes of a screened head; see `../screening.py`. The first leaves two floats for each panel."""

from nextoken.backends.cpu.kernels.arithmetic import divide_up, floats, fma, fold, maximum, prefetch, widen_half
from nextoken.backends.cpu.kernels.calling import Rows, Tile, inline, kernel
from nextoken.backends.cpu.kernels.matmul import matmul
from nextoken.backends.cpu.layouts import PANEL, Quantised
from nextoken.backends.cpu.vector import (
    F32,
    I8,
    I16,
    LANES,
    Value,
    Var,
    const,
    integer,
    loop,
    scratch,
    select,
    vector,
    when,
)

NEVER = float("-inf")


def _best(logits: Value, discounted: Value) -> Value:
    """The highest of a panel's logits among the tokens that are not discounted."""
    halves = (
        select(discounted.at(at).load(vector(I8)).equals(0), logits.at(4 * at).load(), NEVER) for at in (0, LANES)
    )
    return fold(maximum(*halves), maximum).lane()


@kernel
def bound(tile: Tile, groups: int) -> None:
    """For each panel: the most that any of its logits can be, and its best estimate."""
    out, estimates, sizes = tile.buffer(), tile.buffer(), tile.buffer()
    errors, discounted = tile.buffer().start, tile.buffer().start
    with loop(0, tile.rows) as row, loop(0, divide_up(tile.columns, PANEL)) as panel:
        first = panel * (4 * PANEL)
        most = [Var(estimates[row].at(first + at).load()) for at in (0, 4 * LANES)]
        with loop(0, groups) as group:
            size, pair = sizes[row].at(group * 4).load(F32).splat(), errors.at((panel * groups + group) * (2 * PANEL))
            prefetch(pair.at(2048))
            for half, sum in enumerate(most):
                sum.set(fma(widen_half(pair.at(2 * LANES * half).load(vector(I16))), size, sum.get()))
        out[row].at(panel * 8).store(fold(maximum(most[0].get(), most[1].get()), maximum).lane())
        out[row].at(panel * 8 + 4).store(_best(estimates[row].at(first), discounted.at(panel * PANEL)))


@kernel
def threshold(tile: Tile, form: Quantised, width: int) -> None:
    """The real score of the most promising panel, and a count of the panels that may match it. Columns are panels."""
    out, bounds, x = tile.buffer(), tile.buffer(), tile.buffer()
    weights, discounted, survivors = tile.pointer(), tile.pointer(), tile.pointer()
    logits = Rows(scratch(4 * PANEL), integer(0))
    with loop(0, tile.rows) as row:
        best, leader, count = Var(const(F32, NEVER)), Var(0), Var(0)
        with loop(0, tile.columns) as panel:
            estimate = bounds[row].at(panel * 8 + 4).load(F32)
            with when(estimate > best.get()):
                best.set(estimate)
                leader.set(panel)
        panels = Rows(weights.at(leader.get() * form.panel_bytes(width)), integer(0))
        inline(matmul(form, width), (logits, Rows(x[row], x.stride), panels), 1, PANEL)
        sure = _best(logits.start, discounted.at(leader.get() * PANEL))
        with loop(0, tile.columns) as panel:
            count.set(select(bounds[row].at(panel * 8).load(F32) < sure, count.get(), count.get() + 1))
        out[row].store(sure)
        survivors.atomic("add", count.get())


@kernel
def rescore(tile: Tile, form: Quantised, width: int) -> None:
    """The real product for each panel that some row cannot rule out, and −inf for the rest. NaN rules out nothing."""
    out, x, weights, bounds, thresholds = (tile.buffer() for _ in range(5))
    with loop(0, divide_up(tile.columns, PANEL)) as panel:
        wanted, target = Var(0), Rows(out.start.at(panel * (4 * PANEL)), out.stride)
        with loop(0, tile.rows) as row:
            beaten = bounds[row].at(panel * 8).load(F32) < thresholds[row].load(F32)
            wanted.set(select(beaten, wanted.get(), 1))
            for at in (0, 4 * LANES):
                target[row].at(at).store(floats(NEVER))
        with when(wanted.get() > 0):
            panels = Rows(weights.start.at(panel * form.panel_bytes(width)), integer(0))
            inline(matmul(form, width), (target, x, panels), tile.rows, PANEL)
