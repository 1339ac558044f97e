"""Aligned memory that is only backed once it is touched."""

import mmap
import sys
from contextlib import suppress

import numpy as np

from nextoken.arrays import Array
from nextoken.backends.memory import show
from nextoken.errors import CapacityError

HUGE_PAGE = 2 << 20


def reserve(size: int) -> Array:
    """`size` zero bytes. Large blocks ask for huge pages, without which streaming weights is bound by the TLB."""
    large = size >= HUGE_PAGE
    padded = size + (HUGE_PAGE if large else 64)
    try:
        if sys.platform == "win32":
            block = mmap.mmap(-1, padded)
        else:
            block = mmap.mmap(-1, padded, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise CapacityError(f"Cannot reserve {show(size)} of memory ({error}). Ask for less at once.") from None
    if large and sys.platform == "linux":
        with suppress(OSError):
            block.madvise(mmap.MADV_HUGEPAGE)
    whole = np.frombuffer(block, np.uint8)
    start = -whole.ctypes.data % HUGE_PAGE if large else 0
    return whole[start : start + size]
