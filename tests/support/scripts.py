"""Makes the tiny model say what a test wants, through the engine and under the request's grammar."""

import functools
from contextlib import contextmanager
from unittest.mock import patch

from support.serving import END

import nextoken
from nextoken.sampling import Sampler


class RuledOutError(Exception):
    """The grammar does not let the model say it."""


@functools.cache
def with_template(folder, template):
    return nextoken.load(folder, chat_template=template, speculate=False)


@contextmanager
def saying(script):
    """Each token is chosen from the script, and then the end token. Speculative decoding must be off."""
    tokens = iter([*script, END])

    def choose(sampler, logits):
        token = next(tokens)
        if sampler.adjust(logits[: sampler.size])[token] == float("-inf"):
            raise RuledOutError(f"with {len(list(tokens))} tokens left")
        return token

    with patch.object(Sampler, "choose", choose):
        yield


def says(model, script, messages="Hi", **options):
    """The reply and its pieces."""
    with saying(model.encode(script)):
        stream = model.stream_chat(messages, **options)
        pieces = list(stream)
        return stream.reply, pieces
