"""`Encoder`: checks the arguments of `embed` and `rerank`, and makes their requests."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from nextoken.arrays import Floats
from nextoken.checkpoint import Checkpoint
from nextoken.engine import Engine, Request
from nextoken.engine.builder import Prompt, RequestMaker, fitted
from nextoken.engine.checks import switch, token_ids
from nextoken.engine.stream import AHEAD, replies
from nextoken.errors import OptionError, PromptError
from nextoken.graph.patches import Patches
from nextoken.retrieval.inputs import Framing, too_long, truncated
from nextoken.retrieval.pooling import Pooler
from nextoken.sampling import Sampling
from nextoken.text.tokenizer import check_text

_UNUSED = Sampling.resolve(1.0, temperature=0)  # no token is chosen


@dataclass(frozen=True)
class Encoding:
    """Work on some texts. Request `i` fills `results[i]`, and is made only when asked for, which bounds memory."""

    results: Floats
    request: Callable[[int], Request]
    may_be_too_long: bool

    def requests(self, start: int = 0) -> Iterator[Request]:
        return map(self.request, range(start, len(self.results)))

    def run(self, engine: Engine) -> Floats:
        if self.may_be_too_long:  # refuse now, not after hours. The first are all made before the first step anyway.
            deque(self.requests(AHEAD), maxlen=0)
        deque(replies(engine, self.requests()), maxlen=0)
        return self.results


class Encoder:
    def __init__(self, checkpoint: Checkpoint, maker: RequestMaker) -> None:
        assert checkpoint.pooling
        self._maker, self._engine = maker, maker.engine
        self._pooling, self._model = checkpoint.pooling, checkpoint.architecture
        self._single, self._pair = (Framing(maker.engine.tokenizer, texts) for texts in (1, 2))
        self._bidirectional = checkpoint.plan.bidirectional
        joined = self._model.width * len(self._pooling.modes)
        self.dimensions = min(self._pooling.dimensions or joined, joined)

    def embed(
        self,
        texts: Iterable[Prompt],
        truncate: bool = False,
        prompt_name: str | None = None,
        patches: Patches | None = None,
    ) -> Encoding:
        """Token ids are read as they are: they get no prompt and no special tokens, and are never truncated."""
        listed, prompt = _listed(texts, "texts", ids=True), self._prompt(prompt_name)
        truncate, patches = switch("truncate", truncate, False), self._maker.patches(patches)
        results = np.empty((len(listed), self.dimensions), np.float32)
        unpooled = (
            self._single.leading + len(self._tokens(prompt)) if prompt and not self._pooling.include_prompt else 0
        )

        def request(index: int) -> Request:
            text, what = listed[index], f"The text at index {index} has"
            if not isinstance(text, str):
                return self._pooled(self._request(self._maker.prompt(text), 0, patches), 0, results[index])
            framed = self._framed(self._single, [self._tokens(prompt + text)], truncate, what)
            return self._pooled(self._request(*framed, patches), unpooled, results[index])

        return Encoding(results, request, not truncate)

    def rerank(
        self, query: str, documents: Iterable[str], truncate: bool = False, patches: Patches | None = None
    ) -> Encoding:
        asked, listed = self._query(query), _listed(documents, "documents")
        truncate, patches = switch("truncate", truncate, False), self._maker.patches(patches)
        results = np.empty(len(listed), np.float32)

        def request(index: int) -> Request:
            what = f"The query and the document at index {index} have"
            framed = self._framed(self._pair, [asked, self._tokens(listed[index])], truncate, what)
            return self._pooled(self._request(*framed, patches), 0, results[index : index + 1])

        return Encoding(results, request, not truncate)

    def reading(self, prompt: Any, /, patches: Patches | None = None, **options: Any) -> Request:
        """For a trace: a text as `embed` reads it, token ids, or a cross-encoder's (query, document)."""
        for name in (name for name, value in options.items() if value):
            raise OptionError(f"{name} is for generating, which this model does not do. Leave it out.", name)
        match prompt:
            case (str(query), str(document)) if self._model.task == "rerank":
                texts = [self._query(query), self._tokens(document)]
                framed = self._framed(self._pair, texts, False, "The query and the document have")
            case _:
                text = self._pooling.default_prompt + prompt if isinstance(prompt, str) else prompt
                framed = self._maker.prompt(text), 0
        return self._request(*framed, self._maker.patches(patches))

    def _prompt(self, name: str | None) -> str:
        prompts = dict(self._pooling.prompts)
        if name is not None and not (isinstance(name, str) and name in prompts):
            raise OptionError(f"prompt_name must be one of {', '.join(prompts)}, not {name!r:.60}.", "prompt_name")
        return self._pooling.default_prompt if name is None else prompts[name]

    def _query(self, query: str) -> list[int]:
        return self._tokens(self._pooling.default_prompt + check_text(query, "The query"))

    def _tokens(self, text: str) -> list[int]:
        return self._single.within(self._engine.tokenizer.encode(text))

    def _framed(self, framing: Framing, texts: list[list[int]], truncate: bool, what: str) -> tuple[list[int], int]:
        tokens, limit = sum(map(len, texts)) + framing.added, self._engine.context
        if tokens > limit:
            if not truncate or limit <= framing.added:
                raise too_long(what, tokens, limit)
            texts = truncated(texts, limit - framing.added, self._pooling.truncate_left)
        if not tokens:
            raise PromptError(f"{what} no tokens, so there is nothing to pool. Leave empty texts out.")
        ids, pair_start = framing.around(*texts)
        return token_ids(ids, self._model.vocabulary), pair_start

    def _request(self, ids: list[int], pair_start: int, patches: Patches) -> Request:
        """It leaves nothing in the prefix cache, where texts that are read once would only push others out."""
        request = Request(ids, _UNUSED, max_tokens=0, continues=False, cache=False, pair_start=pair_start)
        request.patches = {name: fitted(self._engine, request, name, patch) for name, patch in patches.items()}
        return request

    def _pooled(self, request: Request, unpooled: int, result: Floats) -> Request:
        """Where one token's row is enough, no other goes on after the last attention."""
        last, modes = len(request.prompt) - 1, self._pooling.modes
        request.leading = modes == ("cls",) and self._bidirectional and not unpooled
        request.logits_from = last if request.leading or modes == ("lasttoken",) else min(unpooled, last)
        request.on_logits = Pooler(self._pooling, request.logits_from, last + 1, result)
        return request


def _listed(texts: Any, name: str, ids: bool = False) -> list[Any]:
    if isinstance(texts, str | bytes | Mapping) or not np.iterable(texts):
        raise PromptError(f"{name} must be a list of texts, not {type(texts).__name__}.", name)
    listed = list(texts)
    for index, text in enumerate(listed):
        if not (ids and isinstance(text, list | np.ndarray) and len(text) and not isinstance(text[0], str)):
            check_text(text, f"The {name[:-1]} at index {index}")
    return listed
