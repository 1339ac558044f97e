"""The sampling options as flags, made from their declaration in `sampling/settings.py`."""

from dataclasses import asdict, dataclass, make_dataclass
from typing import Annotated, Any

from nextoken.cli.options.flags import option, parse_pairs
from nextoken.sampling.settings import NUMBERS, Number, Sampling


def _flag(number: Number) -> Any:
    default = "" if number.usual is None else f" Default: the model's, or {number.usual:g}."
    return Annotated[number.kind | None, option("Sampling", number.help + default)]


_Sample = Annotated[
    bool, option("Sampling", "Draw tokens at random. A temperature, a filter or a seed implies it.", "--sample")
]
_Flags: Any = make_dataclass(
    "Flags",
    [("sample", _Sample, False), *((name, _flag(number), None) for name, number in NUMBERS.items())],
    frozen=True,
)


@dataclass(frozen=True)
class SamplingOptions(_Flags):  # type: ignore[misc]
    logit_bias: Annotated[list[str] | None, option("Sampling", "Add to a logit. Repeatable.", metavar="ID=BIAS")] = None

    def keywords(self) -> dict[str, Any]:
        """The options that were given, checked now so that a slip does not wait for the model to load."""
        given = asdict(self) | {
            "sample": self.sample or None,
            "logit_bias": parse_pairs(self.logit_bias, "logit_bias") or None,
        }
        given = {name: value for name, value in given.items() if value is not None}
        Sampling.resolve(1.0, **given)
        return given
