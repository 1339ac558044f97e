"""The fields of a request to OpenAI's Responses API, and the conversation that they hold."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from nextoken.errors import OptionError
from nextoken.server.conversation import Conversation
from nextoken.server.dialects.fields import (
    Effort,
    Entry,
    MaxTokens,
    Parts,
    ReplyFields,
    Tagged,
    TemplateFields,
    limit,
    thinks,
)
from nextoken.server.dialects.history import History, function
from nextoken.server.dialects.openai_fields import LABELS, StreamOptions, schema_of
from nextoken.server.fields import Fields


class Text(Entry):
    type: Literal["text", "input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


class Refusal(Entry):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


Content = Parts[Tagged[Text | Refusal]]


class Message(Entry):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content = Field(default_factory=list)


class Thinking(Entry):
    type: Literal["reasoning"]
    content: Content = Field(default_factory=list)
    summary: Content = Field(default_factory=list)


class Call(Entry):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str = ""


class CallOutput(Entry):
    type: Literal["function_call_output"]
    call_id: str | None = None
    output: Content = Field(default_factory=list)


def _items(given: Any) -> Any:
    """Text alone is a user's message, and a message may leave its type out."""
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not isinstance(items, list):
        return items
    return [item | {"type": item.get("type") or "message"} if isinstance(item, dict) else item for item in items]


class Tool(Fields):
    IGNORED = ("output_schema",)
    DEFAULT_ONLY: ClassVar = {"defer_loading": False, "allowed_callers": ["direct"]}

    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Named(Entry):
    type: Literal["function"]
    name: str


class Allowed(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[Tagged[Named]]


class Mode(Fields):
    type: Literal["auto", "none", "required"]


class Reasoning(Fields):
    IGNORED = ("summary", "generate_summary")  # the thought comes whole
    DEFAULT_ONLY: ClassVar = {"context": "auto", "mode": "standard"}

    effort: Effort | None = None


class TextOptions(Fields):
    DEFAULT_ONLY: ClassVar = {"verbosity": "medium"}

    format: dict[str, Any] = Field(default_factory=lambda: {"type": "text"})


class ResponsesFields(ReplyFields, TemplateFields):
    IGNORED = (*(LABELS - {"metadata"}), "client_metadata", "max_tool_calls")  # the last counts built-in tools only
    DEFAULT_ONLY: ClassVar = {"background": False, "truncation": "disabled", "top_logprobs": 0}

    input: Annotated[list[Tagged[Message | Thinking | Call | CallOutput]], Field(min_length=1), BeforeValidator(_items)]
    instructions: str | None = None
    max_output_tokens: MaxTokens | None = None
    tools: list[Tagged[Tool]] = Field(default_factory=list)
    tool_choice: Annotated[
        Tagged[Mode | Named | Allowed], BeforeValidator(lambda v: {"type": v} if isinstance(v, str) else v)
    ] = Mode(type="auto")
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: TextOptions = TextOptions()
    include: list[str] = Field(default_factory=list)
    metadata: dict[str, str] = Field(default_factory=dict)
    stream_options: StreamOptions = StreamOptions()
    previous_response_id: Any = None
    conversation: Any = None

    def read(self) -> Conversation:
        for name in self.model_fields_set & {"previous_response_id", "conversation"}:
            raise OptionError(f"{name} is not supported. Nothing is stored here, so send the whole conversation.", name)
        if "message.output_text.logprobs" in self.include:  # the others name what is never in a response
            raise OptionError("include cannot have message.output_text.logprobs. Use /v1/chat/completions.", "include")
        return Conversation(
            messages=self._messages(),
            tools=[function(tool.name, tool.description, tool.parameters) for tool in self.tools],
            tool_choice=self._choice(),
            parallel_tool_calls=self.parallel_tool_calls,
            template_arguments=self.chat_template_kwargs,
            thinking=thinks(self.reasoning.effort),
            options=self.options(json_schema=schema_of(self.text.format, self.text.format, "text.format")),
            max_tokens=limit(self.max_output_tokens),
            stream=self.stream,
        )

    def _messages(self) -> list[Any]:
        history = History()
        if self.instructions:
            history.say("system", [self.instructions])
        for item in self.input:
            match item:
                case Message():
                    history.say(item.role, (part.text for part in item.content))
                case Thinking():
                    history.think(part.text for part in item.content or item.summary)
                case Call():
                    history.call(item.call_id, item.name, item.arguments)
                case CallOutput():
                    history.result(item.call_id, (part.text for part in item.output))
        return history.finish()

    def _choice(self) -> Any:
        match self.tool_choice:
            case Named(name=name):
                return function(name)
            case Allowed(mode=mode, tools=tools):
                allowed = {"mode": mode, "tools": [function(tool.name) for tool in tools]}
                return {"type": "allowed_tools", "allowed_tools": allowed}
        return self.tool_choice.type
