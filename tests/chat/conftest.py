"""The tiny model's weights are random, so any shape in a reply is the grammar's doing."""

from support.serving import tiny, tiny_folder

__all__ = ["tiny", "tiny_folder"]
