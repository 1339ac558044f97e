"""Render a results file of `python -m bench` as Markdown tables, and as an SVG chart."""

import argparse
from pathlib import Path

from bench.cells import cells
from bench.chart import chart
from bench.samples import read
from bench.tables import TITLES, tables, variants


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.report", description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--rows", nargs="+", choices=TITLES, default=list(TITLES), help="only these rows")
    parser.add_argument("--variants", action="store_true", help="list every variant of every engine instead")
    parser.add_argument("--chart", type=Path, metavar="SVG", help="also write the chart here")
    parser.add_argument("--precision", default="q8", help="the precision that the chart shows (q8)")
    parser.add_argument("--hardware", help="the chart's caption; by default the processor and threads of the runs")
    options = parser.parse_args()
    try:
        runs, samples = read(options.results)
    except (OSError, ValueError, TypeError) as error:
        parser.error(f"{options.results} is not a results file: {error}")
    samples = [sample for sample in samples if sample.row in options.rows]
    print(variants(samples) if options.variants else tables(samples))
    if options.chart:
        hardware = options.hardware or "; ".join(sorted({f"{r['processor']}, {r['threads']} threads" for r in runs}))
        options.chart.write_text(chart(cells(samples), options.precision, hardware), encoding="utf-8")


if __name__ == "__main__":
    main()
