"""The ASGI application: its routes, behind the guard."""

import time
from collections.abc import AsyncIterator, Mapping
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
from nextoken.server.dialects.anthropic import CountTokens
from nextoken.server.embeddings import Embeddings, Rerank
from nextoken.server.endpoint import Endpoint, Json
from nextoken.server.exchange import MAX_QUEUE, Exchanges
from nextoken.server.guard import Guard
from nextoken.server.problems import ENGINE_DOWN, Problem, describe, error_body, unknown_model

ENDPOINTS: tuple[type[Endpoint[Any]], ...] = (*DIALECTS, CountTokens, Embeddings, Rerank)


@dataclass(frozen=True)
class _Route:
    """Plain ASGI, since a stream has to watch for its client leaving and to write with as little work as it can."""

    exchanges: Exchanges
    kind: type[Endpoint[Any]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.exchanges.answer(self.kind, scope, receive, send)


def create_app(models: Model | Mapping[str, Model], max_queue: int = MAX_QUEUE, **guard: Any) -> ASGIApp:
    """An ASGI application that serves a model, or several by name. `guard` holds the options of `Guard`."""
    served = models if isinstance(models, Mapping) else {models.name: models}
    card = {"object": "model", "created": int(time.time()), "owned_by": "nextoken"}
    cards = {name: {"id": name, **card, "max_model_len": model.context} for name, model in served.items()}

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        exchanges.close()

    app = FastAPI(lifespan=lifespan, openapi_url=None, redirect_slashes=False)
    guarded = Guard(app, error=_error, **guard)
    exchanges = Exchanges(served, max_queue)
    for kind in ENDPOINTS:
        app.add_route(kind.route, _Route(exchanges, kind), ["POST"])  # type: ignore[arg-type]

    @app.get("/v1/models")
    async def all_models() -> Response:
        return JSONResponse({"object": "list", "data": list(cards.values())})

    @app.get("/v1/models/{asked:path}")
    async def one_model(asked: str) -> Response:
        if asked not in cards:
            return JSONResponse(error_body(*describe(unknown_model(asked, served))), 404)
        return JSONResponse(cards[asked])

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
        posts = ", ".join(kind.route for kind in ENDPOINTS)
        message = (
            f"There is no {request.method} {request.url.path[:80]}. "
            f"The routes are POST {posts}, and GET /v1/models, /health and /metrics."
        )
        body = _error(request.url.path, Problem(error.status_code, message))
        return JSONResponse(body, error.status_code, error.headers)

    return guarded


def _error(path: str, problem: Problem) -> Json:
    """In the shape of the API that the path belongs to."""
    return next((kind for kind in ENDPOINTS if path.startswith(kind.route)), Endpoint).error(problem)
