"""The fields of OpenAI's two completion requests."""

from typing import Annotated, Any, ClassVar

from pydantic import Field

from nextoken.errors import OptionError
from nextoken.server import fields
from nextoken.server.dialects.fields import Effort, MaxTokens, ReplyFields, TemplateFields

MAX_CHOICES = 128  # n times the number of prompts
MAX_TOP_LOGPROBS = 20

TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]

LABELS = {
    *("user", "safety_identifier", "metadata", "store", "service_tier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
}


class StreamOptions(fields.Fields):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None


class Fields(ReplyFields):
    """What the two routes share."""

    IGNORED = LABELS
    DEFAULT_ONLY: ClassVar = {
        "best_of": 1,
        "suffix": "",
        "modalities": ["text"],
        "verbosity": "medium",
        "functions": [],
    }

    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: MaxTokens | None = None
    stop: Any = None
    response_format: dict[str, Any] = Field(default_factory=lambda: {"type": "text"})


def schema_of(format: dict[str, Any], named: Any, field: str) -> dict[str, Any] | None:
    """The schema that a response's `format` asks for. `named` is the object with its name and its schema, if any."""
    match format, named:
        case {"type": "text"}, _:
            return None
        case {"type": "json_object"}, _ if len(format) == 1:
            return {"type": "object"}
        case {"type": "json_schema"}, {"schema": dict(schema)}:
            return schema
        case {"type": "json_schema"}, dict() | None if format.get("schema") is (named or {}).get("schema") is None:
            return {"type": "object"}
    where = "schema" if named is format else "json_schema.schema"
    raise OptionError(f"{field} must have the type text, json_object, or json_schema with an object in {where}.", field)


class ChatFields(Fields, TemplateFields):
    messages: list[Any]
    max_completion_tokens: MaxTokens | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: list[Any] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    # vLLM's:
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None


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
