"""The ASGI application: its routes, behind the guard."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from nextoken.model import Model
from nextoken.server.dialects import DIALECTS
from nextoken.server.dialects.base import Dialect
from nextoken.server.exchange import MAX_QUEUE, Exchanges
from nextoken.server.guard import Guard, error_body
from nextoken.server.problems import ENGINE_DOWN, describe, unknown_model


@dataclass(frozen=True)
class _Route:
    """Plain ASGI, since a stream has to watch for its client leaving and to write with as little work as it can."""

    exchanges: Exchanges
    dialect: type[Dialect]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.exchanges.answer(self.dialect, scope, receive, send)


def create_app(model: Model, name: str | None = None, max_queue: int = MAX_QUEUE, **guard: Any) -> ASGIApp:
    """An ASGI application that serves `model` as `name`. `guard` holds the options of `Guard`."""
    served = name or model.name
    card = {"id": served, "object": "model", "created": int(time.time()), "owned_by": "nextoken"}
    card["max_model_len"] = model.context

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        exchanges.close()

    app = FastAPI(lifespan=lifespan, openapi_url=None, redirect_slashes=False)
    guarded = Guard(app, **guard)
    exchanges = Exchanges(model, served, max_queue)
    for dialect in DIALECTS:
        app.add_route(dialect.route, _Route(exchanges, dialect), ["POST"])  # type: ignore[arg-type]

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    @app.get("/v1/models/{asked:path}")
    async def one_model(asked: str) -> Response:
        if asked != served:
            return JSONResponse(error_body(*describe(unknown_model(asked, served))), 404)
        return JSONResponse(card)

    @app.get("/health")
    async def health() -> Response:
        if not exchanges.healthy:
            return JSONResponse({"status": "error"} | error_body(*ENGINE_DOWN), 503)
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(exchanges.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        posts = " and ".join(dialect.route for dialect in DIALECTS)
        message = (
            f"There is no {request.method} {request.url.path[:80]}. "
            f"The routes are POST {posts}, and GET /v1/models, /health and /metrics."
        )
        return JSONResponse(error_body(error.status_code, message), error.status_code, error.headers)

    return guarded
