"""`nextoken trace --prompts`: trace each line of a JSON Lines file, into safetensors shards."""

from collections import deque
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from nextoken.batch.lines import count_lines, parse, read_lines
from nextoken.cli.options.model import ModelOptions
from nextoken.cli.options.text import TextOptions
from nextoken.cli.rendering.terminal import note, progress
from nextoken.errors import NextokenError, OptionError, PromptError
from nextoken.model import Model
from nextoken.probes.shards import Labelled, write_shards

_FIELDS = ("prompt", "text", "messages")
_SHOWN = 10  # lines whose faults are printed


def trace_prompts(
    path: Path, folder: Path, source: TextOptions, loader: ModelOptions, taps: list[str], **options: Any
) -> None:
    """A line that cannot be traced is reported and left out, and the command then fails once the others are saved."""
    total, lines = count_lines(path), read_lines(path)
    if (first := next(lines, None)) is None:
        raise PromptError(f'{path} has no lines. Give one such as {{"text": "…"}} for each prompt.')
    model, labels, faults = loader.load(), deque[dict[str, Any]](), 0

    def prompts() -> Iterator[list[int]]:
        nonlocal faults
        for line in chain([first], lines):
            try:
                custom_id, fields = parse(line.text)
                ids = _ids(model, source, fields)
            except (OptionError, PromptError) as error:
                if (faults := faults + 1) <= _SHOWN:
                    note(f"Line {line.number}: {error}")
            else:
                labels.append({"line": line.number, "custom_id": custom_id})
                yield ids

    def labelled() -> Iterator[Labelled]:
        with progress() as report:
            for count, trace in enumerate(traces, 1):
                yield trace, labels.popleft()
                if total and count * 100 // total > (count - 1) * 100 // total:
                    report("Tracing", count + faults, total)

    traces = model.trace_many(prompts(), taps, **options)
    sizes = list(write_shards(labelled(), folder))
    note(f"Saved {sum(sizes):,} traces to {folder}, in {len(sizes):,} shard{'s' * (len(sizes) != 1)}.")
    if faults:
        raise NextokenError(
            f"{faults:,} of {faults + sum(sizes):,} lines were left out. Mend them, and trace them again."
        )


def _ids(model: Model, source: TextOptions, fields: dict[str, Any]) -> list[int]:
    if len(names := [name for name in _FIELDS if name in fields]) != 1:
        raise PromptError(f"A line needs one of {', '.join(_FIELDS)}. This one has {', '.join(fields) or 'none':.80}.")
    if names == ["messages"]:
        return model.request.prompt(model.chat_prompt(fields["messages"], **source.template_arguments()))
    given = fields[names[0]]
    return model.request.prompt(source.prompt(model, given) if isinstance(given, str) else given)
