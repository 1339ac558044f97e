"""Find a model, check it, and hand over its weights unread. Nothing in a checkpoint is ever run."""

import os
from pathlib import Path

from nextoken.checkpoint.folder import open_folder
from nextoken.checkpoint.opened import Checkpoint, check_context
from nextoken.errors import CheckpointError
from nextoken.families import toy
from nextoken.graph.weights import Tensor, Weights
from nextoken.text.tokenizer import Tokenizer
from nextoken.transformer import forward

__all__ = ["Checkpoint", "open_checkpoint"]

_SOURCES = "Give a hub id (owner/name or owner/name:QUANT), a model's folder, a .gguf file, or toy."


def open_checkpoint(source: str | os.PathLike[str], context: int | None = None) -> Checkpoint:
    """`source` is "toy", a folder, a GGUF file or a hub id.

    A `context` above the model's own is refused before any weights are fetched. It also chooses between LongRoPE's two
    sets of factors; applying the limit is left to the caller.
    """
    if source == "toy":
        check_context(toy.ARCHITECTURE, context)
        return _open_toy()
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise CheckpointError(f"{source!r} does not name a model. {_SOURCES}")
    name = os.fspath(source)
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        return open_folder(path, name, context)
    if os.path.isfile(path):
        return _open_gguf(path, name, context)

    from nextoken.checkpoint.hub import Repository

    repository = Repository.parse(source) if isinstance(source, str) else None
    if repository is None or repository.id.endswith((".gguf", ".safetensors")):
        raise CheckpointError(f"There is no file or folder {name}. {_SOURCES}")
    if repository.quant:
        return _open_gguf(repository.gguf_file(repository.quant, context), name, context)
    return open_folder(repository.folder(context), name, context)


def _open_gguf(path: Path, name: str, context: int | None) -> Checkpoint:
    from nextoken.checkpoint.gguf import open_gguf

    return open_gguf(path, name, context)


def _open_toy() -> Checkpoint:
    weights = Weights({name: Tensor.holding(array) for name, array in toy.weights().items()})
    tokenizer = Tokenizer.from_words(toy.WORDS, toy.END)
    return Checkpoint("toy", toy.ARCHITECTURE, forward(toy.ARCHITECTURE), weights, tokenizer)
