"""The built-in patches: ablation, steering and activation patching.

They run as plan operations, so sequences with different ones still share a step.

`positions` is a position, several, or a slice; a negative one counts back from the end of the prompt. None is all.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nextoken.arrays import Floats, Ints
from nextoken.engine.checks import switch
from nextoken.errors import OptionError
from nextoken.graph.patches import AffinePatch, Combined, Site
from nextoken.probes.trace import Trace, UnknownName
from nextoken.probes.trace_names import by_token

Indices = int | Iterable[int] | slice


def zero_head(head: int | Iterable[int], *more: int, positions: Indices | None = None) -> AffinePatch:
    """Zero ablation of heads, in a value that has them, such as `blocks.3.attn.hook_z`."""
    heads = _indices("head", [head, *more] if more else head)
    if heads is None:
        raise OptionError("zero_head needs the number of a head.", "patches")
    return _Zero(positions=_indices("positions", positions), heads=heads)


def steer(vector: ArrayLike, scale: float = 1.0, positions: Indices | None = None) -> AffinePatch:
    """Add `scale` times a vector to each token's row of a value, such as `blocks.6.hook_resid_pre`."""
    array = np.asarray(vector)
    if not isinstance(scale, Real) or array.dtype.kind not in "fiu" or not np.isfinite(array * scale).all():
        raise OptionError("steer takes a vector of finite numbers and a finite scale.", "patches")
    return _Steer(positions=_indices("positions", positions), vector=(array * scale).astype(np.float32))


def copy_from(
    source: Trace | ArrayLike | Mapping[str, ArrayLike],
    positions: Indices | None = None,
    heads: Indices | None = None,
    source_positions: Indices | None = None,
    *,
    across_models: bool = False,
) -> AffinePatch:
    """Take the value of the same name from another run: at the same positions, or at `source_positions`.

    The source may also be an array, or arrays by name such as `mean_of` gives. One in the shape of a trace's value
    stands for a run; one in the shape of a single token's goes to every position, as in mean ablation.
    `across_models` allows a run of another model, such as the one that this was tuned from.
    """
    held: Trace | Floats | dict[str, Floats]
    if isinstance(source, Mapping):
        held = source if isinstance(source, Trace) else {name: _numbers(value) for name, value in source.items()}
    else:
        held = _numbers(source)
    return _Copy(
        positions=_indices("positions", positions),
        heads=_indices("heads", heads),
        source=held,
        source_positions=_indices("source_positions", source_positions),
        across_models=switch("across_models", across_models, False),
    )


def combine(*patches: AffinePatch) -> AffinePatch:
    """Several built-in patches on one value, applied in order."""
    if not patches or not all(isinstance(patch, AffinePatch) for patch in patches):
        raise OptionError("combine takes what zero_head, steer and copy_from return.", "patches")
    return Combined(patches)


@dataclass(frozen=True, eq=False)
class Rows(AffinePatch):
    """At chosen positions and heads: add to the value, or replace it. Every helper comes down to this."""

    slots: Ints  # for each position, its row of `rows`, or −1 to leave it alone
    rows: Floats
    replace: bool
    heads: Ints | None = None

    def fill(self, keep: Floats, add: Floats, positions: Ints) -> None:
        slots = self.slots[positions]
        tokens = np.flatnonzero(slots >= 0)
        rows = self.rows[slots[tokens], ..., : add.shape[-1]]  # a grid is only as wide as the positions so far
        if missing := add.shape[-1] - rows.shape[-1]:  # and the source's may be narrower still
            rows = np.pad(rows, ((0, 0), (0, 0), (0, missing)))
        where: Any = tokens
        if self.heads is not None:
            where, rows = np.ix_(tokens, self.heads), rows[:, self.heads]
        add[where] = rows
        if self.replace:
            keep[where] = 0


@dataclass(frozen=True, eq=False, kw_only=True)
class _Helper(AffinePatch):
    """What a user asked for. It becomes `Rows` once the value and the prompt are known."""

    positions: Ints | slice | None
    heads: Ints | slice | None = None

    def fill(self, keep: Floats, add: Floats, positions: Ints) -> None:
        raise OptionError("A built-in patch goes straight into `patches`; join several with combine.", "patches")

    def _slots(self, site: Site) -> Ints:
        slots = np.full(site.reach, -1)
        slots[_resolved("position", self.positions, site.prompt_tokens, site.reach, site)] = 0
        return slots

    def _heads(self, site: Site) -> Ints | None:
        if self.heads is None:
            return None
        if len(site.shape) < 2:
            raise OptionError(f"{site.name} has no heads. Patch a value that has, such as attn.hook_z.", "patches")
        return _resolved("head", self.heads, site.shape[0], site.shape[0], site)


