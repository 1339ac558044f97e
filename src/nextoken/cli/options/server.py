"""The options that the two commands with an HTTP server share."""

from typing import Annotated

import typer

from nextoken.cli.options.flags import option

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
