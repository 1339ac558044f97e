"""A job on Ray Data, with one model to an actor. Only this process touches the files, so none need be shared."""

import logging
import pickle
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any

from nextoken.arrays import ceil_div
from nextoken.batch import rows
from nextoken.batch.job import Job
from nextoken.batch.lines import Line
from nextoken.batch.local_ray import connected
from nextoken.errors import CapacityError, NextokenError
from nextoken.loading import HEAD, load

BLOCK = 256  # the most lines in one task: enough to fill an engine's batch, and little to redo if a worker dies
PART_LINES, PART_CHARACTERS = 200_000, 64 << 20  # input is held, and run, one part at a time


class Worker:
    def __init__(self, job: Job, options: dict[str, Any]) -> None:
        self._job, self._failure = job, ""
        try:
            self._model = job.checked(load(**options))
        except NextokenError as error:  # raised here, it would reach the user inside Ray's tracebacks
            self._failure = str(error)

    def __call__(self, task: dict[str, Any]) -> dict[str, str]:
        made = [] if self._failure else rows.run(self._model, self._job, pickle.loads(task["lines"]))
        return {"rows": "\n".join(made), "failure": self._failure}


def run(job: Job, lines: Iterable[Line], address: str, workers: int | None) -> Generator[str, None, None]:
    """The rows that `rows.run` would give."""
    threads = job.load.get("threads")
    with connected(address):
        import ray

        context = ray.data.DataContext.get_current()
        context.execution_options.preserve_order = True
        context.enable_progress_bars = context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.ERROR)

        on_gpu = job.load.get("backend") == "cuda"
        workers, threads = _share(ray.cluster_resources(), workers, threads, on_gpu)
        sources = {"source": job.source, "adapter": job.load.get("adapter"), "draft": job.load.get("draft")}
        options = job.load | {name: _absolute(source) for name, source in sources.items()} | {"threads": threads}
        for part in _parts(lines):
            size = min(BLOCK, ceil_div(len(part), 4 * workers))
            tasks = [{"lines": pickle.dumps(part[start : start + size])} for start in range(0, len(part), size)]
            results = ray.data.from_items(tasks, override_num_blocks=len(tasks)).map(
                Worker,
                compute=ray.data.ActorPoolStrategy(size=min(workers, len(tasks))),
                fn_constructor_args=(job, options),
                num_cpus=threads,
                num_gpus=int(on_gpu),
            )
            try:
                for result in results.iter_rows():
                    if result["failure"]:
                        raise NextokenError(result["failure"])
                    yield from result["rows"].split("\n")
            except ray.exceptions.RayError as error:
                reason = str(error).strip().splitlines()[-1]
                raise NextokenError(f"Ray could not finish the job: {reason} The same command resumes it.") from None


def _absolute(source: str | None) -> str | None:
    """A worker has a working folder of its own. Hub ids and built-in names stay as they are."""
    if source is None or source in ("toy", HEAD) or not (path := Path(source).expanduser()).exists():
        return source
    return str(path.resolve())


def _share(resources: dict[str, float], workers: int | None, threads: int | None, on_gpu: bool) -> tuple[int, int]:
    """How many workers, and how many threads each has."""
    cores, gpus = int(resources.get("CPU", 0)), int(resources.get("GPU", 0))
    threads = threads or max(min(cores // (workers or 2), 4), 1)
    room = min(cores // threads, gpus) if on_gpu else cores // threads
    if not 0 < (workers or room) <= room:
        raise CapacityError(
            f"Ray has {cores} CPUs and {gpus} GPUs: room for {room} workers of {threads} threads. "
            "Lower --workers or --threads, or add nodes."
        )
    return workers or room, threads


def _parts(lines: Iterable[Line]) -> Iterator[list[Line]]:
    part, size = [], 0
    for line in lines:
        part.append(line)
        size += len(line.text)
        if len(part) == PART_LINES or size >= PART_CHARACTERS:
            yield part
            part, size = [], 0
    if part:
        yield part
