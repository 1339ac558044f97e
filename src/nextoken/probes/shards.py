"""Many traces as a folder of safetensors shards. docs/reference/trace-format.md is the specification."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from nextoken.arrays import Array
from nextoken.errors import NextokenError
from nextoken.probes import trace_file
from nextoken.probes.trace import Trace
from nextoken.probes.trace_file import SHARD, VERSIONS
from nextoken.probes.trace_names import is_grid
from nextoken.system.atomic import writing

SHARD_BYTES = 256 << 20
# A token's share of SHARD_BYTES beyond its values, which keeps the header far below safetensors' limit of 100 MB.
_TOKEN_BYTES = 1024

Labelled = tuple[Trace, Mapping[str, Any]]  # with more keys for its JSON


def write_shards(traces: Iterable[Labelled], folder: Path) -> Iterator[int]:
    """Yields the number of traces in each shard once that is written. All must have the same taps.

    If `traces` fails or is interrupted, those that came before are still written.
    """
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    if _shards(folder):
        raise NextokenError(f"{folder} already holds shards. Name a new folder, or remove them.")
    held: list[Labelled] = []
    size = number = 0

    def flush() -> int:
        nonlocal held, size, number
        full, held, size, number = held, [], 0, number + 1
        if full:
            _write(full, folder / f"{number - 1:06}.safetensors")
        return len(full)

    try:
        for trace, label in traces:
            held.append((trace, label))
            size += trace.nbytes + _TOKEN_BYTES * len(trace.ids) + 4 * len(json.dumps([label, list(trace)]))
            if size >= SHARD_BYTES:
                yield flush()
    finally:
        last = flush()
    if last:
        yield last


def load_traces(path: str | os.PathLike[str]) -> Iterator[Trace]:
    """The traces in a folder of shards, or in one shard, in order. Each is read when it is reached."""
    shards = _shards(Path(path)) if Path(path).is_dir() else [Path(path)]
    if not shards:
        raise NextokenError(f"{path} holds no shards. Write some with nextoken trace --prompts.")
    return (trace for shard in shards for trace in _read(shard))


def _shards(folder: Path) -> list[Path]:
    return sorted(folder.glob("[0-9]" * 6 + ".safetensors"))


def _write(held: list[Labelled], path: Path) -> None:
    runs, values = zip(*(trace_file.encoded(vars(trace)) for trace, _ in held), strict=True)
    rows = [trace.ids[trace.start :] for trace, _ in held]
    arrays: dict[str, Array] = {"ids": np.concatenate(rows, dtype=np.int64)}
    arrays["offsets"] = np.cumsum([0, *map(len, rows)], dtype=np.int64)
    arrays["logit_offsets"] = np.cumsum([0, *(len(trace.logits) for trace, _ in held)], dtype=np.int64)
    for name in values[0]:
        if is_grid(name):
            arrays |= {f"{name}.{index}": own[name] for index, own in enumerate(values)}
        else:
            arrays[name] = np.concatenate([own[name] for own in values])
    labelled = [{**label, **run} for run, (_, label) in zip(runs, held, strict=True)]
    trace_file.save(path, arrays, {"format": SHARD, "version": str(VERSIONS[SHARD]), "runs": json.dumps(labelled)})


def _read(path: Path) -> Iterator[Trace]:
    with trace_file.opened(path, SHARD) as file:
        offsets, logit_offsets = file.get_tensor("offsets").tolist(), file.get_tensor("logit_offsets").tolist()

        def part(name: str, index: int) -> Array:
            first, stop = (logit_offsets if name == "logits" else offsets)[index : index + 2]
            if is_grid(name) or first == stop:  # no slice may be empty
                return np.asarray(file.get_tensor(f"{name}.{index}" if is_grid(name) else name))
            return np.asarray(file.get_slice(name)[first:stop])

        for index, run in enumerate(json.loads(file.metadata()["runs"])):
            yield Trace(**trace_file.decoded(run, {name: part(name, index) for name in (*run["taps"], "logits")}))
