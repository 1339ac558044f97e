"""Everything that differs between instruction sets, in one table.

Kernels work on vectors of 16 lanes everywhere; LLVM splits them into the registers that the processor has.
"""

import ctypes
import os
from dataclasses import dataclass, replace
from functools import cache

import llvmlite.binding as llvm

from nextoken.errors import OptionError


@dataclass(frozen=True)
class Isa:
    name: str
    features: tuple[str, ...]  # as LLVM names them
    lanes: int  # 32-bit lanes in a register
    dot: str | None  # the family of integer dot products; see `kernels/arithmetic.py`
    # Register tiles, as (rows of the left operand, 16-lane vectors of the right).
    float_tile: tuple[int, int]
    integer_tile: tuple[int, int]
    attention_tile: tuple[int, int]
    pause: str | None = None  # the instruction for a spinning thread
    # Up to so many rows take one pass over the weights, with only their integer sums in registers. A second pass would
    # add a third to a step that memory bounds; but longer prompts are 3% faster in the tiles above.
    streaming_rows: int = 0

    @property
    def plain(self) -> bool:
        """No fused multiply-add, and no float16 conversion."""
        return self.dot is None

    @property
    def bfloat16(self) -> bool:
        """It has a dot product of bfloat16 pairs."""
        return "avx512bf16" in self.features

    @property
    def signed_bytes(self) -> bool:
        """Its dot product cannot take all of 0..255 on one side, so 8-bit codes are made signed first."""
        return self.dot in ("pmadd", "sdot")


_AVX2 = ("avx2", "fma", "f16c", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")

ISAS = (  # best first
    Isa("avx512", _AVX512, 16, "vnni", (12, 2), (6, 2), (6, 4), "x86", streaming_rows=12),
    Isa("avxvnni", (*_AVX2, "avxvnni"), 8, "vnni", (6, 1), (6, 1), (6, 1), "x86"),
    Isa("avx2", _AVX2, 8, "pmadd", (6, 1), (4, 1), (6, 1), "x86"),
    Isa("neon", ("neon", "dotprod"), 4, "sdot", (6, 1), (4, 1), (6, 1), "arm"),
    Isa("plain", (), 4, None, (2, 1), (2, 1), (2, 1)),
)


@cache
def runnable() -> tuple[Isa, ...]:
    """The instruction sets that this machine can run, best first."""
    try:
        has = {name for name, present in llvm.get_host_cpu_features().items() if present}
    except RuntimeError:  # LLVM cannot list them on every system
        has = set()
    if _has_arm_dot_product():
        has |= {"neon", "dotprod"}
    return tuple(with_extras(isa, has) for isa in ISAS if has.issuperset(isa.features))


def with_extras(isa: Isa, has: set[str]) -> Isa:
    """Not every processor with AVX-512 has its bfloat16 instructions."""
    return replace(isa, features=(*isa.features, "avx512bf16")) if isa.lanes == 16 and "avx512bf16" in has else isa


def _has_arm_dot_product() -> bool:
    """LLVM's list of an Arm processor's features can leave it out, so the system is asked."""
    triple = llvm.get_process_triple()
    if not triple.startswith(("arm64", "aarch64")):
        return False
    at_hwcap, asimddp = 16, 1 << 20
    return "apple" in triple or ("linux" in triple and bool(ctypes.CDLL(None).getauxval(at_hwcap) & asimddp))


def choose() -> Isa:
    """The best one, unless NEXTOKEN_ISA names another."""
    triple = llvm.get_process_triple()
    if triple.startswith(("arm64", "aarch64")) and "windows" in triple:  # LLVM aborts there on aligned stack frames
        message = "The cpu back end cannot compile for Windows on Arm. Use WSL, an x64 Python, or backend='reference'."
        raise OptionError(message, "backend")
    wanted = os.environ.get("NEXTOKEN_ISA")
    for isa in runnable():
        if not wanted or isa.name == wanted:
            return isa
    names = ", ".join(isa.name for isa in runnable())
    raise OptionError(f"NEXTOKEN_ISA is {wanted!r}; this machine can run {names}.", "NEXTOKEN_ISA")
