"""`nextoken batch`: answer each line of a JSON Lines file, here or on Ray."""

import re
import sys
import time
from contextlib import closing
from itertools import chain, pairwise
from pathlib import Path
from typing import Annotated

import typer

from nextoken.cli.options.flags import option
from nextoken.cli.options.model import ModelOptions
from nextoken.cli.options.reply import StoppingOptions
from nextoken.cli.options.retrieval import Truncate
from nextoken.cli.options.sampling import SamplingOptions
from nextoken.cli.rendering.terminal import note, progress
from nextoken.errors import NextokenError, OptionError


def batch(
    source: Annotated[Path, typer.Argument(help="JSON Lines, or - for standard input.", metavar="IN")],
    target: Annotated[Path, typer.Argument(help="Gets a row for each line. The job resumes from it.", metavar="OUT")],
    loader: ModelOptions,
    stopping: StoppingOptions,
    sampling: SamplingOptions,
    truncate: Truncate = False,
    name: Annotated[str | None, option("Model", "The model's name in OpenAI's form. Default: as given to -m.")] = None,
    ray: Annotated[
        str | None, option("Ray", "Run on Ray: at auto or HOST:PORT, or else on a new local one.", metavar="[ADDRESS]")
    ] = None,
    workers: Annotated[int | None, option("Ray", "Copies of the model. Default: as many as fit.")] = None,
) -> None:
    """Answer each line of a file: OpenAI's batch format, {"prompt": ...}, {"messages": ...}, {"input": ...} to embed,
    or {"query": ..., "documents": [...]} to rerank.

    The sampling and stopping options are defaults for prompt and messages, and --truncate for input and query.
    """
    from nextoken.batch import cluster, output, rows
    from nextoken.batch.job import Job
    from nextoken.batch.lines import count_lines, mark_repeats, read_lines
    from nextoken.engine.checks import whole_number
    from nextoken.text.detokenizer import check_stops

    if workers is not None and whole_number("workers", workers, 1) and ray is None:
        raise OptionError("--workers is for Ray. Add --ray.")
    whole_number("max_tokens", stopping.max_tokens or 0, 0)
    check_stops(stopping.keywords()["stop"])
    total, started = count_lines(source), time.perf_counter()
    job = Job(
        loader.model, loader.keywords(), stopping.keywords() | sampling.keywords(), name, truncate=truncate
    ).pinned()
    with output.opened(target, job) as out:
        lines = out.resume(mark_repeats(read_lines(source)))
        if first := next(lines, None):
            lines = chain([first], lines)
            made = cluster.run(job, lines, ray, workers) if ray else rows.run(job.checked(loader.load()), job, lines)
            with closing(made), progress() as report:
                shown = started
                for row in made:
                    out.write(row)
                    if (now := time.perf_counter()) - shown > (0.1 if sys.stderr.isatty() else 10):
                        shown = now
                        report(f"{out.rows:,}{f' of {total:,}' if total else ''} rows", out.rows, total or 0)
    resumed = f" ({out.kept:,} were there already)" if out.kept else ""
    seconds = time.perf_counter() - started
    note(f"{out.rows:,} rows in {target}{resumed}, {out.errors:,} with errors; {seconds:.1f} s")
    if line := out.repeated:
        note(f"Lines {line.repeats} and {line.number} have the same custom_id. The rows that were there are kept.")
    for code, message in out.first_errors.items():
        if code in (rows.CAPACITY, rows.INTERNAL) or out.errors == out.rows:
            raise NextokenError(f"{message} Running the job again tries the rows that failed, and keeps the others.")


def _respell(words: list[str]) -> list[str]:
    """typer has no option whose value may be left out, so a --ray with no address after it is given one."""
    return [
        "--ray=local" if word == "--ray" and not re.fullmatch(r"auto|local|[^-].*:\d+", after) else word
        for word, after in pairwise([*words, ""])
    ]


batch.respell = _respell  # type: ignore[attr-defined]
