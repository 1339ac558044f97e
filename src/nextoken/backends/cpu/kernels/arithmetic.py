"""SIMD primitives: fused multiply-add, reductions, exp2 and integer dot products. Only this file names instructions."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from operator import add

from nextoken.backends.cpu.kernels.vector import (
    BF16, F16, F32, I8, I16, I32, LANES, VF, VI, VOID, Operand, Type, Value, Var, const, integer, intrinsic, isa,
    pinned, select, vector,
)  # fmt: skip

LOG2_E = 1 / math.log(2)
ROUNDER = 1.5 * 2**23  # adding it leaves a small float's nearest integer in the low bits


def floats(number: float) -> Value:
    return const(VF, float(number))


def fma(a: Value, b: Operand, c: Operand) -> Value:
    return a * b + c if isa().plain else intrinsic("llvm.fma.v16f32", VF, a, a.like(b), a.like(c))


def sqrt(x: Value) -> Value:
    return intrinsic("llvm.sqrt.v16f32", VF, x)


def maximum(a: Value, b: Operand) -> Value:
    """A NaN in `a` comes through."""
    return select(a < b, a.like(b), a)


def minimum(a: Value, b: Operand) -> Value:
    return select(a > b, a.like(b), a)


def reduce_lanes(x: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Reduce across lanes in a fixed order; every lane holds the result."""
    for distance in (8, 4, 2, 1):
        x = combine(x, x.shuffle([lane ^ distance for lane in range(LANES)]))
    return x


def sum_lanes(vectors: Sequence[Value]) -> Value:
    return reduce_lanes(reduce(add, vectors), add)


def abs_max(vectors: Sequence[Value]) -> Value:
    """Compared as integers, so that a NaN wins and is not lost."""
    return reduce_lanes(reduce(maximum, [x.bits(VI) & 0x7FFFFFFF for x in vectors]), maximum).bits(VF)


def round_scaled(x: Value, factor: Value) -> Value:
    """x · factor, rounded, in the low 16 bits of each lane. The high bits are ROUNDER's."""
    return fma(x, factor, ROUNDER).bits(VI)


def exp2(x: Value, terms: int = 6, negative: bool = False) -> Value:
    """Exactly 1 at 0, and exactly 0 from −127 down. With 6 terms it is good to 1e-7, with 4 to 1e-5.

    A caller that knows x to be `negative` or zero saves the upper clamp.
    """
    x = maximum(x if negative else minimum(x, 127.0), -127.0)
    shifted = x + (ROUNDER + 127)
    rest = x - (shifted - (ROUNDER + 127))
    coefficients = _EXP2[terms]
    power = reduce(lambda sum, c: fma(sum, rest, c), (*coefficients[-2::-1], 1.0), floats(coefficients[-1]))
    return power * (shifted.bits(VI) << 23).bits(VF)


_EXP2 = {  # least-squares fits of (2^r − 1) / r on [−½, ½]
    4: (0.693121985, 0.240237186, 0.0559169775, 0.00960040924),
    6: (0.693147206, 0.240226485, 0.0555032901, 0.00961837328, 0.00133998578, 0.000153707155),
}


def tanh(x: Value) -> Value:
    """Near 0, where the quotient would lose digits, it is the Taylor series."""
    square = x * x
    series = x * reduce(lambda sum, c: fma(sum, square, c), (-17 / 315, 2 / 15, -1 / 3, 1.0), floats(62 / 2835))
    return select(square < 1 / 16, series, 1.0 - 2.0 / (exp2(x * (2 * LOG2_E)) + 1.0))


def widen_half(bits: Value) -> Value:
    """16 float16, given as integers."""
    if not isa().plain:
        return bits.bits(vector(F16)).to("fpext", F32)
    wide = bits.to("zext", I32)
    size = ((wide & 0x7FFF) << 13).bits(VF) * 2.0**112
    special = select((wide & 0x7C00).equals(0x7C00), const(VI, 0x7F800000), 0)
    return (size.bits(VI) | special | (wide & 0x8000) << 16).bits(VF)


def narrow_bfloat(x: Value) -> Value:
    """16 floats rounded to the nearest bfloat16, ties to even, as integers. A NaN stays one."""
    bits = x.bits(VI)
    rounded = bits + 0x7FFF + (bits >> 16 & 1)
    return (select(x.equals(x), rounded, 0x7FC00000) >> 16).to("trunc", I16)


def widen_bfloat(pairs: Value, second: Operand) -> Value:
    """The first or second bfloat16 of each lane."""
    return select(integer(second) > 0, pairs & -65536, pairs << 16).bits(VF)


def hadamard(four: Sequence[Value]) -> list[Value]:
    """The unnormalised Walsh–Hadamard transform of 64 values. Done twice, it multiplies by 64."""
    a, b, c, d = four
    a, b, c, d = a + b, a - b, c + d, c - d
    result = [a + c, b + d, a - c, b - d]
    for distance in (8, 4, 2, 1):
        signs = const(VF, [-1.0 if lane & distance else 1.0 for lane in range(LANES)])
        result = [fma(x, signs, x.shuffle([lane ^ distance for lane in range(LANES)])) for x in result]
    return result


def pieces(width: int) -> Iterator[tuple[int, int]]:
    """(byte offset, lanes) of each vector in `width` floats."""
    return ((4 * start, min(LANES, width - start)) for start in range(0, width, LANES))


def load_lanes(pointer: Value, lanes: int) -> Value:
    """The first `lanes` floats, then zeros."""
    some = pointer.load(vector(F32, lanes))
    return some if lanes == LANES else some.shuffle([min(i, lanes) for i in range(LANES)], some.like(0.0))


