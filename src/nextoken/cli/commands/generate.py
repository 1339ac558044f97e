"""`nextoken generate`: continue a text."""

from typing import Annotated

from nextoken.cli.options.flags import Json, option
from nextoken.cli.options.model import ModelOptions
from nextoken.cli.options.reply import ShapeOptions, StoppingOptions
from nextoken.cli.options.sampling import SamplingOptions
from nextoken.cli.options.text import TextOptions
from nextoken.cli.rendering.reply import show_reply

NoCache = Annotated[bool, option("Model", "The textbook loop: recompute every position at every step.", "--no-cache")]


def generate(
    source: TextOptions,
    loader: ModelOptions,
    stopping: StoppingOptions,
    sampling: SamplingOptions,
    shape: ShapeOptions,
    no_cache: NoCache = False,
    json: Json = False,
) -> None:
    """Continue a text, and print the continuation as it is made."""
    options = stopping.keywords() | sampling.keywords() | shape.keywords()
    options["cache"] = not no_cache
    text = source.read()
    model = loader.load()
    if source.chat:
        options |= source.keywords()
        show_reply(
            model.stream_chat(source.messages(text), source.template_arguments(), **options), json, source.prefill
        )
    else:
        show_reply(model.stream(text, **options), json)
