"""The published results file: JSON Lines of summaries, each source followed by the cells that it measured."""

import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from bench.cells import Cell, cells, grouped
from bench.samples import Sample
from bench.stats import Summary


class PublishingError(Exception):
    """The runs cannot join the published results."""


@dataclass(frozen=True)
class Source:
    """Some cells of one row, with where and how they were measured."""

    row: str
    hardware: str
    commit: str
    versions: dict[str, str]  # by peer
    commands: list[str]
    note: str
    cells: list[Cell]


def load(path: Path) -> list[Source]:
    sources: list[Source] = []
    for record in map(json.loads, path.read_text(encoding="utf-8").splitlines()):
        if "measure" in record:
            peers = {peer: Summary(**summary) for peer, summary in record["peers"].items()}
            sources[-1].cells.append(Cell(**record | {"ours": Summary(**record["ours"]), "peers": peers}))
        else:
            sources.append(Source(**record, cells=[]))
    return sources


def dump(sources: Sequence[Source]) -> str:
    records = []
    for source in map(asdict, sources):
        own = source.pop("cells")
        records += [source, *own]
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def summarise_runs(
    runs: Sequence[dict], samples: Sequence[Sample], hardware: str, versions: Mapping[str, str]
) -> list[Source]:
    """A source for each row, whose cells are the median of all the runs."""
    sources = []
    for row, own in grouped(cells(samples), lambda cell: cell.row).items():
        measuring = {sample.run for sample in samples if sample.row == row}
        used = [run for run in runs if run["run"] in measuring]
        settings = {(run["processor"], run["threads"], run.get("commit")) for run in used}
        if len(settings) != 1 or not (commit := used[0].get("commit")):
            raise PublishingError(f"the runs of {row} must share one processor, thread count and commit: {settings}")
        peers = sorted({peer for cell in own for peer in cell.peers})
        if missing := [peer for peer in peers if peer not in versions]:
            raise PublishingError(f"give --version PEER VERSION for {', '.join(missing)}")
        commands = [shlex.join(["python", "-m", "bench", *run["arguments"]]) for run in used]
        sources.append(Source(row, hardware, commit, {peer: versions[peer] for peer in peers}, commands, "", own))
    return sources


def updated(old: Sequence[Source], new: Sequence[Source]) -> list[Source]:
    """The new cells take the place of the same machine's same old ones. The others stay, under their own source."""
    measured = {(source.hardware, cell.key) for source in new for cell in source.cells}
    rest = (replace(s, cells=[cell for cell in s.cells if (s.hardware, cell.key) not in measured]) for s in old)
    machines = [source.hardware for source in (*old, *new)]
    return sorted((s for s in (*rest, *new) if s.cells), key=lambda source: machines.index(source.hardware))
