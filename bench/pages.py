"""What the manual takes from the results file: the full tables, the speed page's headline and the chart."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from bench.cells import FASTEST, Cell, grouped
from bench.chart import WORK, chart, headline_cells
from bench.field import LLAMA, TRANSFORMERS
from bench.results import Source
from bench.stats import figure, markdown_table
from bench.tables import NO_FIGURE, TITLES, short, tables

RESULTS, TABLES = Path("bench/results.jsonl"), Path("docs/reference/results.md")
SPEED, CHART = Path("docs/reference/speed.md"), Path("docs/images/speed.svg")
PRECISION = "q8"
HEADLINE = re.compile(r"(?<=<!-- headline: written by python -m bench.report -->\n).*(?=<!-- end -->)", re.DOTALL)
NOT_RUN = "<!-- not run: a benchmark, which needs other engines and a quiet machine -->"  # for the manual's tests
INTRODUCTION = f"""# Benchmark results

`python -m bench.report` writes this page from `{RESULTS.as_posix()}`. [Speed](speed.md) has the summary, and
[Benchmarks](../internals/benchmarks.md) the method. A figure is a median, and ± is half the range of its rounds.
`exact` and `bf16` are held against peers on BF16 files, `q8` and `q6` on Q8_0, and `q4` on Q4_0; a precision named for
a GGUF type is nextoken on the peers' own file. In the commands, `peers` is a file of the arguments that name the
peers, the GGUF folders and the prompts."""


def pages(root: Path, sources: Sequence[Source]) -> dict[Path, str]:
    """The text that each generated file of the checkout at `root` should have."""
    machines = grouped(sources, lambda source: source.hardware)
    headline = "".join(map(_headline, machines.values())) + "\n"
    speed = HEADLINE.sub(lambda _: headline, (root / SPEED).read_text(encoding="utf-8"))
    sections = (part for own in machines.values() for part in _results(own))
    return {
        root / TABLES: "\n\n".join([INTRODUCTION, *sections]) + "\n",
        root / SPEED: speed,
        root / CHART: chart(_cells(machines[sources[0].hardware]), PRECISION, sources[0].hardware),
    }


def _cells(sources: Iterable[Source]) -> list[Cell]:
    return [cell for source in sources for cell in source.cells]


def _results(sources: Sequence[Source]) -> Iterator[str]:
    yield f"## On {sources[0].hardware}"
    versions = dict.fromkeys((source.commit, *peer) for source in sources for peer in source.versions.items())
    yield markdown_table(["beside nextoken at", "peer", "version"], versions, labels=3)
    for row in TITLES:
        if own := [source for source in sources if source.row == row]:
            yield "#" + tables(_cells(own))  # a heading one level down
            for source in own:
                covered = ", ".join(grouped(source.cells, lambda cell: f"{short(cell.model)} {cell.precision}"))
                scope = f" for {covered}" if len(own) > 1 else ""
                yield f"Measured at `{source.commit}`{scope}. {source.note}".strip()
                yield "\n".join([NOT_RUN, "```sh", *source.commands, "```"])


def _headline(sources: Sequence[Source]) -> str:
    shown = headline_cells(found := _cells(sources), PRECISION)
    commits = ", ".join(dict.fromkeys(f"`{s.commit}`" for s in sources if any(cell in shown for cell in s.cells)))
    models = ", ".join(grouped(shown, lambda cell: short(cell.model)))
    by_work = grouped(shown, lambda cell: (cell.row, cell.measure))
    rows = [
        [heading, _ratios(by_work[work], LLAMA), _ratios(by_work[work], FASTEST)]
        for work, heading in WORK.items()
        if work in by_work
    ]
    parts = [f"**On {sources[0].hardware}**, at `{PRECISION}` and {commits}. Ranges are over the models: {models}."]
    parts.append(markdown_table(["Tokens a second", f"× {LLAMA}", f"× the {FASTEST}"], rows))
    by_measure = grouped((cell for cell in found if cell.precision == PRECISION), lambda cell: cell.measure)
    if errors := [cell for cell in by_measure.get("mean KL, nats", []) if LLAMA in cell.ratios]:
        parts.append(f"Its error (mean KL to float32) is {_ratios(errors, LLAMA)} times that of {LLAMA}'s Q8_0.")
    for cell in by_measure.get("first token, s", [])[:1]:
        if theirs := cell.peers.get(TRANSFORMERS):
            parts.append(
                f"From process start to first token, {short(cell.model)} takes {figure(cell.ours.median)} s "
                f"with a warm disk cache, and {figure(theirs.median)} s in {TRANSFORMERS}."
            )
    return "".join(f"\n{part}\n" for part in parts)


def _ratios(group: Sequence[Cell], peer: str) -> str:
    """The range over the models, naming those on which the peer was not run."""
    ratios = [cell.ratios[peer] for cell in group if peer in cell.ratios]
    if not ratios:
        return NO_FIGURE
    span = " to ".join(dict.fromkeys(f"{ratio:.2f}" for ratio in (min(ratios), max(ratios))))
    missing = ", ".join(short(cell.model) for cell in group if peer not in cell.ratios)
    return f"{span} (not run on {missing})" if missing else span
