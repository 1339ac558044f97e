"""The fields of a request to Anthropic's Messages API, and the conversation that they hold."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from nextoken.server.conversation import Conversation
from nextoken.server.dialects.fields import Entry, MaxTokens, Parts, ReplyFields, Tagged, TemplateFields, limit
from nextoken.server.dialects.history import History, function
from nextoken.server.fields import Fields


class Text(Entry):
    type: Literal["text"]
    text: str


class Thinking(Entry):
    type: Literal["thinking"]
    thinking: str = ""


class ToolUse(Entry):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ToolResult(Entry):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Parts[Tagged[Text]] = Field(default_factory=list)
    is_error: bool = False
    status: str | None = None


class User(Entry):
    role: Literal["user", "system"]
    content: Parts[Tagged[Text | ToolResult]]


class Assistant(Entry):
    role: Literal["assistant"]
    content: Parts[Tagged[Text | Thinking | ToolUse]] = Field(default_factory=list)


class Tool(Fields):
    IGNORED = ("cache_control", "strict", "eager_input_streaming")  # every call is strict, and streams as it is made
    DEFAULT_ONLY: ClassVar = {"defer_loading": False, "allowed_callers": ["direct"]}

    type: Literal["custom"]
    name: str
    description: str | None = None
    input_schema: dict[str, Any]


def _typed(tool: Any) -> Any:
    return tool | {"type": tool.get("type") or "custom"} if isinstance(tool, dict) else tool


class Mode(Fields):
    type: Literal["auto", "any", "none"]
    disable_parallel_tool_use: bool = False


class Named(Fields):
    type: Literal["tool"]
    name: str
    disable_parallel_tool_use: bool = False


class ThinkingOptions(Fields):
    IGNORED = ("budget_tokens",)  # a target, which open models cannot be given; max_tokens is the limit

    type: Literal["enabled", "adaptive", "disabled"]
    display: Literal["summarized", "omitted"] = "summarized"


class Format(Fields):
    type: Literal["json_schema"]
    given: dict[str, Any] = Field(alias="schema")


class OutputOptions(Fields):
    IGNORED = ("effort",)

    format: Format | None = None


class MessagesFields(ReplyFields, TemplateFields):
    IGNORED = ("metadata", "cache_control", "service_tier", "speed", "inference_geo", "user_profile_id", "workspace_id")
    DEFAULT_ONLY: ClassVar = {
        "mcp_servers": [],
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},  # clears nothing
    }

    messages: list[Annotated[User | Assistant, Field(discriminator="role")]]
    system: Parts[Tagged[Text]] = Field(default_factory=list)
    max_tokens: MaxTokens | None = None
    stop_sequences: list[str] | None = None
    tools: list[Annotated[Tagged[Tool], BeforeValidator(_typed)]] = Field(default_factory=list)
    tool_choice: Tagged[Mode | Named] = Mode(type="auto")
    thinking: ThinkingOptions = ThinkingOptions(type="disabled")
    output_config: OutputOptions = OutputOptions()
    output_format: Format | None = None  # the older place of output_config.format

    def read(self) -> Conversation:
        choice, format = self.tool_choice, self.output_config.format or self.output_format
        messages = self._messages()
        left_to_template = self.chat_template_kwargs and "thinking" not in self.model_fields_set
        return Conversation(
            messages=messages,
            continue_final_message=bool(messages) and messages[-1]["role"] == "assistant",
            tools=[function(tool.name, tool.description, tool.input_schema) for tool in self.tools],
            tool_choice=function(choice.name) if isinstance(choice, Named) else choice.type.replace("any", "required"),
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            template_arguments=self.chat_template_kwargs,
            thinking=None if left_to_template else self.thinking.type != "disabled",
            options=self.options(self.stop_sequences, format and format.given),
            max_tokens=limit(self.max_tokens),
            stream=self.stream,
        )

    def _messages(self) -> list[Any]:
        """Consecutive messages of one role are one turn."""
        history = History()
        if any(part.text for part in self.system):
            history.say("system", (part.text for part in self.system))
        for message in self.messages:
            if not message.content:
                history.say(message.role, [], joins=True)
            for block in message.content:
                match block:
                    case Text():
                        history.say(message.role, [block.text], joins=True)
                    case Thinking():
                        history.think([block.thinking])
                    case ToolUse():
                        history.call(block.id, block.name, block.input)
                    case ToolResult():  # a template has no other way to show a failure
                        failed = block.is_error or block.status == "failed"
                        texts = ["Error:"] * failed + [part.text for part in block.content]
                        history.result(block.tool_use_id, texts)
        return history.finish()
