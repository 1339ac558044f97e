"""`nextoken embed`: turn texts into vectors."""

from pathlib import Path
from typing import Annotated

import numpy as np

from nextoken.cli.options.flags import Json, option
from nextoken.cli.options.retrieval import EmbedderOptions, TextList, Truncate
from nextoken.cli.rendering.terminal import note, print_json, write
from nextoken.system.atomic import replacing


def embed(
    source: TextList,
    loader: EmbedderOptions,
    truncate: Truncate = False,
    prompt_name: Annotated[
        str | None, option("Text", "One of the model's own prompts, such as query.", metavar="NAME")
    ] = None,
    save: Annotated[Path | None, option("Output", "Write a NumPy .npy file instead.", metavar="FILE")] = None,
    json: Json = False,
) -> None:
    """Turn each text into a vector, and print a line of numbers for each."""
    texts = source.read()
    if save is None:
        vectors = loader.load().embed(texts, truncate, prompt_name=prompt_name)
    else:  # opened first, so that a wrong path fails before the work
        with replacing(save) as partial, partial.open("wb") as file:
            np.save(file, vectors := loader.load().embed(texts, truncate, prompt_name=prompt_name))
        note(f"{len(vectors):,} vectors of {vectors.shape[1]} numbers are in {save}")
    if json:
        print_json({"embeddings": vectors})
    elif save is None:
        for vector in vectors:
            write(" ".join(map(str, vector)) + "\n")
