"""From a checkpoint to a filled `Store`, by way of the disk cache."""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Literal, overload

import xxhash

from nextoken import diskcache
from nextoken.backends.base import Progress
from nextoken.backends.cpu.formats import choose_formats, is_quantised
from nextoken.backends.cpu.isa import Isa
from nextoken.backends.cpu.layouts import Dense, Format
from nextoken.backends.cpu.store import Store
from nextoken.plan import Plan
from nextoken.weights import Weights

# The files that decide the packed bytes, and those that also do when they are calibrated.
_PACKING = ("layouts.py", "packing.py", "quantisers.py", "store.py", "kernels/rounding.py")
_CALIBRATION = ("calibration.py", "moments.py", "rehearsal.py")


@overload
def prepare_store(
    plan: Plan, weights: Weights, precision: str, isa: Isa, threads: int, progress: Progress | None = None
) -> Store: ...
@overload
def prepare_store(
    plan: Plan, weights: Weights, precision: str, isa: Isa, threads: int, progress: Progress | None = None,
    *, cached_only: Literal[True],
) -> Store | None: ...  # fmt: skip
def prepare_store(
    plan: Plan,
    weights: Weights,
    precision: str,
    isa: Isa,
    threads: int,
    progress: Progress | None = None,
    *,
    cached_only: bool = False,
) -> Store | None:
    """The weights at a precision. With `cached_only`, None unless the disk cache has them.

    It shares nothing with a running back end and keeps at most `threads` cores busy, so it may run in the background.
    An exception from `progress` abandons the work.
    """
    formats = choose_formats(plan, weights, precision)
    calibrated = precision == "q4" and not is_quantised(weights)
    recipe = _source_digest(_PACKING), (_source_digest(_CALIBRATION), isa.name) if calibrated else None
    store, file = Store(plan, formats, isa), _cache_file(plan, weights, formats, precision, recipe)
    if file and diskcache.read_into(file, [store.memory.data]):
        return store
    if cached_only:
        return None
    store = Store(plan, formats, isa)  # a damaged file leaves rubbish behind
    store.fill(weights, threads, progress)
    if calibrated:
        from nextoken.backends.cpu.calibration import Calibration  # it runs a back end, whose draft comes from here

        Calibration(plan, weights, store, isa, threads, progress).run()
    if file:
        diskcache.write(file, [store.memory.data])
    return store


def _cache_file(plan: Plan, weights: Weights, formats: Mapping[str, Format], label: str, recipe: object) -> Path | None:
    """Dense weights are not cached: packing them is as quick as reading a copy."""
    if weights.stored_digest is None or all(isinstance(form, Dense) for form in formats.values()):
        return None
    key = weights.digest, plan, list(formats.items()), recipe
    return diskcache.path("weights", re.sub(r"\W+", "-", label), *key)


@cache
def _source_digest(files: tuple[str, ...]) -> str:
    return xxhash.xxh3_64_hexdigest(b"".join((Path(__file__).parent / name).read_bytes() for name in files))
