"""Damaged checkpoints, opened and run in a process whose memory and processor time are capped.

`python fuzzing.py KIND SOURCE SCRATCH FIRST_SEED COUNT [BACKEND]` prints each seed before it tries it, then how many
ran. Anything but a reply or one of nextoken's errors ends the process.
"""

import functools
import json
import random
import resource
import shutil
import signal
import struct
import sys
from pathlib import Path

import gguf
import numpy as np

import nextoken
from nextoken.chat.prompt import encode_chat

MEMORY, SECONDS = 3 << 30, 10  # of data, and of processor time for one case
WHOLES = [0, 1, 2, 3, 7, 64, 255, 1024, 4096, 65_536, 2**24, 2**31 - 1, 2**31, 2**32 - 1, 2**63, 2**64 - 1]
FLOATS = [0.0, -1.0, 0.5, 1.5, 1e-37, 1e-300, 1e37, float("inf"), float("nan")]
TEXTS = ["", " ", "a b c", "\0", "\ud800", "é", "<s>", "yarn", "linear", "llama", "(a*)*b", "a" * 100_000]
VALUES = [*WHOLES, *FLOATS, *TEXTS, -1, None, True, False, [], {}, [0], [[]], ["a"], {"type": "Sequence"}]

_reader = functools.cache(gguf.GGUFReader)


def damage_gguf(source, scratch, chance):
    """Overwrite whole fields: lengths, types, numbers, axes and offsets. Now and then, any byte."""
    data, reader = bytearray(source.read_bytes()), _reader(source)
    fields = [*reader.fields.values(), *(tensor.field for tensor in reader.tensors[:6])]
    for _ in range(chance.choice([1, 1, 2, 4])):
        field = chance.choice(fields)
        index = chance.choice([len(field.parts) - 1, chance.randrange(len(field.parts))])
        part, at = field.parts[index], field.offset + sum(part.nbytes for part in field.parts[:index])
        if part.dtype == np.float32:
            new = struct.pack("<f", chance.choice(FLOATS))
        elif part.itemsize > 1:
            new = chance.choice(WHOLES).to_bytes(8, "little")[: part.itemsize]
        else:
            new = bytes([chance.choice([0, 1, 32, 97, 255])])
        at += chance.randrange(max(part.size, 1)) * part.itemsize
        data[at : at + len(new)] = new
    if chance.random() < 0.2:
        data[chance.randrange(reader.data_offset)] = chance.randrange(256)
    (scratch / "model.gguf").write_bytes(data)
    return scratch / "model.gguf"


def damage_folder(source, scratch, chance):
    """Replace or remove values anywhere in one JSON file."""
    folder = shutil.copytree(source, scratch / "model", dirs_exist_ok=True)
    path = chance.choice(sorted(folder.glob("*.json")))
    values = json.loads(path.read_text())
    for _ in range(chance.choice([1, 1, 2, 3])):
        inner = values
        while inner:
            outer, key = inner, chance.choice(list(inner) if isinstance(inner, dict) else range(len(inner)))
            inner = outer[key] if isinstance(outer[key], dict | list) and chance.random() < 0.9 else None
        alike = [value for value in VALUES if type(value) is type(outer[key])]
        outer[key] = json.loads(json.dumps(chance.choice(alike if alike and chance.random() < 0.7 else VALUES)))
        if chance.random() < 0.1:
            del outer[key]
    path.write_text(json.dumps(values))
    return folder


def runs(source, backend):
    try:
        model = nextoken.load(source, backend=backend, threads=1, cache_bytes=64 << 20)
        model.generate("the é <s>", max_tokens=2, seed=0)
        if model.tokenizer.chat_template:
            encode_chat(model.tokenizer, [{"role": "user", "content": "the </s>"}])
    except nextoken.NextokenError:
        return False
    return True


def main(kind, source, scratch, first, count, backend="reference"):
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    damage, ran = {"gguf": damage_gguf, "folder": damage_folder}[kind], 0
    for seed in range(int(first), int(first) + int(count)):
        print("seed", seed, flush=True)
        signal.setitimer(signal.ITIMER_PROF, SECONDS)
        ran += runs(damage(Path(source), Path(scratch), random.Random(seed)), backend)
    print(ran)


if __name__ == "__main__":
    main(*sys.argv[1:])
