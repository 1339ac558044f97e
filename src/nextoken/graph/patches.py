"""What a patch is: a function that replaces a named value in the middle of the forward pass."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from inspect import Parameter, signature

import numpy as np

from nextoken.arrays import Array, Floats, Ints
from nextoken.errors import OptionError

PatchFunction = Callable[[Floats, Ints], Array]  # (value, absolute positions) → the new value
Patches = Mapping[str, Callable[..., Array]]  # by name or glob: each a `PatchFunction`, which may also take `name`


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


@dataclass(frozen=True, eq=False)
class Combined(AffinePatch):
    """Several on one value, in order."""

    patches: tuple[AffinePatch, ...]

    def at(self, site: Site) -> "Combined":
        return Combined(tuple(patch.at(site) for patch in self.patches))

    def fill(self, keep: Floats, add: Floats, positions: Ints) -> None:
        for patch in self.patches:
            then_keep, then_add = patch.terms(keep.shape, positions)
            keep *= then_keep
            add[then_keep == 0] = 0
            add += then_add


def by_name(patches: Patches, match: Callable[[str], tuple[str, ...]]) -> dict[str, PatchFunction]:
    """A glob gives its patch to every value that it matches. Built-in patches that meet on one value combine."""
    if not isinstance(patches, Mapping) or not all(map(callable, patches.values())):
        raise OptionError("patches must map a value's name to a function of (value, positions).", "patches")
    found: dict[str, PatchFunction] = {}
    for pattern, patch in patches.items():
        for name in match(pattern):
            if name not in found:
                found[name] = _told(patch, name)
            elif isinstance(earlier := found[name], AffinePatch) and isinstance(patch, AffinePatch):
                found[name] = Combined((earlier, patch))
            else:
                raise OptionError(f"Two patches name {name}; combine them into one function.", "patches")
    return found


def _told(patch: Callable[..., Array], name: str) -> PatchFunction:
    """A function is told the value's name if, after its first two parameters, it requires one called `name`."""
    if not isinstance(patch, AffinePatch):
        with suppress(ValueError):  # a native function may have no signature
            later = list(signature(patch).parameters.values())[2:]
            if any(each.name == "name" and each.default is Parameter.empty for each in later):
                return partial(patch, name=name)
    return patch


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
