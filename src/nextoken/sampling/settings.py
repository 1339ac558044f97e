"""The options that say how a token is chosen: their defaults and their limits."""

import math
import os
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, Self

from nextoken.errors import OptionError

_DEFAULTS: dict[str, Any] = {"temperature": 0.8, "top_k": 50, "top_p": 0.95, "min_p": 0.0}
_DRAWING = (*_DEFAULTS, "seed")  # giving any of these turns sampling on

_RANGES: dict[str, tuple[type, Callable[[Any], bool], str]] = {
    "temperature": (float, lambda x: 0 <= x < math.inf, "a number, 0 or more (0 takes the likeliest token)"),
    "top_k": (int, lambda x: x >= 0, "a whole number, 0 or more (0 keeps every token)"),
    "top_p": (float, lambda x: 0 < x <= 1, "a number above 0 and at most 1 (1 keeps every token)"),
    "min_p": (float, lambda x: 0 <= x <= 1, "a number from 0 to 1 (0 keeps every token)"),
    "seed": (int, lambda x: -(2**63) <= x < 2**64, "a whole number that fits in 64 bits"),
    "repetition_penalty": (float, lambda x: 0 < x < math.inf, "a number above 0 (1 is no penalty)"),
    "presence_penalty": (float, lambda x: abs(x) <= 100, "a number from -100 to 100 (0 is no penalty)"),
    "frequency_penalty": (float, lambda x: abs(x) <= 100, "a number from -100 to 100 (0 is no penalty)"),
}
OPTIONS = (*_RANGES, "logit_bias", "sample")
# To suggest:
_OTHER_OPTIONS = ("max_tokens", "stop", "ignore_end", "cache", "cache_salt", "patches", "json_schema", "regex")


@dataclass(frozen=True)
class Sampling:
    """Checked settings with nothing left unset. Build them with `resolve`; `Sampling()` is the plain argmax."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict, hash=False)

    @property
    def greedy(self) -> bool:
        return self.temperature == 0

    @classmethod
    def resolve(cls, default_penalty: float, /, **options: Any) -> Self:
        """Check a caller's options and fill in the rest. An option that is None counts as not given."""
        for name in options.keys() - OPTIONS:
            raise _unknown(name)
        given = {name: _number(name, options[name]) for name in _RANGES if options.get(name) is not None}
        drawing = {name: given.pop(name) for name in _DRAWING if name in given}
        given.setdefault("repetition_penalty", default_penalty)
        if options.get("logit_bias") is not None:
            given["logit_bias"] = _biases(options["logit_bias"])

        sample = options.get("sample")
        if not isinstance(sample, Hashable) or sample not in (None, True, False):
            raise OptionError(f"sample must be True or False, not {sample!r}.", "sample")
        if drawing.get("temperature") == 0 or not (sample or drawing):
            return cls(**given)
        if sample is not None and not sample:
            raise OptionError(f"sample is off, but {next(iter(drawing))} turns it on. Leave one out.", "sample")
        drawing.setdefault("seed", int.from_bytes(os.urandom(4)) >> 1)  # short to type, and exact in any JSON reader
        return cls(**(_DEFAULTS | drawing | given))


def _number(name: str, value: Any) -> Any:
    kind, allowed, expected = _RANGES[name]
    if isinstance(value, Integral if kind is int else Real) and not isinstance(value, bool):
        try:
            if allowed(kind(value)):
                return kind(value)
        except OverflowError:
            pass
    raise OptionError(f"{name} must be {expected}, not {value!r}.", name)


def _biases(given: Any) -> dict[int, float]:
    """JSON has only text keys, so "50256" is an id too."""
    if not isinstance(given, Mapping):
        raise OptionError(f"logit_bias must map token ids to numbers, not be a {type(given).__name__}.", "logit_bias")
    for token, bias in given.items():
        if not (str(token).isdecimal() and len(str(token)) < 10):
            raise OptionError(f"logit_bias has the key {token!r}. Keys are token ids: see encode.", "logit_bias")
        if not (isinstance(bias, Real) and bias <= 1e30):
            raise OptionError(f"logit_bias for token {token} must be a number, not {bias!r}.", "logit_bias")
    return {int(token): float(bias) if bias >= -1e30 else -math.inf for token, bias in given.items()}


def _unknown(name: str) -> OptionError:
    from difflib import get_close_matches

    elsewhere = {
        "do_sample": "sample",
        "max_new_tokens": "max_tokens",
        "max_length": "max_tokens",
        "temp": "temperature",
        "enable_thinking": 'chat(..., template_arguments={"enable_thinking": ...})',
    }
    near = [elsewhere[name]] if name in elsewhere else get_close_matches(name, [*OPTIONS, *_OTHER_OPTIONS], n=2)
    near = [other for other in near if other != name]
    cure = f"Did you mean {' or '.join(near)}?" if near else f"The options for choosing are {', '.join(OPTIONS)}."
    return OptionError(f"Unknown option {name!r}. {cure}", name)
