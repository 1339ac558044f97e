"""Open a port, and run an application on it."""

import errno
import socket

import uvicorn
from starlette.types import ASGIApp

from nextoken.errors import OptionError


def bind(host: str, port: int) -> socket.socket:
    """Do this before loading a model, so that a port in use fails at once. Port 0 takes any free one."""
    if not 0 <= port <= 65535:
        raise OptionError(f"port must be from 0 to 65535, not {port}.", "port")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise OptionError(f"Port {port} is in use. Stop what holds it, or choose another with --port.") from None
        reason = str(error.strerror).partition(" (while")[0].rstrip(".")  # os.strerror lacks Windows's socket errors
        raise OptionError(f"Cannot listen on {host}, port {port}: {reason}. Check --host and --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it; a token is a small write
    return listener


def url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def run(app: ASGIApp, listener: socket.socket) -> None:
    """Serve until interrupted. Requests are not logged."""
    config = uvicorn.Config(
        app,
        log_level="warning",
        access_log=False,
        server_header=False,
        proxy_headers=False,
        ws="none",
        timeout_keep_alive=75,  # longer than clients keep a connection, or they would reuse one as it closes
        timeout_graceful_shutdown=3,
    )
    uvicorn.Server(config).run([listener])
