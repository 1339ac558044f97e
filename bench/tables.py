"""Cells as Markdown tables."""

from collections.abc import Iterator, Sequence

from bench.cells import FASTEST, TASK, Cell, grouped
from bench.field import LLAMA, PEERS
from bench.samples import OURS, Sample
from bench.stats import markdown_table, summarise

TITLES = {
    "speed": "Prefill and plain decode, tokens a second",
    "replies": "Decode of real replies, tokens a second",
    "speculation": "Speculative decoding, on over off",
    "depth": "Long contexts, tokens a second",
    "batch": "Batches, tokens a second in all",
    "avx2": "With AVX-512 off, tokens a second",
    "neighbour": "Beside one busy process, and idle",
    "start": "Process start to first token",
    "memory": "Peak memory",
    "quality": "Quality against float32",
}
NO_FIGURE = "–"


def tables(found: Sequence[Cell]) -> str:
    by_row = grouped(found, lambda cell: cell.row)
    sections = ([f"## {title}", *_tables_of(by_row[row])] for row, title in TITLES.items() if row in by_row)
    return "\n\n".join(part for section in sections for part in section)


def _tables_of(row: list[Cell]) -> Iterator[str]:
    """The comparisons, with single tasks and shares apart; then what only nextoken has a figure for."""
    contested = {cell.measure for cell in row if cell.peers}
    compared = [cell for cell in row if cell.measure in contested]
    for group in grouped(compared, lambda cell: (cell.measure.startswith(TASK), "%" in cell.measure)).values():
        yield _comparison(group)
    alone = [cell for cell in row if cell.measure not in contested]
    if alone:
        yield _alone(alone)


def _comparison(group: list[Cell]) -> str:
    peers = [peer for peer in PEERS if any(peer in cell.peers for cell in group)]
    against = []
    if "%" not in group[0].measure:
        against = [FASTEST, *(peer for peer in peers if peer == LLAMA)] if len(peers) > 1 else peers
    if not group[0].measure.startswith(TASK):
        group = [cell for same in grouped(group, lambda cell: cell.measure).values() for cell in same]
    lines = [
        [cell.measure.removeprefix(TASK), short(cell.model), cell.precision, str(cell.ours)]
        + [str(cell.peers.get(peer, NO_FIGURE)) for peer in peers]
        + [f"{cell.ratios[peer]:.2f}" if peer in cell.ratios else NO_FIGURE for peer in against]
        for cell in group
    ]
    return markdown_table(["", "model", "precision", OURS, *peers, *(f"× {peer}" for peer in against)], lines, labels=3)


def _alone(group: list[Cell]) -> str:
    measures = list(grouped(group, lambda cell: cell.measure))
    lines = []
    for (model, precision), own in grouped(group, lambda cell: (cell.model, cell.precision)).items():
        figures = {cell.measure: str(cell.ours) for cell in own}
        lines.append([short(model), precision, *(figures.get(measure, NO_FIGURE) for measure in measures)])
    return markdown_table(["model", "precision", *measures], lines, labels=2)


def variants(samples: Sequence[Sample]) -> str:
    """Every variant of every engine over all runs: for choosing the peers' settings."""
    groups = grouped(samples, lambda s: (s.row, short(s.model), s.precision, s.measure, s.engine, s.variant))
    lines = [[*key, str(summarise([s.value for s in groups[key]]))] for key in sorted(groups)]
    return markdown_table(["row", "model", "precision", "measure", "engine", "variant", "median"], lines, labels=6)


def short(model: str) -> str:
    return model.removesuffix("-Instruct")
