"""Print the samples of `python -m bench` as tables, or publish them. With no file, rewrite the manual's figures."""

import argparse
from pathlib import Path

from bench import results
from bench.cells import cells
from bench.chart import chart
from bench.engines.process import ROOT
from bench.pages import PRECISION, RESULTS, pages
from bench.samples import read
from bench.tables import TITLES, tables, variants


def publish(new: list[results.Source], root: Path) -> None:
    """Add to the results file, and bring the pages up to date with it."""
    sources = results.updated(results.load(root / RESULTS), new)
    if not sources:
        raise results.PublishingError(f"{RESULTS} is empty: give a samples file and --publish")
    for path, text in ({root / RESULTS: results.dump(sources)} | pages(root, sources)).items():
        path.write_text(text, encoding="utf-8", newline="\n")


def main(arguments: list[str] | None = None, root: Path = ROOT) -> None:
    parser = argparse.ArgumentParser("python -m bench.report", description=__doc__)
    add = parser.add_argument
    add("files", nargs="*", type=Path, metavar="SAMPLES", help="a figure is the median of all the runs in these")
    add("--rows", nargs="+", choices=TITLES, default=list(TITLES), help="only these rows")
    add("--variants", action="store_true", help="list every variant of every engine instead")
    add("--chart", type=Path, metavar="SVG", help="also write the chart here")
    add("--precision", default=PRECISION, help=f"the precision that the chart shows ({PRECISION})")
    add("--hardware", help="the machine's name; by default the processor and threads of the runs")
    add("--publish", action="store_true", help=f"also update {RESULTS} and the manual")
    add("--version", nargs=2, action="append", default=[], metavar=("PEER", "VERSION"), help="for --publish")
    options = parser.parse_args(arguments)
    if not options.files and (options.variants or options.chart or options.publish):
        parser.error("give the samples file that python -m bench wrote")
    if options.publish and not options.hardware:
        parser.error("name the machine with --hardware, as the results do if they have it already")
    runs, samples = [], []
    for path in options.files:
        try:
            its_runs, its_samples = read(path)
        except (OSError, ValueError, TypeError) as error:
            parser.error(f"{path} is not a samples file: {error}")
        runs += its_runs
        samples += [sample for sample in its_samples if sample.row in options.rows]
    hardware = options.hardware or "; ".join(sorted({f"{r['processor']}, {r['threads']} threads" for r in runs}))
    if options.files:
        print(variants(samples) if options.variants else tables(cells(samples)))
    if options.chart:
        options.chart.write_text(chart(cells(samples), options.precision, hardware), encoding="utf-8")
    if options.publish or not options.files:
        try:
            publish(results.summarise_runs(runs, samples, hardware, dict(options.version)), root)
        except results.PublishingError as error:
            parser.error(str(error))


if __name__ == "__main__":
    main()
