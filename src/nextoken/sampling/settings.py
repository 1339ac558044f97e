"""The sampling options, each declared once as a field of `Sampling`.

The checks here, the command's flags, the server's fields and the explorer's sliders are all made from those fields.
"""

import math
import os
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Annotated, Any, Self, TypedDict, get_args

from nextoken.errors import OptionError


@dataclass(frozen=True)
class Number:
    """A numeric option. `allows` tests its range, and `range` says it in words."""

    kind: type  # int or float
    allows: Callable[[Any], bool]
    range: str
    help: str
    draws: bool = False  # giving it turns sampling on
    usual: float | None = None  # its value when sampling is on, and neither the caller nor the model gives one

    def check(self, name: str, value: Any) -> Any:
        if isinstance(value, Integral if self.kind is int else Real) and not isinstance(value, bool):
            try:
                if self.allows(number := self.kind(value)):
                    return number
            except OverflowError:
                pass
        raise OptionError(f"{name} must be {self.range}, not {value!r}.", name)


@dataclass(frozen=True)
class Sampling:
    """Checked settings with nothing left unset. Build them with `resolve`; `Sampling()` is the plain argmax."""

    temperature: Annotated[
        float,
        Number(
            float,
            lambda x: 0 <= x < math.inf,
            "a number, 0 or more (0 takes the likeliest token)",
            help="0 takes the likeliest token.",
            draws=True,
            usual=0.8,
        ),
    ] = 0.0
    top_k: Annotated[
        int,
        Number(
            int,
            lambda x: x >= 0,
            "a whole number, 0 or more (0 keeps every token)",
            help="Keep this many tokens; 0 keeps all.",
            draws=True,
            usual=50,
        ),
    ] = 0
    top_p: Annotated[
        float,
        Number(
            float,
            lambda x: 0 < x <= 1,
            "a number above 0 and at most 1 (1 keeps every token)",
            help="Keep this much probability.",
            draws=True,
            usual=0.95,
        ),
    ] = 1.0
    min_p: Annotated[
        float,
        Number(
            float,
            lambda x: 0 <= x <= 1,
            "a number from 0 to 1 (0 keeps every token)",
            help="Drop tokens under this share of the best.",
            draws=True,
            usual=0.0,
        ),
    ] = 0.0
    seed: Annotated[
        int | None,
        Number(
            int,
            lambda x: -(2**63) <= x < 2**64,
            "a whole number that fits in 64 bits",
            help="Repeat a draw. Default: a fresh seed.",
            draws=True,
        ),
    ] = None
    repetition_penalty: Annotated[
        float,
        Number(
            float,
            lambda x: 0 < x < math.inf,
            "a number above 0 (1 is no penalty)",
            help="Default: 1.1 for chat models, else 1.",
        ),
    ] = 1.0
    presence_penalty: Annotated[
        float,
        Number(
            float,
            lambda x: abs(x) <= 100,
            "a number from -100 to 100 (0 is no penalty)",
            help="Taken off each token already generated.",
        ),
    ] = 0.0
    frequency_penalty: Annotated[
        float,
        Number(
            float,
            lambda x: abs(x) <= 100,
            "a number from -100 to 100 (0 is no penalty)",
            help="Taken off a token for each time it was generated.",
        ),
    ] = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict, hash=False)

    @property
    def greedy(self) -> bool:
        return self.temperature == 0

    @property
    def drawing(self) -> dict[str, Any]:
        """The options that shape the draw, without the penalties and biases that come before it."""
        return {name: getattr(self, name) for name, rule in NUMBERS.items() if rule.draws}

    @classmethod
    def resolve(cls, default_penalty: float, defaults: Mapping[str, float] | None = None, /, **options: Any) -> Self:
        """Check a caller's options and fill in the rest. An option that is None counts as not given.

        `defaults`, such as a model's own settings, come before the usual values, and only when sampling is on.
        """
        refuse_unknown(options, OPTIONS)
        given = {
            name: rule.check(name, options[name]) for name, rule in NUMBERS.items() if options.get(name) is not None
        }
        drawing = {name: given.pop(name) for name in list(given) if NUMBERS[name].draws}
        usual: dict[str, Any] = {"repetition_penalty": default_penalty}
        if options.get("logit_bias") is not None:
            given["logit_bias"] = _biases(options["logit_bias"])

        sample = options.get("sample")
        if not isinstance(sample, Hashable) or sample not in (None, True, False):
            raise OptionError(f"sample must be True or False, not {sample!r}.", "sample")
        if drawing.get("temperature") == 0 or not (sample or drawing):
            return cls(**(usual | given))
        if sample is not None and not sample:
            raise OptionError(f"sample is off, but {next(iter(drawing))} turns it on. Leave one out.", "sample")
        drawing.setdefault("seed", int.from_bytes(os.urandom(4)) >> 1)  # short to type, and exact in any JSON reader
        usual |= {name: rule.usual for name, rule in NUMBERS.items() if rule.usual is not None}
        usual.update(defaults or {})
        return cls(**(usual | drawing | given))


NUMBERS: dict[str, Number] = {
    each.name: rule for each in fields(Sampling) for rule in get_args(each.type) if isinstance(rule, Number)
}
OPTIONS = (*NUMBERS, "logit_bias", "sample")
NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}  # the model's own distribution


def recommended(values: Mapping[str, Any]) -> dict[str, float]:
    """The sampling settings among a checkpoint's. One that is out of range, or would stop the sampling, is left out."""
    found = {}
    for name in NUMBERS.keys() & values.keys() - {"seed"}:
        with suppress(OptionError):
            found[name] = NUMBERS[name].check(name, values[name])
    return {name: value for name, value in sorted(found.items()) if value or name != "temperature"}


class SamplingKeywords(TypedDict, total=False):
    """`OPTIONS` for editors and type checkers, which cannot follow a table that is built at run time."""

    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    sample: bool | None


def number_fields() -> dict[str, Any]:
    """Each numeric option's (type, value that has no effect), as pydantic's `create_model` takes them."""
    return {each.name: (get_args(each.type)[0], each.default) for each in fields(Sampling) if each.name in NUMBERS}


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


def refuse_unknown(given: Iterable[str], known: Collection[str]) -> None:
    """Raise for the first name that is not known, and suggest the ones that may have been meant."""
    for name in given:
        if name not in known:
            raise _unknown(name, known)


def _unknown(name: str, known: Collection[str]) -> OptionError:
    from difflib import get_close_matches

    elsewhere = {
        "do_sample": "sample",
        "max_new_tokens": "max_tokens",
        "max_length": "max_tokens",
        "temp": "temperature",
        "enable_thinking": "chat(..., thinking=...)",
    }
    near = [elsewhere[name]] if name in elsewhere else get_close_matches(name, known, n=2)
    cure = f"Did you mean {' or '.join(near)}?" if near else f"The options for choosing are {', '.join(OPTIONS)}."
    return OptionError(f"Unknown option {name!r}. {cure}", name)
