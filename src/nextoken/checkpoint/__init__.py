"""Find a model, check it, and hand over its weights unread. Nothing in a checkpoint is ever run."""

import os
from pathlib import Path

from nextoken.checkpoint.folder import open_folder, weight_files
from nextoken.checkpoint.lora_config import ADAPTER
from nextoken.checkpoint.opened import Checkpoint, check_context
from nextoken.errors import CheckpointError, OptionError
from nextoken.families import toy
from nextoken.graph.weights import Tensor, Weights
from nextoken.text.tokenizer import Tokenizer
from nextoken.transformer import forward

__all__ = ["Checkpoint", "open_checkpoint"]

Source = str | os.PathLike[str]

_SOURCES = "Give a hub id (owner/name or owner/name:QUANT), a model's folder, a .gguf file, or toy."


def open_checkpoint(source: Source, context: int | None = None, adapter: Source | None = None) -> Checkpoint:
    """`source` is "toy", a folder, a GGUF file or a hub id. It may be a LoRA adapter, or `adapter` may name one.

    A `context` above the model's own is refused before any weights are fetched. It also chooses between LongRoPE's two
    sets of factors; applying the limit is left to the caller.
    """
    if adapter is None:
        path = _locate(source, context)
        if not path or not (path / ADAPTER).exists():
            return _open_model(path, os.fspath(source), context)

    from nextoken.checkpoint.adapter import AdapterFolder

    if adapter is None:
        assert path
        lora = AdapterFolder(path, name := os.fspath(source))
        if not weight_files(path):
            source, path = _locate_base(lora.name, lora.config.base, context)
    else:
        lora = AdapterFolder(_locate_adapter(adapter), os.fspath(adapter))
        path = _locate(source, context)
        name = f"{os.fspath(source)}+{lora.name}"
    if path and (path / ADAPTER).exists() and not path.samefile(lora.folder):
        raise CheckpointError(f"{source} has an adapter of its own, so {lora.name} cannot go on it. Merge that first.")
    return lora.apply(_open_model(path, os.fspath(source), context), name, converted=bool(path and path.is_file()))


def _locate(source: Source, context: int | None) -> Path | None:
    """The folder or the GGUF file, downloaded if need be. The toy has neither."""
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise CheckpointError(f"{source!r} does not name a model. {_SOURCES}")
    if source == "toy":
        return None
    name = os.fspath(source)
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path) or os.path.isfile(path):
        return path

    from nextoken.checkpoint.hub import Repository

    repository = Repository.parse(source) if isinstance(source, str) else None
    if repository is None or repository.id.endswith((".gguf", ".safetensors")):
        raise CheckpointError(f"There is no file or folder {name}. {_SOURCES}")
    return repository.gguf_file(repository.quant, context) if repository.quant else repository.folder(context)


def _locate_adapter(adapter: Source) -> Path:
    path = _locate(adapter, None)
    if not path or not path.is_dir():
        raise OptionError(f"adapter is the folder or hub id that peft saved, and {adapter} is neither.", "adapter")
    return path


def _locate_base(name: str, base: str | None, context: int | None) -> tuple[str, Path | None]:
    cure = f"Give the base model as the source, and {name} as the adapter."
    if base is None:
        raise CheckpointError(f"The adapter {name} does not name its base model. {cure}")
    try:
        return base, _locate(base, context)
    except CheckpointError as error:
        raise CheckpointError(f"The base model of the adapter {name} cannot be used. {error} {cure}") from error


def _open_model(path: Path | None, name: str, context: int | None) -> Checkpoint:
    if path is None:
        check_context(toy.ARCHITECTURE, context)
        return _open_toy()
    return open_folder(path, name, context) if path.is_dir() else _open_gguf(path, name, context)


def _open_gguf(path: Path, name: str, context: int | None) -> Checkpoint:
    from nextoken.checkpoint.gguf import open_gguf

    return open_gguf(path, name, context)


def _open_toy() -> Checkpoint:
    weights = Weights({name: Tensor.holding(array) for name, array in toy.weights().items()})
    tokenizer = Tokenizer.from_words(toy.WORDS, toy.END)
    return Checkpoint("toy", toy.ARCHITECTURE, forward(toy.ARCHITECTURE), weights, tokenizer)
