"""A GGUF file: settings, tokenizer and weights in one."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from nextoken.architecture import Architecture
from nextoken.checkpoint import gguf_names
from nextoken.checkpoint.binding import bind, floats
from nextoken.checkpoint.files import File
from nextoken.checkpoint.folder import MOST_TENSORS
from nextoken.checkpoint.gguf import settings
from nextoken.checkpoint.gguf.header import read_header
from nextoken.checkpoint.gguf.vocabulary import read_tokenizer
from nextoken.checkpoint.opened import Checkpoint, check_context
from nextoken.checkpoint.stored import FLOATS, Encoding, Entry
from nextoken.families.config import Config
from nextoken.families.family import TensorTable
from nextoken.families.qwen_moe import MOST_EXPERTS
from nextoken.text.tokenizer import Tokenizer


def open_gguf(path: Path, name: str, context: int | None) -> Checkpoint:
    files = [File(path.with_name(part)) for part in gguf_names.parts(path.name)]
    model, table, entries, tokenizer = read_parts(files, context)
    model, plan, weights = bind(model, table, entries, name, spares=False)
    checkpoint = Checkpoint(name, model, plan, weights, tokenizer)
    _report_widening(name, entries)
    return checkpoint


def read_parts(
    files: Sequence[File], context: int | None = None
) -> tuple[Architecture, TensorTable, dict[str, Entry], Tokenizer]:
    """All that a model's files say, short of its weights."""
    headers = [read_header(file) for file in files]
    metadata = Config(headers[0][0], str(files[0].path), context)
    if metadata.count("split.count", 1, least=0) > len(files):
        raise metadata.error("this is one part of a model. Keep its parts together, named NAME-00001-of-0000N.gguf")
    entries: dict[str, Entry] = {}
    for entry in (entry for _, listed in headers for stack in listed for entry in _unstacked(stack)):
        if entries.setdefault(entry.name, entry) is not entry:
            raise entry.file.damaged(f"the tensor {entry.name!r:.80} appears twice")
        if len(entries) > MOST_TENSORS:
            raise entry.file.damaged(f"with its experts it has more than {MOST_TENSORS:,} tensors, which is the limit")

    model, table = settings.recognise(metadata, entries)
    check_context(model, context)
    if factors := entries.pop("rope_freqs.weight", None):
        model = settings.with_rope_factors(model, floats(factors), metadata)
    return model, table, entries, read_tokenizer(metadata)


def _unstacked(entry: Entry) -> list[Entry]:
    """A layer's experts share one tensor, [experts, outputs, inputs]. Each is read as if it were stored alone."""
    if not entry.name.endswith("_exps.weight") or len(entry.shape) != 3:
        return [entry]
    count, stem = entry.shape[0], entry.name.removesuffix(".weight")
    if count > MOST_EXPERTS:
        raise entry.file.damaged(f"tensor {entry.name!r:.80} has {count:,} experts, and the limit is {MOST_EXPERTS:,}")
    one = replace(entry, size=entry.size // count, shape=entry.shape[1:])
    return [replace(one, name=f"{stem}.{n}.weight", offset=entry.offset + n * one.size) for n in range(count)]


def _report_widening(name: str, entries: dict[str, Entry]) -> None:
    encodings = {entry.encoding for entry in entries.values() if isinstance(entry.encoding, Encoding)}
    if widened := sorted(each.name for each in encodings - set(FLOATS.values()) if each.stored == "float32"):
        logging.getLogger("nextoken").warning(
            "%s: its %s tensors are widened to float32, which takes more memory and time. "
            "Q8_0, Q6_K, Q5_K_M, Q4_K_M and Q4_0 files run as they are stored.",
            name,
            " and ".join(widened),
        )
