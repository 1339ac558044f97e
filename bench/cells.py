"""From samples to comparisons: each engine's best variant, cell by cell, as the median of all the runs."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from bench.samples import OURS, Sample, rival_formats
from bench.stats import Summary, summarise

TASK, MEAN_OF_TASKS = "task ", "mean of the tasks"
FASTEST = "fastest peer"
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
    ratios: dict[str, float]  # nextoken's figure over a peer's, or over FASTEST; for a time, how many times faster

    @property
    def key(self) -> tuple[str, str, str, str]:
        return self.row, self.model, self.precision, self.measure


Rounds = dict[str, list[float]]  # by engine: what its best variant measured in one run


def cells(samples: Sequence[Sample]) -> list[Cell]:
    """Every run counts. A timed ratio is taken within each run, where the engines took turns, and never across."""
    found = []
    ours = (sample for sample in samples if sample.engine == OURS and not sample.variant)
    for (row, model, precision), own in grouped(ours, lambda s: (s.row, s.model, s.precision)).items():
        rivals = [s for s in samples if (s.row, s.model) == (row, model) and s.engine != OURS]
        rivals = [s for s in rivals if s.precision in rival_formats(precision)]
        runs = [
            _by_measure(taken + [s for s in rivals if s.run == run or row in UNTIMED_ROWS])
            for run, taken in grouped(own, lambda s: s.run).items()
        ]
        for measure in dict.fromkeys(measure for run in runs for measure in run):
            found.append(_cell(row, model, precision, measure, [run[measure] for run in runs if measure in run]))
    return found


def _cell(row: str, model: str, precision: str, measure: str, runs: list[Rounds]) -> Cell:
    peers = {engine: summarise(*rounds) for engine, rounds in _by_key(runs).items()}
    each_run = _by_key(_ratios(measure, run) for run in runs)
    ratios = {peer: statistics.median(values) for peer, values in each_run.items()}
    return Cell(row, model, precision, measure, peers.pop(OURS), peers, ratios)


def _by_key(mappings: Iterable[Mapping[K, T]]) -> dict[K, list[T]]:
    groups = grouped((item for mapping in mappings for item in mapping.items()), lambda item: item[0])
    return {key: [value for _, value in items] for key, items in groups.items()}


def _ratios(measure: str, run: Rounds) -> dict[str, float]:
    medians = {engine: statistics.median(rounds) for engine, rounds in run.items()}
    ours = medians.pop(OURS)
    if not medians or not all(medians.values()):
        return {}
    ratios = {peer: theirs / ours if is_time(measure) else ours / theirs for peer, theirs in medians.items()}
    return ratios | {FASTEST: min(ratios.values())}


def _by_measure(run: list[Sample]) -> dict[str, Rounds]:
    """What one run measured of nextoken, and of the peers beside it."""
    measures = {}
    for measure, taken in grouped(run, lambda s: s.measure).items():
        engines = grouped(taken, lambda s: s.engine)
        if OURS in engines:
            measures[measure] = {engine: _best_variant(own) for engine, own in engines.items()}
    tasks = [rounds for measure, rounds in measures.items() if measure.startswith(TASK)]
    return {MEAN_OF_TASKS: _mean(tasks)} | measures if tasks else measures


def _best_variant(samples: list[Sample]) -> list[float]:
    variants = [[s.value for s in taken] for taken in grouped(samples, lambda s: s.variant).values()]
    return (min if is_time(samples[0].measure) else max)(variants, key=statistics.median)


def _mean(tasks: list[Rounds]) -> Rounds:
    """A peer that missed a task has no mean."""
    complete = {engine: rounds for engine, rounds in _by_key(tasks).items() if len(rounds) == len(tasks)}
    return {engine: [statistics.fmean(map(statistics.median, rounds))] for engine, rounds in complete.items()}
