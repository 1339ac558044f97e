"""What a patch is: a function that replaces a named value in the middle of the forward pass."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from nextoken.arrays import Array, Floats, Ints
from nextoken.errors import OptionError

PatchFunction = Callable[[Floats, Ints], Array]  # (value, absolute positions) → the new value
Patches = Mapping[str, PatchFunction]  # by name or glob


@dataclass(frozen=True)
class Site:
    """Where a patch is about to be used."""

    name: str
    shape: tuple[int, ...]  # of one token's row; for a grid, (heads, reach)
    is_grid: bool
    prompt_tokens: int
    reach: int  # the run reads no position from here on
    identity: str | None = None  # the model's `network_identity`


class AffinePatch(ABC):
    """A patch of the form `where(keep, value, 0) + add`. It runs as plan operations, inside the native call."""

    def at(self, site: Site) -> "AffinePatch":
        """The patch to run at `site`. One that cannot work there is refused now, before it shares a step."""
        return self

    @abstractmethod
    def fill(self, keep: Floats, add: Floats, positions: Ints) -> None:
        """Clear some of `keep` (ones) and edit `add` (zeros). They have a row for the token at each of `positions`."""

    def terms(self, shape: tuple[int, ...], positions: Ints) -> tuple[Floats, Floats]:
        keep, add = np.ones(shape, np.float32), np.zeros(shape, np.float32)
        self.fill(keep, add, positions)
        return keep, add

    def __call__(self, value: Floats, positions: Ints) -> Floats:
        keep, add = self.terms(value.shape, positions)
        return np.where(keep, value, 0) + add


def apply_patch(name: str, patch: PatchFunction, value: Floats, positions: Ints) -> Floats:
    """Call a user's patch on its own copy of the value, and check what it returns."""
    result = patch(value.copy(), positions.copy())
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
