"""Who may call: ASGI middleware that checks every request's Host, Origin, API key and size before any route sees it."""

import base64
import hmac
import ipaddress
import socket
from collections.abc import Callable, Iterable
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nextoken.errors import OptionError
from nextoken.server.problems import Problem, error_body

MAX_BODY = 8 << 20


def is_loopback(host: str) -> bool:
    address = _address(host)
    return address.is_loopback if address else host.lower() == "localhost"


def check_exposure(host: str, api_key: str | None) -> None:
    if api_key is not None and not (api_key and api_key.isascii() and api_key.isprintable() and " " not in api_key):
        raise OptionError("api_key must be one or more printable ASCII characters, with no spaces.", "api_key")
    if api_key is None and not is_loopback(host):
        raise OptionError(
            f"host {host!r} can be reached from other machines, so it needs a key. "
            "Set NEXTOKEN_API_KEY or --api-key, or stay on 127.0.0.1.",
            "host",
        )


class Guard:
    """`host` is the address that the server listens on. `hosts` are other names by which it is reached, and
    `origins` the web pages, besides its own, that may call it. A key comes as a bearer token, a Basic password or
    `x-api-key`. `error` gives the body of a refusal, for the path that was asked for.
    """

    def __init__(
        self,
        app: ASGIApp,
        host: str = "127.0.0.1",
        *,
        api_key: str | None = None,
        hosts: Iterable[str] = (),
        origins: Iterable[str] = (),
        max_body: int = MAX_BODY,
        error: Callable[[str, Problem], object] = lambda _, problem: error_body(*problem),
    ) -> None:
        check_exposure(host, api_key)
        self._app, self._key, self._max_body = app, api_key and api_key.encode(), max_body
        self._error, self._exposed = error, not is_loopback(host)
        self._hosts = {_name(name) for name in (*hosts, *((host, socket.gethostname()) if self._exposed else ()))}
        self._origins = {origin.rstrip("/").lower() for origin in origins}
        self._inner: ASGIApp = self._admit
        if self._origins:  # outside the key's check, since a browser's preflight carries no key
            self._inner = CORSMiddleware(self._admit, list(self._origins), ["GET", "POST"], ["*"])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        headers = Headers(scope=scope)
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        answer = self._inner
        if not self._knows(_name(host)):
            message = f"The Host {host!r:.80} is not this server's. See --allow-host."
            answer = self._refusal(scope, 403, message, "foreign_host")
        elif origin is not None and origin.partition("://")[2] != host and not self._origins & {origin, "*"}:
            message = f"The Origin {origin!r:.80} is not allowed. See --allow-origin."
            answer = self._refusal(scope, 403, message, "foreign_origin")
        return await answer(scope, receive, send)

    def _knows(self, name: str) -> bool:
        """A web page can point a name of its own at this machine. It cannot do that with an address."""
        return bool(name) and (is_loopback(name) or name in self._hosts or (self._exposed and bool(_address(name))))

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        if self._key and not any(hmac.compare_digest(key, self._key) for key in _offered_keys(headers)):
            message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
            refusal = self._refusal(scope, 401, message, "invalid_api_key")
            refusal.headers["www-authenticate"] = 'Basic realm="nextoken"'  # a browser then asks for it
            return await refusal(scope, receive, send)

        declared = headers.get("content-length", "")
        chunks, size, more = [], 0, not (declared.isdecimal() and int(declared) > self._max_body)
        while more and size <= self._max_body:
            part = await receive()
            if part["type"] == "http.disconnect":
                return None
            chunks.append(part.get("body", b""))
            size, more = size + len(chunks[-1]), part.get("more_body", False)
        if size > self._max_body or not chunks:
            message = f"The request is larger than the limit of {self._max_body:,} bytes. Send less."
            return await self._refusal(scope, 413, message, "request_too_large")(scope, receive, send)

        unread: list[Message] = [{"type": "http.request", "body": b"".join(chunks)}]
        chunks.clear()

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, replay, send)

    def _refusal(self, scope: Scope, status: int, message: str, code: str) -> JSONResponse:
        return JSONResponse(self._error(scope["path"], Problem(status, message, code)), status)


def _offered_keys(headers: Headers) -> tuple[bytes, bytes]:
    return _authorization(headers), headers.get("x-api-key", "").encode("latin-1")


def _authorization(headers: Headers) -> bytes:
    scheme, _, value = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic":
        try:
            return base64.b64decode(value).partition(b":")[2]
        except ValueError:
            return b""
    return value.strip().encode("latin-1") if scheme.lower() == "bearer" else b""


def _name(host: str) -> str:
    """A Host header without its port."""
    try:
        return "" if set(host) & set("@/?#") else urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
