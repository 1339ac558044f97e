"""Makes the tiny model say what a test wants, through the engine and under the request's grammar."""

from unittest.mock import patch

from support.serving import END

from nextoken.sampling import Sampler


class RuledOutError(Exception):
    """The grammar does not let the model say it."""


def says(model, script, messages="Hi", **options):
    """The reply and its pieces. The model must be loaded with `speculate=False`."""
    tokens = iter([*model.encode(script), END])

    def choose(sampler, logits):
        token = next(tokens)
        if sampler.adjust(logits[: sampler.size])[token] == float("-inf"):
            raise RuledOutError(model.decode([token, *tokens])[:40])
        return token

    with patch.object(Sampler, "choose", choose):
        stream = model.stream_chat(messages, **options)
        pieces = list(stream)
        return stream.reply, pieces
