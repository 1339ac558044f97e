"""A folder as transformers saves it: config.json, safetensors files and a tokenizer."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import safetensors

from nextoken import families
from nextoken.architecture import Architecture
from nextoken.checkpoint import digests, fine_tunes
from nextoken.checkpoint.binding import bind, stored_name
from nextoken.checkpoint.experts import unstacked
from nextoken.checkpoint.files import LARGEST_JSON, File, read_config
from nextoken.checkpoint.opened import Checkpoint, check_context
from nextoken.checkpoint.pooling import Pooling, read_pooling
from nextoken.checkpoint.stored import FLOATS, Entry
from nextoken.errors import CheckpointError
from nextoken.families.family import Family
from nextoken.sampling.settings import recommended
from nextoken.text.tokenizer import Tokenizer

CONFIG, GENERATION, TOKENIZER = "config.json", "generation_config.json", "tokenizer.json"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
MOST_TENSORS = 1 << 18  # with each expert's counted apart


def open_folder(folder: Path, name: str, context: int | None) -> Checkpoint:
    family, model, tokenizer, pooling = read_settings(folder, name, context)
    entries = _tensors(weight_files(folder), family)
    if not entries:
        raise CheckpointError(f"{name} has no weights in {WEIGHTS}. {fine_tunes.why_no_weights(folder, WEIGHTS)}")
    shards = _shards(folder)  # saving into a used folder can leave the old weights beside the new
    doubled = shards and shards != weight_files(folder) and all(shard.exists() for shard in shards)
    if doubled and digests.of_tensors(_tensors(shards, family)) != digests.of_tensors(entries):
        raise CheckpointError(
            f"{name} has one set of weights in {WEIGHTS} and another in the shards that {INDEX} lists. "
            "Remove whichever of those two files is out of date."
        )
    table = entries.get(stored_name(family.tensors, "embed"))
    if table and table.shape and model.vocabulary < tokenizer.size <= table.shape[0]:
        model = replace(model, vocabulary=table.shape[0])  # tokens were added, and the config still has the old size
    sampling = recommended(read_config(folder / GENERATION).values) if (folder / GENERATION).exists() else {}
    return Checkpoint(name, *bind(model, family.tensors, entries, name), tokenizer, pooling, sampling=sampling)


def read_settings(
    folder: Path, name: str, context: int | None
) -> tuple[Family, Architecture, Tokenizer, Pooling | None]:
    """All that can be read, and refused, without the weights."""
    if not (folder / CONFIG).exists():
        raise CheckpointError(f"{name} has no {CONFIG}. {fine_tunes.why_no_config(folder)}")
    config = read_config(folder / CONFIG, context)
    if (named := config.values.get("transformers_weights")) not in (None, WEIGHTS, INDEX):
        raise config.error(
            f"transformers_weights names {named!r:.80}. Rename that file to {WEIGHTS} (an index to {INDEX}), "
            "and remove the setting"
        )
    family, model = families.recognise(config)
    check_context(model, context)

    configs = [config, families.text_settings(family, config)]
    if (folder / GENERATION).exists():
        configs.append(read_config(folder / GENERATION))

    def ids(key: str) -> list[int]:  # configs often carry placeholders such as -1, or a larger model's ids
        return [token for each in configs for token in each.ids(key) if 0 <= token < model.vocabulary]

    tokenizer = Tokenizer.from_folder(
        fine_tunes.tokenizer_folder(folder),
        start_id=next(iter(ids("bos_token_id")), None),
        end_ids=tuple(dict.fromkeys(ids("eos_token_id"))),
    )
    model, pooling = read_pooling(folder, config, model, tokenizer)
    return family, model, tokenizer, pooling


def weight_files(folder: Path) -> list[Path]:
    """The one file of weights, or the shards that the index lists."""
    return [folder / WEIGHTS] if (folder / WEIGHTS).exists() else _shards(folder)


def _shards(folder: Path) -> list[Path]:
    if not (folder / INDEX).exists():
        return []
    index = read_config(folder / INDEX)
    shards = sorted(set(map(str, index.section("weight_map").values.values())))
    for shard in shards:
        if Path(shard).name != shard or not shard.endswith(".safetensors"):
            raise index.error(f"the shard {shard!r:.80} is not a safetensors file in the same folder")
    return [folder / shard for shard in shards]


def _tensors(paths: list[Path], family: Family) -> dict[str, Entry]:
    """By their names without a prefix."""
    found: dict[str, Entry] = {}
    for count, entry in enumerate(entry for path in paths for entry in read_entries(File(path))):
        if count == MOST_TENSORS:
            raise CheckpointError(f"{entry.file.path} brings the model past the limit of {MOST_TENSORS:,} tensors.")
        first = found.setdefault(without_prefix(fine_tunes.unwrapped(entry.name), family.prefixes), entry)
        if not first.equals(entry):
            raise CheckpointError(
                f"{first.name!r:.120} in {first.file.path} and {entry.name!r:.120} in {entry.file.path} are one weight "
                "with two different values. Save the model again, to a new folder."
            )
    return found


def read_entries(file: File) -> Iterator[Entry]:
    """The library checks the header, but does not tell where tensors lie, so the header is then read for that."""
    start = 8 + int.from_bytes(file.head(8), "little")
    if start > LARGEST_JSON or file.head(9)[8:] not in (b"{", b""):
        raise file.damaged("it does not start with a safetensors header")
    if start > file.size:
        raise file.cut_off(start)
    try:
        header = json.loads(file.head(start)[8:])
        header.pop("__metadata__", None)
        end = start + max((item["data_offsets"][1] for item in header.values()), default=0)
        if end > file.size:
            raise file.cut_off(end)
        with safetensors.safe_open(file.path, "numpy"):
            pass
    except (ValueError, LookupError, TypeError, RecursionError, OSError, safetensors.SafetensorError) as error:
        raise file.damaged(f"its header cannot be read ({error})") from error
    for name, item in header.items():
        first, last = item["data_offsets"]
        encoding = FLOATS.get(item["dtype"], item["dtype"])
        yield from unstacked(Entry(file, name, start + first, last - first, tuple(item["shape"]), encoding))


def without_prefix(name: str, prefixes: tuple[str, ...]) -> str:
    return next((name.removeprefix(prefix) for prefix in prefixes if name.startswith(prefix)), name)
