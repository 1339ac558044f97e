"""A note for each word that is more than one token."""

from nextoken.cli.rendering.terminal import write
from nextoken.probes.words import Word


def say_if_several(*words: Word) -> None:
    for word in words:
        if word.note:
            write(f"\n{word.note}. Their embeddings are averaged.\n")
