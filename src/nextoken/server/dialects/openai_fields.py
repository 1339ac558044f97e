"""The fields of OpenAI's two completion requests. One that would change the result is honoured or refused."""

from typing import Annotated, Any, ClassVar

from pydantic import Field, create_model

from nextoken.errors import OptionError
from nextoken.sampling.settings import NUMBERS, number_fields
from nextoken.server import fields

MAX_CHOICES = 128  # n times the number of prompts
MAX_TOP_LOGPROBS = 20

Penalty = Annotated[float, Field(ge=-2, le=2)]
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


class StreamOptions(fields.Fields):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None


_SamplingFields: Any = create_model("SamplingFields", **number_fields())


class Fields(fields.Fields, _SamplingFields):  # type: ignore[misc]
    """What the two routes share. Every sampling option is a field, and has no effect unless it is given."""

    IGNORED = (
        *("user", "safety_identifier", "metadata", "store", "service_tier", "prediction"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    )
    DEFAULT_ONLY: ClassVar = {
        "best_of": 1,
        "suffix": "",
        "modalities": ["text"],
        "verbosity": "medium",
        "functions": [],
    }
    RENAMED: ClassVar = {  # the Python API's names for some
        "json_schema": "response_format",
        "ignore_end": "ignore_eos",
        "template_arguments": "chat_template_kwargs",
    }

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    stop: Any = None
    response_format: dict[str, Any] | None = None
    # Where OpenAI has a default or a limit of its own:
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] | None = None
    # Not OpenAI's:
    top_k: Annotated[int, Field(ge=-1)] = 0  # vLLM's clients send -1 for no limit
    regex: str | None = None
    ignore_eos: bool = False
    cache_salt: str | None = None

    def options(self) -> dict[str, Any]:
        """As the Python API takes them."""
        same = (*NUMBERS, "logit_bias", "stop", "regex", "cache_salt")
        others = {"top_k": max(self.top_k, 0), "ignore_end": self.ignore_eos, "json_schema": self._schema()}
        return {name: getattr(self, name) for name in same} | others

    def _schema(self) -> dict[str, Any] | None:
        match self.response_format:
            case None | {"type": "text"}:
                return None
            case {"type": "json_object"} if len(self.response_format) == 1:
                return {"type": "object"}
            case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
                return schema
        raise OptionError(
            'response_format must be {"type": "text"}, {"type": "json_object"} or '
            '{"type": "json_schema", "json_schema": {"name": ..., "schema": {...}}}.',
            "response_format",
        )


class ChatFields(Fields):
    messages: list[Any]
    max_completion_tokens: Annotated[int, Field(ge=0)] | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: list[Any] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] | None = None


class TextFields(Fields):
    prompt: Any = ""
    echo: bool = False
    logprobs: TopCount | None = None

    def prompts(self) -> list[Any]:
        """A prompt is a text or a list of ids, and there may be a list of prompts."""
        several = isinstance(self.prompt, list) and self.prompt and isinstance(self.prompt[0], str | list)
        prompts: list[Any] = self.prompt if several else [self.prompt]
        if len(prompts) * self.n > MAX_CHOICES:
            message = f"prompt has {len(prompts)} entries and n is {self.n}. The limit is {MAX_CHOICES} choices in all."
            raise OptionError(message, "prompt")
        return prompts