def store_lanes(pointer: Value, x: Value, lanes: int) -> None:
    pointer.store(x if lanes == LANES else x.shuffle(range(lanes)))


def lane_numbers() -> Value:
    return const(VI, list(range(LANES)))


def lanes_below(count: Value) -> Value:
    """A mask of the first `count` lanes."""
    return lane_numbers() < count.to("trunc", I32).splat()


def prefetch(pointer: Value, write: bool = False) -> None:
    intrinsic("llvm.prefetch.p0", VOID, pointer, const(I32, int(write)), const(I32, 3), const(I32, 1))


def pause() -> None:
    if isa().pause == "x86":
        intrinsic("llvm.x86.sse2.pause", VOID)
    elif isa().pause == "arm":
        intrinsic("llvm.aarch64.hint", VOID, const(I32, 1))


def _by_register(native: Callable[..., Value], *operands: Value) -> Value:
    """Apply `native` to each register's worth of some 16-lane vectors, and join the results."""
    lanes = isa().lanes
    if lanes == LANES:
        return native(*operands)
    parts = [native(*(x.shuffle(range(at, at + lanes)) for x in operands)) for at in range(0, LANES, lanes)]
    while len(parts) > 1:
        parts = [a.shuffle(range(2 * a.type.count), b) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def _register(element: Type) -> Type:
    return vector(element, isa().lanes * 32 // element.width)


def dot_bytes(sums: Value, codes: Value, quad: Value, signed: bool) -> Value:
    """Add to each lane the products of its four code bytes with the four signed bytes of `quad`.

    Codes are unsigned and, where `Isa.signed_bytes`, below 128; or else `signed` is set.
    """
    family, size = isa().dot, 32 * isa().lanes
    octets, words, lanes = _register(I8), _register(I16), _register(I32)

    def native(sums: Value, codes: Value, quad: Value) -> Value:
        codes, quad = codes.bits(octets), quad.bits(octets)
        if family == "vnni":
            return intrinsic(f"llvm.x86.avx512.vpdpbusd.{size}", lanes, sums, codes, quad)
        if family == "sdot":
            return intrinsic("llvm.aarch64.neon.sdot.v4i32.v16i8", lanes, sums, codes, quad)
        if signed:  # move each code's sign over to the activation
            quad = intrinsic("llvm.x86.avx2.psign.b", octets, quad, codes)
            codes = select(codes < 0, 0 - codes, codes)
        pairs = intrinsic("llvm.x86.avx2.pmadd.ub.sw", words, codes, quad)
        return pinned(sums + intrinsic("llvm.x86.avx2.pmadd.wd", lanes, pairs, const(words, 1)))

    if family:
        return _by_register(native, sums, codes, quad.splat())
    products = ((codes >> 8 * i & 255) * (quad << 24 - 8 * i).shift_signed(24).splat() for i in range(4))
    return reduce(add, products, sums)


def quads_together(bits: int) -> int:
    """How many quads of unsigned codes `QuadSums` can add in 16 bits: a power of two."""
    fitting = (count for count in (8, 4, 2) if count * 2 * 127 * ((1 << bits) - 1) < 1 << 15)
    return next(fitting, 1) if isa().dot == "pmadd" else 1


class QuadSums:
    """Running `dot_bytes` of `together` quads at a time.

    AVX2 needs one multiplication to make pairs of 16-bit sums and another to widen them. Narrow codes leave room to add
    several quads' sums in between, which nearly halves the multiplications.
    """

    def __init__(self, start: Value, together: int, signed: bool) -> None:
        self.total, self._together, self._signed = Var(start), together, signed
        self._waiting: list[Value] = []

    def add(self, codes: Value, quad: Value) -> None:
        if self._together == 1:
            self.total.set(dot_bytes(self.total.get(), codes, quad, self._signed))
            return
        octets, words = _register(I8), _register(I16)

        def pairs(codes: Value, quad: Value, *earlier: Value) -> Value:
            products = intrinsic("llvm.x86.avx2.pmadd.ub.sw", words, codes.bits(octets), quad.bits(octets))
            return pinned(products + earlier[0].bits(words) if earlier else products).bits(_register(I32))

        self._waiting.append(_by_register(pairs, codes, quad.splat(), *self._waiting[-1:]))
        if len(self._waiting) == self._together:
            self.total.set(dot_words(self.total.get(), self._waiting[-1], const(I32, 0x10001)))
            self._waiting = []


def dot_words(sums: Value, pairs: Value, pair: Value) -> Value:
    """Add to each lane the products of its two int16 with the two of `pair`."""
    family, words, lanes = isa().dot, _register(I16), _register(I32)

    def native(sums: Value, a: Value, b: Value) -> Value:
        if family == "vnni":
            name = f"llvm.x86.avx512.vpdpwssd.{32 * isa().lanes}"
            return intrinsic(name, lanes, sums, a.bits(words), b.bits(words))
        return sums + intrinsic("llvm.x86.avx2.pmadd.wd", lanes, a.bits(words), b.bits(words))

    if family in ("vnni", "pmadd"):
        return _by_register(native, sums, pairs, pair.splat())
    return reduce(add, ((pairs << s).shift_signed(16) * (pair << s).shift_signed(16).splat() for s in (16, 0)), sums)


def dot_bfloats(sums: Value, a: Value, b: Value) -> Value:
    """Add to each lane the products of its two bfloat16 in `a` and in `b`. Only where `Isa.bfloat16`."""
    return intrinsic("llvm.x86.avx512bf16.dpbf16ps.512", VF, sums, *(x.bits(vector(BF16, 32)) for x in (a, b)))
