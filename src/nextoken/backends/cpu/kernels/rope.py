"""Rotary position embedding (RoPE): the first `2 · pairs` floats of each head are rotated, and the rest copied."""

from nextoken.backends.cpu.kernels.arithmetic import load_lanes, pieces, store_lanes
from nextoken.backends.cpu.kernels.calling import Tile, kernel, token
from nextoken.backends.cpu.kernels.norms import runs


@kernel
def rotate(tile: Tile, width: int, pairs: int, backwards: bool) -> None:
    """`angles` holds each position's cosines, then its sines."""
    out, x, tokens, angles = tile.buffer(), tile.buffer(), tile.pointer(), tile.pointer()
    with runs(tile, width) as (row, index):
        source, target = x[row].at(index * (4 * width)), out[row].at(index * (4 * width))
        angle = angles.at(token(tokens, tile.row + row)["position"] * (8 * pairs))
        for at, lanes in pieces(pairs):
            a, b, cos, sin = (load_lanes(p.at(at + half), lanes) for p in (source, angle) for half in (0, 4 * pairs))
            sin = 0.0 - sin if backwards else sin
            store_lanes(target.at(at), a * cos - b * sin, lanes)
            store_lanes(target.at(at + 4 * pairs), b * cos + a * sin, lanes)
        for at, lanes in pieces(width - 2 * pairs):
            store_lanes(target.at(8 * pairs + at), load_lanes(source.at(8 * pairs + at), lanes), lanes)
