"""Turn what a user passes into a checked `Request`."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from nextoken.engine import Engine, Request
from nextoken.errors import OptionError, PromptError
from nextoken.patches import PatchFunction
from nextoken.sampling import Sampling
from nextoken.text.stream import check_stops

Prompt = str | Iterable[int]

MAX_TOKENS = 2048


def whole_number(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise OptionError(f"{name} must be a whole number, {least} or more, not {value!r}.", name)
    return int(value)


def token_ids(ids: object, vocabulary: int) -> list[int]:
    if isinstance(ids, np.ndarray):
        ids = ids.tolist()
    if isinstance(ids, bytes | str | Mapping) or not isinstance(ids, Iterable):
        raise PromptError(f"Expected text or a list of token ids, not {type(ids).__name__}.")
    checked = list(ids)
    if set(map(type, checked)) - {int}:
        for token in checked:
            if isinstance(token, bool) or not isinstance(token, Integral):
                raise PromptError(f"A token id is a whole number, not {token!r:.60}. For messages, use chat.")
        checked = [int(token) for token in checked]
    if checked and not 0 <= min(checked) <= max(checked) < vocabulary:
        token = next(token for token in checked if not 0 <= token < vocabulary)
        raise PromptError(f"Token id {token} is outside the vocabulary of {vocabulary} (ids 0 to {vocabulary - 1}).")
    return checked


class RequestMaker:
    def __init__(self, engine: Engine, vocabulary: int, default_penalty: float) -> None:
        self._engine, self._vocabulary, self.default_penalty = engine, vocabulary, default_penalty

    def prompt(self, prompt: Prompt) -> list[int]:
        tokenizer, context = self._engine.tokenizer, self._engine.context
        ids = token_ids(tokenizer.encode(prompt) if isinstance(prompt, str) else prompt, self._vocabulary)
        if not ids:
            if tokenizer.start_id is None:
                raise PromptError("The prompt is empty and this model has no start token; give it some text.")
            return token_ids([tokenizer.start_id], self._vocabulary)
        if len(ids) > context:
            raise PromptError(f"The prompt has {len(ids)} tokens and the context holds {context}; shorten it.")
        return ids

    def patches(self, patches: Mapping[str, PatchFunction] | None) -> dict[str, PatchFunction]:
        """By exact name: a glob gives its function to every value that it matches."""
        if patches is None:
            return {}
        if not isinstance(patches, Mapping) or not all(map(callable, patches.values())):
            raise OptionError("patches must map a value's name to a function of (value, positions).", "patches")
        found: dict[str, PatchFunction] = {}
        for pattern, patch in patches.items():
            for name in self._engine.editor.match([pattern], "patches"):
                if name in found:
                    raise OptionError(f"Two patches name {name}; combine them into one function.", "patches")
                found[name] = patch
        return found

    def __call__(
        self,
        prompt: Prompt,
        *,
        max_tokens: int | None = None,
        stop: str | Sequence[str] | None = None,
        cache: bool = True,
        ignore_end: bool = False,
        patches: Mapping[str, PatchFunction] | None = None,
        **sampling: Any,
    ) -> Request:
        return Request(
            sampling=Sampling.resolve(self.default_penalty, **sampling),
            max_tokens=MAX_TOKENS if max_tokens is None else whole_number("max_tokens", max_tokens, 0),
            stop=check_stops(stop),
            cache=bool(cache),
            ignore_end=bool(ignore_end),
            patches=self.patches(patches),
            prompt=self.prompt(prompt),
        )
