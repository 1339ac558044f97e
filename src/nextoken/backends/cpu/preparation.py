"""Preparing weights: from a checkpoint to a packed `Store`, quantized as the precision asks, through the disk cache."""

from pathlib import Path

import numpy as np

from nextoken.backends.base import Progress
from nextoken.backends.cpu.kernels import isa as isas
from nextoken.backends.cpu.kernels.isa import Isa
from nextoken.backends.cpu.runtime.thread_pool import default_threads
from nextoken.backends.cpu.sources import source_digest
from nextoken.backends.cpu.weights.adapted import AdaptedStore, Overlay
from nextoken.backends.cpu.weights.quant_kernels import CpuKernels
from nextoken.backends.cpu.weights.store import Store, packed_bytes
from nextoken.graph.plan import Plan
from nextoken.graph.weights import Grid, Weights
from nextoken.quant.formats import CALIBRATED, QuantizedMatrix, choose_formats, is_quantized, rotated_grids
from nextoken.system import disk_cache


class Preparation:
    """A model's weights at one precision. It shares nothing with a running back end, so it may work in a thread."""

    def __init__(self, plan: Plan, weights: Weights, precision: str, isa: Isa) -> None:
        plan, weights, self._overlay = _apart(plan, weights, precision)
        self._plan, self._weights, self._precision, self._isa = plan, weights, precision, isa
        self._formats = choose_formats(plan, weights, precision)
        self._calibrated = precision in CALIBRATED and not is_quantized(weights)

    def cached(self, threads: int = 1) -> Store | None:
        """The store, if the disk cache has it. An adapter is not in the cache, so all adapters share their base's."""
        file, store = self._file(), Store(self._plan, self._formats, self._isa)
        return self._adapted(store, threads) if file and disk_cache.read_into(file, [store.memory.data]) else None

    def run(self, threads: int, progress: Progress | None = None) -> Store:
        """The store, from the disk cache or else made and put there. An exception from `progress` abandons the work."""
        if store := self.cached(threads):
            return store
        plan, isa = self._plan, self._isa
        store = Store(plan, self._formats, isa)
        store.fill(self._weights, threads, progress)
        if self._calibrated:
            from nextoken.backends.cpu.calibration import CpuModel  # only calibration pays for these imports
            from nextoken.quant.calibration import Calibration

            grids, model = rotated_grids(self._formats), CpuModel(plan, store, isa, threads)
            Calibration(plan, self._weights, grids, model, CpuKernels(isa), threads, progress).run()
        if file := self._file():
            disk_cache.write(file, [store.memory.data])
        return self._adapted(store, threads)

    def _adapted(self, store: Store, threads: int) -> Store:
        return AdaptedStore(store, self._overlay, self._isa, threads) if self._overlay else store

    def _file(self) -> Path | None:
        """Floating-point weights have none: packing them is as quick as reading a copy."""
        quantized = any(isinstance(form.stored, Grid) for form in self._formats.values())
        if not quantized or self._weights.stored_digest is None:
            return None
        recipe = source_digest(), np.__version__, self._formats, self._calibrated and self._isa.name
        return disk_cache.path("weights", self._precision, self._weights.digest, self._plan.digest, *recipe)


def prepared_bytes(plan: Plan, weights: Weights, precision: str) -> int:
    plan, weights, overlay = _apart(plan, weights, precision)
    return packed_bytes(plan, choose_formats(plan, weights, precision)) + (overlay.size if overlay else 0)


def _apart(plan: Plan, weights: Weights, precision: str) -> tuple[Plan, Weights, Overlay | None]:
    """The base model, and what an adapter adds to it."""
    if adapter := weights.adapter:
        return adapter.base_plan, adapter.base, Overlay(plan, adapter, precision)
    return plan, weights, None


def quantized_matrices(
    plan: Plan, weights: Weights, precision: str, threads: int | None, progress: Progress | None
) -> dict[str, QuantizedMatrix]:
    """For another back end: the very codes that the cpu would run."""
    store = Preparation(plan, weights, precision, isas.choose()).run(threads or default_threads(), progress)
    return {name: codes for name, matrix in store.matrices.items() if (codes := matrix.unpacked())}
