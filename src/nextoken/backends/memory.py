"""How much memory this process may still take."""

from collections.abc import Mapping
from contextlib import suppress

from nextoken.backends import cgroups
from nextoken.errors import CapacityError


def available() -> int:
    import psutil

    free = psutil.virtual_memory().available
    for text in cgroups.read("memory", "memory.max", "memory.limit_in_bytes"):
        with suppress(ValueError):  # "max"
            free = min(free, int(text) - psutil.Process().memory_info().rss)
    return max(free, 0)


def show(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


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
