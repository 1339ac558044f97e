"""Aligned memory that is only backed once it is touched."""

import mmap
import sys
from contextlib import suppress

import numpy as np

from nextoken.arrays import Array
from nextoken.backends.memory import show
from nextoken.errors import CapacityError

HUGE_PAGE = 2 << 20
MAP_NORESERVE = 0x4000  # Linux's, which the mmap module only names from Python 3.13 on


def reserve(size: int, sparse: bool = False) -> Array:
    """`size` zero bytes. Large blocks ask for huge pages, without which streaming weights is bound by the TLB.

    A `sparse` block will mostly stay untouched. Linux is told not to count it, or a few would make `fork` fail.
    """
    large = size >= HUGE_PAGE
    padded = size + (HUGE_PAGE if large else 64)
    try:
        if sys.platform == "win32":
            block = mmap.mmap(-1, padded)
        else:
            uncounted = MAP_NORESERVE if sparse and sys.platform == "linux" else 0
            block = mmap.mmap(-1, padded, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | uncounted)
    except (OSError, OverflowError) as error:
        raise CapacityError(f"Cannot reserve {show(size)} of memory ({error}). Ask for less at once.") from None
    if large and sys.platform == "linux":
        with suppress(OSError):
            block.madvise(mmap.MADV_HUGEPAGE)
    whole = np.frombuffer(block, np.uint8)
    start = -whole.ctypes.data % HUGE_PAGE if large else 0
    return whole[start : start + size]
