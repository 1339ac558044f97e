"""`nextoken serve`: serve the OpenAI API."""

import gc
from contextlib import suppress
from typing import Annotated

from nextoken.cli.options.flags import option
from nextoken.cli.options.model import ModelOptions
from nextoken.cli.options.server import AllowHost, AllowOrigin, ApiKey, Host
from nextoken.cli.rendering.terminal import note
from nextoken.errors import NextokenError


def serve(
    loader: ModelOptions,
    host: Host = "127.0.0.1",
    port: Annotated[int, option("Server", "Default: 8000. 0 takes any free port.")] = 8000,
    api_key: ApiKey = None,
    name: Annotated[str | None, option("Server", "The model's name in the API. Default: as given to -m.")] = None,
    max_queue: Annotated[int, option("Server", "Unfinished replies, past which it says 429. Default: 512.")] = 512,
    allow_host: AllowHost = None,
    allow_origin: AllowOrigin = None,
) -> None:
    """Serve the OpenAI API for one model."""
    from nextoken.engine.checks import whole_number
    from nextoken.server import listen
    from nextoken.server.app import create_app
    from nextoken.server.guard import check_exposure

    check_exposure(host, api_key)
    whole_number("max_queue", max_queue, 1)
    with listen.bind(host, port) as listener:
        model = loader.load()
        app = create_app(
            model, name, max_queue, host=host, api_key=api_key, hosts=allow_host or (), origins=allow_origin or ()
        )
        # Pay for first uses now, not in the first request.
        model.generate([0, 0], max_tokens=2, cache=False)
        with suppress(NextokenError):  # it may have no chat template
            model.chat_prompt("Hello")
        model.warm()
        gc.collect()
        gc.freeze()  # a full collection would walk every module's objects, with all streams waiting
        note(f"Serving {name or model.name} at {listen.url(listener)}/v1 (Ctrl-C stops it)")
        listen.run(app, listener)
