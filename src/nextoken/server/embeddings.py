"""OpenAI's /v1/embeddings, and /v1/rerank in the form that Cohere, Jina and vLLM share."""

from base64 import b64encode
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
from pydantic import Field

from nextoken.arrays import Floats
from nextoken.errors import OptionError
from nextoken.model import Model
from nextoken.retrieval.encoder import Encoding
from nextoken.server.endpoint import Endpoint, Json, encode
from nextoken.server.fields import Fields
from nextoken.server.work import Work

MAX_TEXTS = 2048  # in one request, as at OpenAI


class Encoded(Work):
    """Once it is done, `results` has a row for each text."""

    def __init__(self, model: Model, encoding: Encoding) -> None:
        super().__init__(model, encoding.requests())
        self.results = encoding.results


class _Shared(Fields):
    IGNORED = ("user",)

    model: str = ""
    truncate: bool = False


class _EmbeddingFields(_Shared):
    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    prompt_name: str | None = None


class _RerankFields(_Shared):
    query: str
    documents: list[Any] = Field(max_length=MAX_TEXTS)
    top_n: int | None = Field(None, ge=1)
    return_documents: bool = False


class Embeddings(Endpoint[Encoded]):
    route = "/v1/embeddings"

    def __init__(self, body: Json, *names: str) -> None:
        super().__init__(body, *names)
        self._fields = _EmbeddingFields.check(body)
        given = self._fields.input
        single = isinstance(given, str) or (isinstance(given, list) and given and isinstance(given[0], int))
        self._texts = [given] if single else given
        if not (isinstance(self._texts, list) and 0 < len(self._texts) <= MAX_TEXTS):
            raise OptionError(f"input must be a text or its token ids, or a list of 1 to {MAX_TEXTS} of them.", "input")

    @staticmethod
    def suits(model: Model) -> bool:
        return model.task == "embed"

    def prepare(self, model: Model) -> Encoded:
        fields, encoder = self._fields, model.encoder("embed")
        if fields.dimensions not in (None, encoder.dimensions):
            raise OptionError(f"dimensions is {encoder.dimensions} for this model. Leave it out.", "dimensions")
        return Encoded(model, encoder.embed(self._texts, fields.truncate, fields.prompt_name))

    def body(self, work: Encoded) -> Iterator[bytes]:
        yield b'{"object":"list","data":['
        for index, vector in enumerate(work.results):
            entry = {"object": "embedding", "index": index, "embedding": self._spelled(vector)}
            yield f"{',' if index else ''}{encode(entry)}".encode()
        yield f'],"model":{encode(self.served)},"usage":{encode(_usage(work))}}}'.encode()

    def _spelled(self, vector: Floats) -> object:
        if self._fields.encoding_format == "base64":
            return b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()


class Rerank(Endpoint[Encoded]):
    route = "/v1/rerank"

    def __init__(self, body: Json, *names: str) -> None:
        super().__init__(body, *names)
        self._fields = _RerankFields.check(body)
        self._texts = [
            document["text"] if isinstance(document, dict) and document.keys() == {"text"} else document
            for document in self._fields.documents
        ]

    @staticmethod
    def suits(model: Model) -> bool:
        return model.task == "rerank"

    def prepare(self, model: Model) -> Encoded:
        return Encoded(model, model.encoder("rerank").rerank(self._fields.query, self._texts, self._fields.truncate))

    def body(self, work: Encoded) -> Iterator[bytes]:
        results = [
            {"index": index, "relevance_score": float(work.results[index])}
            | ({"document": {"text": self._texts[index]}} if self._fields.return_documents else {})
            for index in np.argsort(-work.results, kind="stable")[: self._fields.top_n].tolist()
        ]
        yield encode({"object": "list", "model": self.served, "results": results, "usage": _usage(work)}).encode()


def _usage(work: Work) -> Json:
    return dict.fromkeys(("prompt_tokens", "total_tokens"), work.usage().prompt)
