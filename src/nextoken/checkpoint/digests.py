"""Digests of what a model is made of. Users' files keep them, so one must not change unless the model does."""

import json
import time
from collections.abc import Mapping
from dataclasses import fields, is_dataclass

import numpy as np
import xxhash

from nextoken.checkpoint.stored import Entry
from nextoken.system import disk_cache
from nextoken.text.tokenizer import Tokenizer

SETTLED = 3.0  # seconds; file systems count time in steps of up to two, and a change within a step leaves no mark


def digest(*parts: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(_plain(parts), sort_keys=True).encode())


def of_tensors(entries: Mapping[str, Entry]) -> str:
    """By their names, types and bytes, however they are spread over files.

    Reading them all is slow, so the disk cache remembers the result for as long as the files show no change.
    """
    began = time.time()
    stamps = {file: file.stamp() for file in dict.fromkeys(entry.file for entry in entries.values())}
    places = [(name, entry.offset, entry.size) for name, entry in entries.items()]
    record = disk_cache.path("digests", "tensors", list(stamps.values()), places)
    if remembered := disk_cache.read(record):
        return remembered.hex()
    hasher = xxhash.xxh3_128()
    for name, entry in sorted(entries.items()):
        encoding = entry.encoding if isinstance(entry.encoding, str) else entry.encoding.name
        hasher.update(f"{name} {encoding} {entry.size}\n".encode())
        for piece in entry.pieces():
            hasher.update(piece.data)
    if all(0 < stamp.changed < began - SETTLED for stamp in stamps.values()):
        disk_cache.write(record, [hasher.digest()])
    return hasher.hexdigest()


def of_tokenizer(tokenizer: Tokenizer) -> str:
    templates = tokenizer.chat_template, tokenizer.tool_template, tokenizer.special_tokens
    return digest(tokenizer.inner.to_str(), tokenizer.start_id, sorted(tokenizer.end_ids), templates)


def _plain(value: object) -> object:
    """Fields at their defaults are left out, so that adding a field changes no digest."""
    if is_dataclass(value):
        settings = ((field, getattr(value, field.name)) for field in fields(value))
        return {field.name: _plain(setting) for field, setting in settings if setting != field.default}
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    # Models run in float32, and machines may differ in the last bit of a float64 power or logarithm.
    return float(np.float32(value)) if isinstance(value, float) else value
