"""The headline comparison as an SVG bar chart: a panel for each kind of work and model."""

from collections.abc import Iterator, Sequence
from html import escape

from bench.cells import FASTEST, MEAN_OF_TASKS, Cell, grouped
from bench.field import PEERS
from bench.samples import OURS
from bench.stats import figure
from bench.tables import short

WORK = {  # (row, measure): heading
    ("speed", "prefill"): "Prefill",
    ("speed", "decode"): "Plain decode",
    ("replies", MEAN_OF_TASKS): "Real replies",
    ("depth", "decode after 4,096 tokens"): "Decode after 4,096 tokens",
    ("batch", "decode of 16 sequences"): "16 sequences at once",
}
MARGIN, LABELS, PANEL, LONGEST_BAR, LINE = 16, 100, 250, 132, 19
INK, ACCENT, MUTED = "#1f2328", "#0b63ce", "#a5aeb8"


def headline_cells(found: Sequence[Cell], precision: str) -> list[Cell]:
    """Only models that have several of the kinds of work are shown, unless none has."""
    shown = [cell for cell in found if cell.precision == precision and (cell.row, cell.measure) in WORK and cell.ratios]
    rows_of = {model: {cell.row for cell in own} for model, own in grouped(shown, lambda cell: cell.model).items()}
    models = [model for model, rows in rows_of.items() if len(rows) > 1] or list(rows_of)
    return [cell for cell in shown if cell.model in models]


def chart(found: Sequence[Cell], precision: str, caption: str) -> str:
    shown = headline_cells(found, precision)
    models = list(grouped(shown, lambda cell: cell.model))
    left = {model: MARGIN + LABELS + PANEL * column for column, model in enumerate(models)}
    title = f"Tokens a second at {precision} (× the fastest peer). {caption}"
    parts = [_text(MARGIN, 24, title), *(_text(x, 52, short(model), bold=True) for model, x in left.items())]
    y = 58
    for work, heading in WORK.items():
        panels = [cell for cell in shown if (cell.row, cell.measure) == work]
        if not panels:
            continue
        engines = [OURS, *(peer for peer in PEERS if any(peer in cell.peers for cell in panels))]
        parts.append(_text(MARGIN, y + LINE, heading, bold=True))
        y += 2 * LINE
        parts += [_text(MARGIN, y + LINE * line, engine) for line, engine in enumerate(engines)]
        for cell in panels:
            parts += _bars(cell, engines, left[cell.model], y)
        y += LINE * len(engines) - 8
    width, height = 2 * MARGIN + LABELS + PANEL * max(len(models), 2), y + MARGIN
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" role="img" '
        f'font-family="system-ui, sans-serif" font-size="13" fill="{INK}">\n<title>{escape(title)}</title>\n'
        f'<rect width="{width}" height="{height}" rx="6" fill="#fff"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )


def _bars(cell: Cell, engines: list[str], x: float, y: float) -> Iterator[str]:
    """Each panel has its own scale, from zero."""
    rates = {engine: summary.median for engine, summary in ({OURS: cell.ours} | cell.peers).items()}
    for line, engine in enumerate(engines):
        if engine in rates:
            ours, baseline = engine == OURS, y + LINE * line
            length, colour = LONGEST_BAR * rates[engine] / max(rates.values()), ACCENT if ours else MUTED
            label = figure(rates[engine]) + (f" ({cell.ratios[FASTEST]:.2f}×)" if ours else "")
            yield f'<rect x="{x}" y="{baseline - 11}" width="{length:.1f}" height="13" fill="{colour}"/>'
            yield _text(x + length + 5, baseline, label, bold=ours)


def _text(x: float, y: float, words: str, bold: bool = False) -> str:
    weight = ' font-weight="600"' if bold else ""
    return f'<text x="{x:.1f}" y="{y}"{weight}>{escape(words)}</text>'
