"""Requests whose built-in patches have been fitted to the run."""

from typing import Any

from nextoken.engine import Engine, Request
from nextoken.patches import AffinePatch, PatchFunction, Site
from nextoken.request import RequestMaker


class PatchedRequestMaker(RequestMaker):
    @property
    def engine(self) -> Engine:
        return self._engine

    def _request(self, /, *arguments: Any, **options: Any) -> Request:
        request = super()._request(*arguments, **options)
        request.patches = {name: fitted(self.engine, request, name, patch) for name, patch in request.patches.items()}
        return request


def reach(engine: Engine, request: Request) -> int:
    """The most positions that a request can come to hold."""
    return min(engine.context, len(request.prompt) + request.max_tokens)


def fitted(engine: Engine, request: Request, name: str, patch: PatchFunction) -> PatchFunction:
    if not isinstance(patch, AffinePatch):
        return patch
    positions = reach(engine, request)
    return patch.at(Site(name, engine.editor.row_shape(name, positions), len(request.prompt), positions))
