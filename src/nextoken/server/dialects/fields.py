"""The fields that every dialect has, whether or not its own API does: how to sample, and how to fill the template."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BeforeValidator, ConfigDict, Field, create_model

from nextoken.sampling.settings import NUMBERS
from nextoken.server.fields import Fields

T = TypeVar("T")

Penalty = Annotated[float, Field(ge=-2, le=2)]
MaxTokens = Annotated[int, Field(ge=-1)]  # llama.cpp's clients send -1 for no limit
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Tagged = Annotated[T, Field(discriminator="type")]
# Text alone stands for a list of one text part.
Parts = Annotated[list[T], BeforeValidator(lambda v: [{"type": "text", "text": v}] if isinstance(v, str) else v)]

_numbers: dict[str, Any] = {name: (rule.kind | None, None) for name, rule in NUMBERS.items()}
_SamplingFields: Any = create_model("SamplingFields", **_numbers)


class ReplyFields(Fields, _SamplingFields):  # type: ignore[misc]
    """Every sampling option is a field. One that is left out is the model's own, or else has no effect."""

    model: str | None = None
    stream: bool = False
    # Where OpenAI has a limit of its own:
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] | None = None
    # Not OpenAI's:
    top_k: Annotated[int, Field(ge=-1)] | None = None  # vLLM's clients send -1 for no limit
    regex: str | None = None
    ignore_eos: bool = False
    cache_salt: str | None = None

    def options(self, stop: Any = None, json_schema: Any = None) -> dict[str, Any]:
        """As the Python API takes them."""
        options = {name: getattr(self, name) for name in (*NUMBERS, "logit_bias", "regex", "cache_salt")}
        if self.top_k == -1:
            options["top_k"] = 0
        if self.top_p == 0:  # the likeliest token is always kept
            options |= {"top_p": 1.0, "top_k": 1}
        stops = [each for each in (stop if isinstance(stop, list) else [stop]) if each not in ("", None)]
        return options | {"ignore_end": self.ignore_eos, "stop": stops, "json_schema": json_schema}


class TemplateFields(Fields):
    chat_template_kwargs: dict[str, Any] | None = None


class Entry(Fields):
    """A part of the history. Clients send these back with ids, annotations and fields of their own."""

    model_config = ConfigDict(extra="ignore")


def limit(max_tokens: int | None) -> int | None:
    return None if max_tokens == -1 else max_tokens


def thinks(effort: Effort | None) -> bool | None:
    """A model either thinks or does not."""
    return effort and effort not in ("none", "minimal")
