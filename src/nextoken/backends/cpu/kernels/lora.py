"""The second half of a LoRA update, added in place to a matmul's result."""

from nextoken.arrays import ceil_div
from nextoken.backends.cpu.kernels.arithmetic import fma, prefetch
from nextoken.backends.cpu.kernels.calling import Tile, kernel
from nextoken.backends.cpu.kernels.panels import dense_weights
from nextoken.backends.cpu.kernels.vector import F32, LANES, Var, loop
from nextoken.backends.cpu.layouts import PANEL, Dense

AHEAD = 2  # panels by which prefetches lead


@kernel
def lora_up(tile: Tile, form: Dense) -> None:
    """out += low[:, first : first + rank] · weightsᵀ. Each output is one lane's running sum, as in the matmul."""
    out, low, weights = tile.buffer(), tile.buffer(), tile.buffer().start
    first, rank = tile.integer(), tile.integer()
    size = rank * form.panel_bytes(1)
    with loop(0, ceil_div(tile.columns, PANEL)) as panel:
        w = weights.at(panel * size)
        with loop(0, size, 64) as offset:
            prefetch(w.at(size * AHEAD + offset))
        with loop(0, tile.rows) as row:
            targets = [out[row].at(panel * (4 * PANEL) + 4 * LANES * half) for half in (0, 1)]
            sums = [Var(target.load()) for target in targets]
            with loop(0, rank) as k:
                value = low[row].at((first + k) * 4).load(F32).splat()
                for half, sum in enumerate(sums):
                    sum.set(fma(dense_weights(form, w.at(k * form.panel_bytes(1)), half), value, sum.get()))
            for target, sum in zip(targets, sums, strict=True):
                target.store(sum.get())
