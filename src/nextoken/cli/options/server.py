"""The options of the two commands with an HTTP server."""

from dataclasses import dataclass, fields, replace
from typing import Annotated

import typer

from nextoken.cli.options.flags import option
from nextoken.cli.options.model import ModelOptions
from nextoken.errors import OptionError
from nextoken.model import DEFAULT_MODEL, Model

ApiKey = Annotated[
    str | None,
    typer.Option(
        help="Ask for this key on every route.", envvar="NEXTOKEN_API_KEY", metavar="KEY", rich_help_panel="Server"
    ),
]
Host = Annotated[str, option("Server", "Default: 127.0.0.1. Beyond loopback, it needs a key.")]
AllowHost = Annotated[
    list[str] | None, option("Server", "Another name by which clients reach it. Repeatable.", metavar="NAME")
]
AllowOrigin = Annotated[
    list[str] | None, option("Server", "A web origin that may call it (CORS). Repeatable.", metavar="URL")
]


@dataclass(frozen=True)
class ServedOptions(ModelOptions):
    """With several models, the other options hold for them all."""

    model: Annotated[
        list[str] | None,
        option(
            "Model",
            f"A hub id, a folder, a .gguf file or toy. Repeat it to serve several. Default: {DEFAULT_MODEL}.",
            "-m",
            "--model",
            metavar="NAME",
        ),
    ] = None  # type: ignore[assignment]
    name: Annotated[
        list[str] | None, option("Server", "A model's name in the API, once for each -m. Default: as given to -m.")
    ] = None

    def load_all(self) -> dict[str, Model]:
        """By their names in the API."""
        from nextoken.server.sharing import load_together

        sources = self.model or [DEFAULT_MODEL]
        names, several = self.name or sources, len(sources) > 1
        if not len(set(names)) == len(names) == len(sources) or not all(names):
            raise OptionError("name must be given once for each model, in their order, and no two alike.", "name")
        for own in ("draft", "adapter", "chat_template"):
            if several and getattr(self, own):
                raise OptionError(f"{own} belongs to one model, and there are several. Serve that one alone.", own)
        shared = ModelOptions(**{each.name: getattr(self, each.name) for each in fields(ModelOptions)})

        def load(source: str, cache_bytes: int | None) -> Model:
            options = replace(shared, model=source, cache_bytes=cache_bytes)
            return (_within_reach(options) if several else options).load()

        return dict(zip(names, load_together(load, sources, self.cache_bytes), strict=True))


def _within_reach(options: ModelOptions) -> ModelOptions:
    """Options meant for several models. `context` lowers only a longer one, and an encoder has q8 for q6 or q4."""
    from nextoken.checkpoint import open_checkpoint
    from nextoken.quant.formats import CALIBRATED

    checkpoint = open_checkpoint(options.model)
    own = checkpoint.pooling.length if checkpoint.pooling else checkpoint.architecture.context
    precision = "q8" if checkpoint.pooling and options.precision in CALIBRATED else options.precision
    return replace(options, context=options.context and min(options.context, own), precision=precision)
