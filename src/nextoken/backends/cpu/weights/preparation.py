"""From a checkpoint to a filled `Store`, by way of the disk cache."""

from pathlib import Path
from typing import Literal, overload

import numpy as np

from nextoken.backends.base import Progress
from nextoken.backends.cpu.kernels.isa import Isa
from nextoken.backends.cpu.layouts import Dense
from nextoken.backends.cpu.sources import source_digest
from nextoken.backends.cpu.weights.store import Store
from nextoken.graph.plan import Plan
from nextoken.graph.weights import Weights
from nextoken.quant.formats import choose_formats, is_quantised
from nextoken.system import disk_cache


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
    dense = all(isinstance(form, Dense) for form in formats.values())  # packing is then as quick as reading a copy
    file = None if dense else cache_file(plan, weights, precision, formats, calibrated and isa.name)
    store = Store(plan, formats, isa)
    if file and disk_cache.read_into(file, [store.memory.data]):
        return store
    if cached_only:
        return None
    store = Store(plan, formats, isa)  # a damaged file leaves rubbish behind
    store.fill(weights, threads, progress)
    if calibrated:
        from nextoken.quant.calibration import Calibration  # it runs a back end, whose draft comes from here

        Calibration(plan, weights, store, isa, threads, progress).run()
    if file:
        disk_cache.write(file, [store.memory.data])
    return store


def cache_file(plan: Plan, weights: Weights, label: str, *recipe: object) -> Path | None:
    """Where to keep something that is made from a model's weights."""
    if weights.stored_digest is None:
        return None
    return disk_cache.path("weights", label, weights.digest, plan.digest, source_digest(), np.__version__, recipe)
