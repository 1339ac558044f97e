"""Aligned memory that is only backed once it is touched."""

import ctypes
import mmap
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np

from nextoken.arrays import Array
from nextoken.errors import CapacityError
from nextoken.system.memory import show

HUGE_PAGE = 2 << 20
MAP_NORESERVE = 0x4000  # Linux's, which the mmap module only names from Python 3.13 on
MADV_POPULATE_WRITE = 23  # from Linux 5.14 on
MEM_COMMIT, MEM_RESERVE, MEM_RELEASE, PAGE_READWRITE = 0x1000, 0x2000, 0x8000, 4  # Windows's


def reserve(size: int) -> Array:
    """`size` zero bytes. Large blocks ask for huge pages, without which streaming weights is bound by the TLB."""
    return _map(size, sparse=False)


class Sparse:
    """Room for `count` rows of `size` zero bytes at a fixed address, of which few may ever be used.

    The system does not count the rest: on Linux that would make `fork` fail, and on Windows it would take the memory
    from every other program. Only `rows` may be touched, and `reach` lengthens it.
    """

    def __init__(self, count: int, size: int) -> None:
        self._whole = _map(count * size, sparse=True).reshape(count, size)
        self.address, self.shape, self.rows = self._whole.ctypes.data, self._whole.shape, self._whole[:0]
        self._prefaulted = 0  # bytes

    def reach(self, count: int) -> None:
        if count > len(self.rows):
            added = self._whole[len(self.rows) : count]
            if sys.platform == "win32" and added.size:
                _virtual_alloc(added.ctypes.data, added.size, MEM_COMMIT)
            self.rows = self._whole[:count]

    def prefaults(self, count: int) -> list[Callable[[], None]]:
        """Tasks that have Linux back the first `count` rows, a huge page each. They change no byte, so any thread may
        run them at any time. In a virtual machine, a first touch can take a millisecond for each megabyte.
        """
        start = max(self._prefaulted, self.rows.nbytes) // HUGE_PAGE * HUGE_PAGE
        wanted = self._whole[:count].reshape(-1)
        if sys.platform != "linux" or len(wanted) < start + HUGE_PAGE:
            return []
        self._prefaulted = stop = len(wanted) // HUGE_PAGE * HUGE_PAGE
        return [partial(_prefault, wanted[at : at + HUGE_PAGE]) for at in range(start, stop, HUGE_PAGE)]

    def copy(self, source: int, target: int) -> None:
        self.reach(max(source, target) + 1)
        self.rows[target] = self.rows[source]


def _prefault(memory: Array) -> None:
    """Through ctypes, which releases the GIL. An older kernel refuses, and nothing is lost."""
    ctypes.CDLL(None).madvise(ctypes.c_void_p(memory.ctypes.data), ctypes.c_size_t(len(memory)), MADV_POPULATE_WRITE)


def _map(size: int, sparse: bool) -> Array:
    large = size >= HUGE_PAGE
    padded = size + (HUGE_PAGE if large else 64)
    try:
        if sys.platform == "win32":
            block = _addresses(padded) if sparse else mmap.mmap(-1, padded)
        else:
            uncounted = MAP_NORESERVE if sparse and sys.platform == "linux" else 0
            block = mmap.mmap(-1, padded, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | uncounted)
    except (OSError, OverflowError) as error:
        raise _refused(size, error) from None
    if large and sys.platform == "linux":
        with suppress(OSError):
            block.madvise(mmap.MADV_HUGEPAGE)
    whole = np.frombuffer(block, np.uint8)
    start = -whole.ctypes.data % HUGE_PAGE if large else 0
    return whole[start : start + size]


def _addresses(size: int) -> Any:
    """A buffer with no memory behind it yet, on Windows."""
    address = _virtual_alloc(None, size, MEM_RESERVE)
    block = (ctypes.c_char * size).from_address(address)
    weakref.finalize(block, _kernel32().VirtualFree, address, 0, MEM_RELEASE).atexit = False  # a step may be running
    return block


def _virtual_alloc(address: int | None, size: int, action: int) -> int:
    found: int | None = _kernel32().VirtualAlloc(address, size, action, PAGE_READWRITE)
    if not found:
        raise _refused(size, "memory and the paging file are full")
    return found


@cache
def _kernel32() -> Any:
    system = ctypes.CDLL("kernel32")
    system.VirtualFree.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_uint32
    system.VirtualAlloc.argtypes = *system.VirtualFree.argtypes, ctypes.c_uint32
    system.VirtualAlloc.restype = ctypes.c_void_p
    return system


def _refused(size: int, cause: object) -> CapacityError:
    return CapacityError(f"Cannot reserve {show(size)} of memory ({cause}). Ask for less at once.")
