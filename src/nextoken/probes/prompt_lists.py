"""Arguments that may be one prompt or a list of them, with a token for each."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from nextoken.arrays import Floats
from nextoken.engine import Request
from nextoken.engine.builder import Prompt, RequestMaker
from nextoken.errors import NextokenError, OptionError, PromptError
from nextoken.graph.patches import Patches
from nextoken.probes.words import token_of
from nextoken.sampling import log_softmax

Prompts = Prompt | Iterable[Prompt]
Token = int | str
Tokens = Token | Iterable[Token]  # one for all prompts, or one for each


class Pair(NamedTuple):
    """A prompt to patch, the one to take values from, and the tokens that score their runs."""

    prompt: Request
    source: Request
    token: int
    other: int | None

    def score(self, logits: Floats) -> float:
        if self.other is None:
            return log_softmax(logits).item(self.token)
        return logits.item(self.token) - logits.item(self.other)


def readings(maker: Callable[..., Request], prompts: Iterable[Prompt], patches: Patches | None) -> Iterator[Request]:
    """Requests that only read their prompts. Each is made when it is asked for."""
    if not _is_list(prompts):
        raise PromptError(f"Expected a list of prompts, not {type(prompts).__name__}. For one prompt, use trace.")

    def reading(index: int, prompt: Prompt) -> Request:
        with _at(index):
            return maker(prompt, max_tokens=0, patches=patches)

    return (reading(*each) for each in enumerate(prompts))


def one_or_many(maker: RequestMaker, given: Prompts, patches: Patches | None = None) -> Request | list[Request]:
    """A list of numbers is one prompt's ids."""
    items: Any = list(given) if _is_list(given) else given
    if isinstance(items, list) and items and isinstance(items[0], Iterable):
        return list(readings(maker, items, patches))
    return maker(items, max_tokens=0, patches=patches)


def for_each(name: str, given: Any, count: int) -> list[Any]:
    """One value for all of `count` prompts, or a list of as many."""
    items = list(given) if _is_list(given) else [given] * count
    if len(items) != count:
        raise OptionError(f"{name} has {len(items)} items for {count} prompts. Give one, or one for each.", name)
    return items


def pairs_of(maker: RequestMaker, prompt: Prompts, source: Prompts, token: Tokens, other: Tokens | None) -> list[Pair]:
    given, tokenizer = one_or_many(maker, prompt), maker.engine.tokenizer
    prompts, pairs = given if isinstance(given, list) else [given], []
    rest = {"source": one_or_many(maker, source), "token": token, "other": other}
    columns = (for_each(name, value, len(prompts)) for name, value in rest.items())
    for index, (first, second, wanted, rival) in enumerate(zip(prompts, *columns, strict=True)):
        with _at(index if isinstance(given, list) else None):
            if len(first.prompt) != len(second.prompt):
                raise PromptError(
                    f"The prompt has {len(first.prompt)} tokens and the source has {len(second.prompt)}. "
                    "Patching pairs them by position, so reword one until the counts agree."
                )
            rival = None if rival is None else token_of(tokenizer, rival)
            pairs.append(Pair(first, second, token_of(tokenizer, wanted), rival))
    return pairs


def _is_list(given: object) -> bool:
    return isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)


@contextmanager
def _at(index: int | None) -> Iterator[None]:
    """Errors say which item of a list they are about."""
    try:
        yield
    except NextokenError as error:
        if index is not None:
            error.args = (f"At index {index}: {error}", *error.args[1:])
        raise
