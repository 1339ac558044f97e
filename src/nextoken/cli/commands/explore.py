"""`nextoken explore`: serve the explorer's page, and open a browser on it."""

import os
import sys
from typing import Annotated

from nextoken.cli.options.flags import option
from nextoken.cli.options.model import ModelOptions
from nextoken.cli.options.server import AllowHost, AllowOrigin, ApiKey, Host
from nextoken.cli.rendering.terminal import note


def explore(
    loader: ModelOptions,
    host: Host = "127.0.0.1",
    port: Annotated[int, option("Server", "Default: 8001. 0 takes any free port.")] = 8001,
    no_browser: Annotated[bool, option("Server", "Only print the page's address.", "--no-browser")] = False,
    api_key: ApiKey = None,
    allow_host: AllowHost = None,
    allow_origin: AllowOrigin = None,
) -> None:
    """Watch a model choose each token, in the browser."""
    from nextoken.server import listen
    from nextoken.server.guard import check_exposure

    check_exposure(host, api_key)
    with listen.bind(host, port) as listener:
        model = loader.load(no_speculate=True)
        model.request.prompt([0])  # refuses a model that predicts no tokens
        address = listen.url(listener).replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")
        note(f"Exploring {model.name} at {address}/ (Ctrl-C stops it)")
        if not no_browser:  # it starts while the routes are imported; the socket holds its request meanwhile
            _open_browser(address)

        from nextoken.explorer.app import create_app

        app = create_app(model, host, api_key=api_key, hosts=allow_host or (), origins=allow_origin or ())
        listen.run(app, listener)


def _open_browser(address: str) -> None:
    """Not where there is no display, since a text browser would take over the terminal."""
    import threading
    import webbrowser

    if sys.platform != "linux" or os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"}:
        threading.Thread(target=webbrowser.open, args=(address,), daemon=True).start()
