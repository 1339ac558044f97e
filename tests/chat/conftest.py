"""The tiny model's weights are random, so any shape in a reply is the grammar's doing."""

from support.serving import tiny, tiny_folder
from support.tokenizing import pieces, smol, smol_folder

__all__ = ["pieces", "smol", "smol_folder", "tiny", "tiny_folder"]
