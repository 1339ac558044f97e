"""Time nextoken beside other engines, in turns, on the same model and threads. See docs/internals/benchmarks.md."""

import argparse
import os
import signal
import sys
import time
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import platformdirs

from bench.cells import cells
from bench.field import IK, LLAMA, OPENVINO, TRANSFORMERS, Field
from bench.rows import ROWS
from bench.samples import FORMATS, HEADED, PEER_FORMAT, Log, peer_format
from bench.subject import Subject, UnavailableError
from bench.tables import tables


def existing(text: str) -> Path:
    if not Path(text).exists():
        raise argparse.ArgumentTypeError(f"{text} does not exist")
    return Path(text).absolute()


def programs(text: str) -> Path:
    """A build's `bin` folder, given as itself or as any program in it."""
    path = existing(text)
    return path if path.is_dir() else path.parent


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m bench",
        description=__doc__,
        fromfile_prefix_chars="@",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument_group("what to run").add_argument
    add("--rows", nargs="+", choices=ROWS, default=["speed"], help="kinds of work")
    add("--models", nargs="+", default=["135M"], help="hub ids, folders or SmolLM2-Instruct sizes")
    precisions = [*PEER_FORMAT, *(precision + HEADED for precision in PEER_FORMAT), *FORMATS]
    add("--precisions", nargs="+", choices=precisions, default=["q8"], help="a GGUF type runs that file")
    add("--draft", metavar="MODEL", help="a smaller model that drafts in the rows replies, speculation and memory")
    add("--skip", nargs="+", default=[], metavar="PATTERN", help="leave out 'ROW MODEL ENGINE PRECISION VARIANT'")
    add("--threads", type=positive, default=os.cpu_count(), help="for every engine")
    add("--out", type=Path, default=Path("bench-results.jsonl"), help="samples are appended here")

    add = parser.add_argument_group("peers (each runs only if given) and inputs").add_argument
    add("--llama", type=programs, metavar="BIN", help="llama.cpp: its bin folder, or llama-bench in it")
    add("--llama-avx2", type=programs, metavar="BIN", help="llama.cpp built for AVX2 alone, for the row avx2")
    add("--ik", type=programs, metavar="BIN", help="ik_llama.cpp")
    add("--openvino", type=existing, metavar="PYTHON", help="a Python that has openvino-genai")
    add("--transformers", type=existing, metavar="PYTHON", help="a Python that has transformers and torch")
    add("--settings", type=existing, default=Path(__file__).with_name("peers.toml"), help="the peers' settings")
    add("--gguf", type=existing, nargs="+", default=[], metavar="FOLDER", help="where MODEL-TYPE.gguf files are")
    add("--prompts", type=existing, help="JSON Lines with the keys task and prompt")
    add("--text", type=existing, help="running text; by default the summarization prompts")
    add("--baselines", type=Path, default=platformdirs.user_cache_path("nextoken-bench"), help="of the row quality")

    add = parser.add_argument_group("how much").add_argument
    add("--rounds", type=positive, default=5, help="turns of each engine")
    add("--prompt-tokens", type=positive, default=512, help="length of a prefill")
    add("--new-tokens", type=positive, default=64, help="length of a plain decode")
    add("--per-task", type=positive, default=8, help="prompts of each task")
    add("--reply-tokens", type=positive, default=128, help="longest real reply")
    add("--depths", type=positive, nargs="+", default=[2048, 4096], help="context lengths of the row depth")
    add("--sequences", type=positive, default=16, help="size of a batch")
    add("--chunks", type=positive, default=8, help="pieces of 512 tokens in the row quality")
    add("--score-tokens", type=int, default=8192, help="length scored in the row memory; 0 for none")

    options = parser.parse_args(arguments)
    paths = {LLAMA: options.llama, IK: options.ik, OPENVINO: options.openvino, TRANSFORMERS: options.transformers}
    options.peers = {peer: path for peer, path in paths.items() if path}
    return options


def run(options: argparse.Namespace, log: Log) -> list[str]:
    """Every row on every model and format. Returns what failed."""
    by_format = defaultdict(list)
    for precision in options.precisions:
        by_format[peer_format(precision)].append(precision)
    failures = []
    for source in options.models:
        subject = Subject(source, options.gguf)
        for kind, precisions in by_format.items():
            with closing(Field(options, log, subject, kind, precisions)) as field:
                for row in options.rows:
                    field.row, began = row, time.perf_counter()
                    try:
                        ROWS[row](field)
                    except UnavailableError as error:
                        field.fail(kind, error)
                    field.stop_servers()
                    print(f"{row} {subject.name} {kind} took {time.perf_counter() - began:.0f} s\n", file=sys.stderr)
                failures += field.failures
    return failures


def main() -> None:
    options = parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that suspended engines are always ended
    log = Log(options.out, options.threads)
    try:
        failures = run(options, log)
    except KeyboardInterrupt:
        failures = ["the rest: interrupted"]
    print(tables(cells(log.samples)))
    if failures:
        sys.exit("Not measured:\n  " + "\n  ".join(failures))


if __name__ == "__main__":
    main()