class _Zero(_Helper):
    def at(self, site: Site) -> Rows:
        return Rows(self._slots(site), np.zeros((1, *site.shape), np.float32), True, self._heads(site))


@dataclass(frozen=True, eq=False, kw_only=True)
class _Steer(_Helper):
    vector: Floats

    def at(self, site: Site) -> Rows:
        if self.vector.shape not in (site.shape, site.shape[-1:]):
            raise OptionError(
                f"The steering vector has shape {self.vector.shape}, and a token's {site.name} has {site.shape}.",
                "patches",
            )
        return Rows(self._slots(site), np.broadcast_to(self.vector, (1, *site.shape)), False)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Copy(_Helper):
    source: Trace | Floats | dict[str, Floats]
    source_positions: Ints | slice | None
    across_models: bool

    def at(self, site: Site) -> Rows:
        value, paired = self._value(site), self.source_positions is None
        if paired and not site.is_grid and value.shape == site.shape:
            return Rows(self._slots(site), value[None], True, self._heads(site))
        rows = by_token(site.name, value) if value.ndim == 3 else value
        if rows.shape[1:-1] != site.shape[:1] if site.is_grid else rows.shape[1:] != site.shape:
            raise OptionError(
                f"{site.name} has shape {value.shape} in the source, and each token's has {site.shape} here.",
                "patches",
            )
        start, prompt_tokens = 0, len(rows)
        if isinstance(source := self.source, Trace):
            start, prompt_tokens = source.start, source.prompt_tokens
            if not self.across_models and source.identity not in (None, site.identity):
                raise OptionError(
                    f"The source is a trace of another model ({source.model}, as it was then). Trace it again with "
                    "this one, or pass across_models=True to copy_from.",
                    "patches",
                )
        held = start + len(rows)
        if paired and self.positions is None and held < site.prompt_tokens:
            raise OptionError(
                f"The source has {held} tokens and the prompt has {site.prompt_tokens}; give positions.", "patches"
            )
        wanted = self.positions if paired else self.source_positions
        targets = _resolved("position", self.positions, site.prompt_tokens, site.reach, site)
        origins = _resolved("source position", wanted, prompt_tokens, held, site)
        if paired:  # an open end stops where either run does
            targets, origins = targets[: len(origins)], origins[: len(targets)]
        if len(origins) not in (1, len(targets)):
            raise OptionError(f"copy_from has {len(origins)} source positions for {len(targets)} positions.", "patches")
        if origins.min() < start:
            raise OptionError(f"The source starts at position {start}; trace it with start=0.", "patches")
        if site.is_grid and (origins != targets).any():
            raise OptionError(f"{site.name} can only be copied to the position that it came from.", "patches")
        slots = np.full(site.reach, -1)
        slots[targets] = origins - start
        return Rows(slots, rows, True, self._heads(site))

    def _value(self, site: Site) -> Floats:
        if isinstance(self.source, dict) and site.name not in self.source:
            raise UnknownName.among(self.source, site.name, "copy_from has no array named")
        return self.source[site.name] if isinstance(self.source, Mapping) else self.source


def _numbers(given: ArrayLike) -> Floats:
    with suppress(ValueError):  # rows of unequal lengths
        if (array := np.asarray(given)).ndim and array.dtype.kind in "fiu":
            return array.astype(np.float32, copy=False)
    raise OptionError(f"copy_from takes a trace or an array of numbers, not {given!r:.60}; see model.trace.", "patches")


def _indices(name: str, given: Indices | Iterable[Any] | None) -> Ints | slice | None:
    if given is None:
        return None
    if isinstance(given, slice):
        items = [item for item in (given.start, given.stop, given.step) if item is not None]
    else:
        items = list(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(item, Integral) and not isinstance(item, bool) and abs(int(item)) < 2**62 for item in items):
        raise OptionError(f"{name} must be a whole number, several, or a slice, not {given!r:.80}.", "patches")
    return given if isinstance(given, slice) else np.array(items, np.int64)


def _resolved(what: str, given: Ints | slice | None, end: int, count: int, site: Site) -> Ints:
    """Indices below `count`, where negative ones count back from `end`. A patch that would do nothing is refused."""
    if given is None:
        return np.arange(count)
    if isinstance(given, slice):
        first, stop = (at if at is None or at >= 0 else max(at + end, 0) for at in (given.start, given.stop))
        chosen = np.arange(count)[first : stop : given.step or 1]
    else:
        chosen = np.where(given < 0, given + end, given)
    if not len(chosen) or chosen.min() < 0 or chosen.max() >= count:
        shown = given if isinstance(given, slice) else given.tolist()
        raise OptionError(
            f"The patch for {site.name} names {what} {shown!r:.80}, but the {what}s are 0 to {count - 1}.", "patches"
        )
    return chosen
