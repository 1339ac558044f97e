"""`nextoken serve`: serve OpenAI's and Anthropic's APIs."""

import gc
from contextlib import suppress
from typing import Annotated

from nextoken.cli.options.flags import option
from nextoken.cli.options.server import AllowHost, AllowOrigin, ApiKey, Host, ServedOptions
from nextoken.cli.rendering.terminal import note
from nextoken.errors import NextokenError


def serve(
    loader: ServedOptions,
    host: Host = "127.0.0.1",
    port: Annotated[int, option("Server", "Default: 8000. 0 takes any free port.")] = 8000,
    api_key: ApiKey = None,
    max_queue: Annotated[int, option("Server", "Unfinished replies, past which it says 429. Default: 512.")] = 512,
    allow_host: AllowHost = None,
    allow_origin: AllowOrigin = None,
) -> None:
    """Serve OpenAI's and Anthropic's APIs, for one model or several."""
    from nextoken.engine.checks import whole_number
    from nextoken.server import listen
    from nextoken.server.app import create_app
    from nextoken.server.guard import check_exposure

    check_exposure(host, api_key)
    whole_number("max_queue", max_queue, 1)
    with listen.bind(host, port) as listener:
        models = loader.load_all()
        app = create_app(
            models, max_queue, host=host, api_key=api_key, hosts=allow_host or (), origins=allow_origin or ()
        )
        for model in models.values():  # pay for first uses now, not in the first request
            if model.task == "generate":
                model.generate([0, 0], max_tokens=2, cache=False)
            elif model.task == "embed":
                model.embed([[0]])
            else:
                model.rerank("", [""])
            with suppress(NextokenError):  # it may have no chat template
                model.chat_prompt("Hello")
            model.warm()
        gc.collect()
        gc.freeze()  # a full collection would walk every module's objects, with all streams waiting
        note(f"Serving {', '.join(models)} at {listen.url(listener)}/v1 (Ctrl-C stops it)")
        listen.run(app, listener)
