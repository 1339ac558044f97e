"""The explorer's routes: the page's files, and one POST for each of its questions."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response
from starlette.types import ASGIApp

from nextoken.errors import NextokenError
from nextoken.explorer import by_hand, choosing, context, export, inside, opening, questions, timing, training
from nextoken.explorer.lab import Answer, Lab
from nextoken.model import Model
from nextoken.server.guard import Guard
from nextoken.server.problems import error_body

ROUTES: dict[str, tuple[type[questions.Question], Callable[[Lab, Any], Answer]]] = {
    "model": (questions.Question, lambda lab, _: opening.describe(lab)),
    "tokens": (questions.Typed, opening.tokens),
    "token": (questions.Token, inside.token),
    "attention": (questions.Maps, inside.attention),
    "inside": (questions.Pass, inside.inside),
    "step": (questions.Step, choosing.step),
    "why": (questions.Why, choosing.why),
    "timing": (questions.Timing, timing.timing),
    "hand": (questions.HandStep, by_hand.hand),
    "train": (questions.Training, training.train),
    "context": (questions.Context, context.context),
    "export": (questions.Run, export.page),
}

_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}  # Windows' registry may say otherwise
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def create_app(model: Model, host: str = "127.0.0.1", **guard: Any) -> ASGIApp:
    """`guard` has the other options of the server's `Guard`."""
    lab, files = Lab(model), export.files()
    app = FastAPI(openapi_url=None)

    def add(name: str, kind: type, answer: Callable[[Lab, Any], Answer]) -> None:
        @app.post(f"/api/{name}")
        def route(question: kind, of: str | None = None) -> Response:  # type: ignore[valid-type]
            if of not in (None, lab.signature):  # a page left open while the server was restarted
                return JSONResponse({"refused": "model", "running": lab.title})
            return JSONResponse(answer(lab, question))

    for name, (kind, answer) in ROUTES.items():
        add(name, kind, answer)

    @app.get("/{path:path}")
    async def file(path: str) -> Response:
        path = path or "index.html"
        if path not in files:
            return JSONResponse(error_body(404, "There is no such file. The explorer is at /."), 404)
        return Response(files[path], media_type=_TYPES[Path(path).suffix], headers=_HEADERS)

    @app.exception_handler(NextokenError)
    async def refused(_: Request, error: NextokenError) -> Response:
        return JSONResponse(error_body(400, str(error)), 400)

    @app.exception_handler(RequestValidationError)
    async def malformed(_: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        return JSONResponse(error_body(400, f"{'.'.join(map(str, first['loc'])):.120}: {first['msg']}."), 400)

    return Guard(app, host, **guard)
