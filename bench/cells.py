"""From samples to comparisons: each engine's best variant, cell by cell, within one interleaved run."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from bench.samples import ANY_FORMAT, OURS, Sample, peer_format
from bench.stats import Summary, summarise

TASK, MEAN_OF_TASKS = "task ", "mean of the tasks"
UNTIMED_ROWS = {"quality"}  # a peer's figure from any run will do

T = TypeVar("T")
K = TypeVar("K")


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def is_time(measure: str) -> bool:
    return measure.endswith(", s")


@dataclass(frozen=True)
class Cell:
    """One measure of one model at one precision."""

    row: str
    model: str
    precision: str
    measure: str
    ours: Summary
    peers: dict[str, Summary]

    def ratio(self, peer: str | None = None) -> float | None:
        """nextoken's figure over that of a peer, by default the fastest. For a time, how many times faster."""
        medians = [summary.median for name, summary in self.peers.items() if peer in (None, name)]
        if not medians or not all(medians):
            return None
        return min(medians) / self.ours.median if is_time(self.measure) else self.ours.median / max(medians)


def cells(samples: Sequence[Sample]) -> list[Cell]:
    """Where a row was run again on the same model and precision, the last run counts."""
    found = []
    ours = (sample for sample in samples if sample.engine == OURS and not sample.variant)
    for (row, model, precision), own in grouped(ours, lambda s: (s.row, s.model, s.precision)).items():
        run = own[-1].run
        rivals = [s for s in samples if (s.row, s.model) == (row, model) and s.engine != OURS]
        rivals = [s for s in rivals if s.precision in (peer_format(precision), ANY_FORMAT)]
        rivals_run = rivals[-1].run if rivals and row in UNTIMED_ROWS else run
        group = []
        for measure, taken in grouped((s for s in own if s.run == run), lambda s: s.measure).items():
            theirs = grouped((s for s in rivals if (s.run, s.measure) == (rivals_run, measure)), lambda s: s.engine)
            peers = {engine: _best_variant(values) for engine, values in theirs.items()}
            group.append(Cell(row, model, precision, measure, summarise(s.value for s in taken), peers))
        found += _mean_of_tasks(group) + group
    return found


def _best_variant(samples: list[Sample]) -> Summary:
    variants = [summarise(s.value for s in taken) for taken in grouped(samples, lambda s: s.variant).values()]
    return (min if is_time(samples[0].measure) else max)(variants, key=lambda summary: summary.median)


def _mean_of_tasks(group: list[Cell]) -> list[Cell]:
    """A peer that missed a task has no mean."""
    tasks = [cell for cell in group if cell.measure.startswith(TASK)]
    if not tasks:
        return []

    def mean(summaries: Iterable[Summary]) -> Summary:
        return summarise([statistics.fmean(summary.median for summary in summaries)])

    first = tasks[0]
    peers = {name: mean(t.peers[name] for t in tasks) for name in first.peers if all(name in t.peers for t in tasks)}
    return [Cell(first.row, first.model, first.precision, MEAN_OF_TASKS, mean(t.ours for t in tasks), peers)]
