"""A GGUF file: settings, tokenizer and weights in one."""

import logging
from collections.abc import Sequence
from pathlib import Path

from nextoken.architecture import Architecture
from nextoken.checkpoint import gguf_names
from nextoken.checkpoint.binding import bind
from nextoken.checkpoint.files import File
from nextoken.checkpoint.folder import MOST_TENSORS
from nextoken.checkpoint.gguf import settings, tensors
from nextoken.checkpoint.gguf.header import read_header
from nextoken.checkpoint.gguf.vocabulary import read_tokenizer
from nextoken.checkpoint.opened import Checkpoint, check_context
from nextoken.checkpoint.stored import FLOATS, Encoding, Entry
from nextoken.families.config import Config
from nextoken.families.family import TensorTable
from nextoken.text.tokenizer import Tokenizer


def open_gguf(path: Path, name: str, context: int | None) -> Checkpoint:
    files = [File(path.with_name(part)) for part in gguf_names.parts(path.name)]
    model, table, entries, tokenizer, sampling = read_parts(files, context)
    model, plan, weights = bind(model, table, entries, name, spares=False)
    checkpoint = Checkpoint(name, model, plan, weights, tokenizer, sampling=sampling)
    _report_widening(name, entries)
    return checkpoint


def read_parts(
    files: Sequence[File], context: int | None = None
) -> tuple[Architecture, TensorTable, dict[str, Entry], Tokenizer, dict[str, float]]:
    """All that a model's files say, short of its weights."""
    headers = [read_header(file) for file in files]
    metadata = Config(headers[0][0], str(files[0].path), context)
    if metadata.count("split.count", 1, least=0) > len(files):
        raise metadata.error("this is one part of a model. Keep its parts together, named NAME-00001-of-0000N.gguf")
    entries: dict[str, Entry] = {}
    for entry in (entry for _, listed in headers for stack in listed for entry in tensors.as_original(stack)):
        if entries.setdefault(entry.name, entry) is not entry:
            raise entry.file.damaged(f"the tensor {entry.name!r:.80} appears twice")
        if len(entries) > MOST_TENSORS:
            raise entry.file.damaged(f"with its experts it has more than {MOST_TENSORS:,} tensors, which is the limit")

    model, table = settings.recognise(metadata, entries)
    check_context(model, context)
    return model, table, entries, read_tokenizer(metadata), settings.sampling(metadata)


def _report_widening(name: str, entries: dict[str, Entry]) -> None:
    encodings = {entry.encoding for entry in entries.values() if isinstance(entry.encoding, Encoding)}
    if widened := sorted(each.name for each in encodings if each.name not in FLOATS and each.stored == "float32"):
        logging.getLogger("nextoken").warning(
            "%s: its %s tensors are widened to float32, which takes more memory and time. "
            "Files whose type starts with Q or IQ run on integer kernels.",
            name,
            " and ".join(widened),
        )
