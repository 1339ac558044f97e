"""How much memory this process may still take, and sizes as people write them."""

import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from numbers import Integral

from nextoken.errors import CapacityError, OptionError
from nextoken.system import cgroups

_UNITS = {"TB": 10**12, "GB": 10**9, "MB": 10**6, "kB": 10**3}
_SIZE = re.compile(r"(\d{1,20})(?:\.(\d{1,20}))? ?(?:([kmgt])(i?))?b?", re.ASCII | re.IGNORECASE)


def available() -> int:
    import psutil

    system = psutil.virtual_memory()
    free = system.available
    if sys.platform == "darwin":
        # macOS leaves cached files and idle programs "active" until their memory is wanted, and then drops or
        # compresses them. Its kernel counts those pages as available; psutil does not.
        free += max(system.active - psutil.Process().memory_info().rss, 0)
    for text in cgroups.read("memory", "memory.max", "memory.limit_in_bytes"):
        with suppress(ValueError):  # "max"
            free = min(free, int(text) - psutil.Process().memory_info().rss)
    return max(free, 0)


def show(size: float) -> str:
    """A number of bytes, for people."""
    return next((f"{size / scale:.1f} {unit}" for unit, scale in _UNITS.items() if size >= scale), f"{size:.0f} B")


def byte_count(name: str, value: object) -> int:
    """The option `name`, given as a whole number or as text such as "1.5GB" (powers of 1000) or "512MiB" (of 1024)."""
    count = int(value) if isinstance(value, Integral) and not isinstance(value, bool) else 0
    if isinstance(value, str) and (match := _SIZE.fullmatch(value.strip())):
        whole, decimals, prefix, binary = match.groups("")
        if prefix or not decimals:
            scale = (1024 if binary else 1000) ** ["", "k", "m", "g", "t"].index(prefix.lower())
            count = int(whole + decimals) * scale // 10 ** len(decimals)
    if count < 1:
        raise OptionError(
            f"{name} must be a whole number of bytes, 1 or more, or a size such as 500MB or 2GiB, not {value!r:.60}.",
            name,
        )
    return count


def require(choice: str, sizes: Mapping[str, int]) -> int:
    """The bytes left over once `sizes[choice]` are taken. The other sizes are offered if that does not fit."""
    free = available()
    if sizes[choice] > free:
        fitting = [name for name, size in sizes.items() if size <= free]
        cure = "Free some memory or choose a smaller model."
        if fitting:
            cure = f"{fitting[0]} would fit, in {show(sizes[fitting[0]])}."
        raise CapacityError(
            f"With {choice} the weights need {show(sizes[choice])} of memory, and {show(free)} is available. {cure}"
        )
    return free - sizes[choice]
