"""From a checkpoint to a filled `Store`, by way of the disk cache."""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Literal, overload

import xxhash

from nextoken import diskcache
from nextoken.backends.base import Progress
from nextoken.backends.cpu.formats import choose_formats
from nextoken.backends.cpu.isa import Isa
from nextoken.backends.cpu.layouts import Dense, Format
from nextoken.backends.cpu.store import Store
from nextoken.plan import Plan
from nextoken.weights import Weights

_SOURCES = ("layouts.py", "packing.py", "quantisers.py", "store.py")  # the files that decide the packed bytes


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
    store, file = Store(plan, formats, isa), _cache_file(plan, weights, formats, precision)
    if file and diskcache.read_into(file, [store.memory.data]):
        return store
    if cached_only:
        return None
    store = Store(plan, formats, isa)  # a damaged file leaves rubbish behind
    store.fill(weights, threads, progress)
    if file:
        diskcache.write(file, [store.memory.data])
    return store


def _cache_file(plan: Plan, weights: Weights, formats: Mapping[str, Format], label: str) -> Path | None:
    """Dense weights are not cached: packing them is as quick as reading a copy."""
    if weights.fingerprint is None or all(isinstance(form, Dense) for form in formats.values()):
        return None
    key = weights.fingerprint, list(formats.items()), list(plan.weights.items()), _source_digest()
    return diskcache.path("weights", re.sub(r"\W+", "-", label), *key)


@cache
def _source_digest() -> str:
    return xxhash.xxh3_64_hexdigest(b"".join(Path(__file__).with_name(name).read_bytes() for name in _SOURCES))
