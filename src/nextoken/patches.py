"""What a patch is: a function that replaces a named value in the middle of the forward pass."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from nextoken.arrays import Array, Floats, Ints
from nextoken.errors import OptionError

PatchFunction = Callable[[Floats, Ints], Array]  # (value, absolute positions) → the new value


class AffinePatch(ABC):
    """A patch of the form `value · keep + add`. It runs as plan operations, inside the native call."""

    @abstractmethod
    def fill(self, keep: Floats, add: Floats, positions: Ints) -> None:
        """Edit `keep` (ones) and `add` (zeros), both of the value's shape, for the tokens at `positions`."""

    def terms(self, shape: tuple[int, ...], positions: Ints) -> tuple[Floats, Floats]:
        keep, add = np.ones(shape, np.float32), np.zeros(shape, np.float32)
        self.fill(keep, add, positions)
        return keep, add

    def __call__(self, value: Floats, positions: Ints) -> Floats:
        keep, add = self.terms(value.shape, positions)
        return value * keep + add


def apply_patch(name: str, patch: PatchFunction, value: Floats, positions: Ints) -> Floats:
    """Call a user's patch on its own copy of the value, and check what it returns."""
    result = patch(value.copy(), positions)
    if result is None:
        raise OptionError(f"The patch for {name} returned None; return the new value.", "patches")
    result = np.asarray(result)
    if result.shape != value.shape or result.dtype.kind not in "fiu":
        raise OptionError(
            f"The patch for {name} returned {result.dtype} of shape {result.shape}; "
            f"return numbers of the value's shape, {value.shape}.",
            "patches",
        )
    return result.astype(np.float32, copy=False)
