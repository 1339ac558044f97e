"""Medians, spread and interleaving: what every benchmark here needs."""

import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Summary:
    """Repeated measurements of one quantity."""

    median: float
    spread: float | None = None  # half the range, as a share of the median; None for a single measurement

    def __str__(self) -> str:
        return figure(self.median) + ("" if self.spread is None else f" ±{self.spread:.0%}")


def summarise(*runs: Sequence[float]) -> Summary:
    """The median of the runs' medians, so that each run counts once, and the spread of all their values."""
    median = statistics.median(map(statistics.median, runs))
    values = [value for run in runs for value in run]
    if len(values) == 1:
        return Summary(median)
    return Summary(median, (max(values) - min(values)) / 2 / abs(median) if median else 0.0)


def figure(value: float) -> str:
    """Three significant digits, or the whole number where it has more: 0.00362, 24.7, 4,644."""
    return f"{value:,.0f}" if abs(value) >= 99.95 or value == 0 else f"{value:#.3g}"


def seconds(work: Callable[[], object]) -> float:
    """How long one call takes."""
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def turns(contenders: Sequence[T], rounds: int) -> Iterator[T]:
    """Each contender once a round. The order rotates, so that a drifting machine favours none of them."""
    for number in range(rounds):
        for place in range(len(contenders)):
            yield contenders[(number + place) % len(contenders)]


def interleave(measures: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, Summary]:
    """Take each measurement once a round, and summarise each."""
    values: dict[str, list[float]] = {name: [] for name in measures}
    for name in turns(list(measures), rounds):
        values[name].append(measures[name]())
    return {name: summarise(taken) for name, taken in values.items()}


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1) -> str:
    """A table that also reads well in a terminal. The first `labels` columns align left, the figures right."""
    lines = [list(header), *map(list, rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * (width - 1) + ("-" if i < labels else ":") for i, width in enumerate(widths)])

    def padded(line: list[str]) -> Iterator[str]:
        return (cell.ljust(widths[i]) if i < labels else cell.rjust(widths[i]) for i, cell in enumerate(line))

    return "\n".join(f"| {' | '.join(padded(line))} |" for line in lines)
