"""The array types that cross module boundaries, and the rounding of sizes to whole tiles, pages or groups."""

from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Floats = NDArray[np.float32]
Ints = NDArray[np.int64]


class _Integer(Protocol):
    """An `int`, or an integer in a kernel that is being traced."""

    def __add__(self, other: Any, /) -> Any: ...


Count = TypeVar("Count", bound=_Integer)


def ceil_div(count: Count, unit: Count | int) -> Count:
    quotient: Count = (count + unit - 1) // unit
    return quotient


def round_up(count: int, unit: int) -> int:
    return ceil_div(count, unit) * unit
