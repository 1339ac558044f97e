"""Tool-call formats: the ways in which models write a call. Each is one entry of `FORMATS`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nextoken.chat.thinking import TAGS
from nextoken.chat.tools.syntax import Json, Literals, Syntax, Tags

SAMPLE_ID = "123456789"

JSON = Json()
PYTHON = Literals("()", "=", ", ")
QWEN_XML = Tags("\n<parameter=$key>", "</parameter>", padded=True)


@dataclass(frozen=True)
class CallFormat:
    """Calls are `opener before CALL between CALL ... after`, and each is `head ARGUMENTS tail`.

    $name is the function's name, $id a call's id, and $labelled an optional JSON pair that gives one. A model may leave
    out any line feed.
    """

    name: str
    opener: str  # where the reply's text ends
    head: str
    tail: str = ""
    between: str = ""
    before: str = ""
    after: str = ""
    syntax: Syntax = JSON
    alone: bool = False  # a call is the whole reply, and its opener is optional
    hint: str = ""  # text that gives this format away in a template that writes no calls
    listing: str = ""  # the system message's key for the tools, in a template that ignores `tools`

    def write(self, functions: Sequence[Mapping[str, Any]]) -> str:
        tail = self.tail.replace("$labelled", "")
        calls = self.between.join(self._call(function) + tail for function in functions)
        return f"{'' if self.alone else self.opener}{self.before}{calls}{self.after}"

    def sample(self, function: Mapping[str, Any]) -> str:
        """What any template of this format makes of one call, up to the end of its arguments."""
        return replace(self, tail="", after="").write([function])

    def _call(self, function: Mapping[str, Any]) -> str:
        head = self.head.replace("$id", SAMPLE_ID).replace("$name", function["name"])
        return head + self.syntax.write(function["arguments"])


_HEAD = '{"name": "$name", "arguments": '


def _each(name: str, opener: str, head: str, tail: str = "", gap: str = "", **others: Any) -> CallFormat:
    """Every call has the opener."""
    return CallFormat(name, opener, head, tail, gap + opener, **others)


def _listed(name: str, opener: str, closer: str = "", head: str = _HEAD, **others: Any) -> CallFormat:
    """The calls are a JSON list."""
    return CallFormat(name, opener, head, "$labelled}", ", ", "[", "]" + closer, **others)


HERMES = _each("Hermes", "<tool_call>", "\n" + _HEAD, "}\n</tool_call>", "\n", hint="<tool_call>")
LLAMA = CallFormat("Llama 3", "<|python_tag|>", '{"name": "$name", "parameters": ', "}", "\n", alone=True)

FORMATS = (
    HERMES,
    _each("Qwen XML", "<tool_call>", "\n<function=$name>", "\n</function>\n</tool_call>", "\n", syntax=QWEN_XML),
    _each("Ministral", "[TOOL_CALLS]", "$name[ARGS]"),
    _each("Mistral Small 3.2", "[TOOL_CALLS]", "$name[CALL_ID]$id[ARGS]"),
    _listed("Mistral", "[TOOL_CALLS]"),
    _listed("Phi-4", "<|tool_call|>", "<|/tool_call|>", hint="<|tool|>", listing="tools"),
    _listed("Granite 3", "<|tool_call|>", hint="<|tool_call|>"),
    CallFormat(
        "LFM2", "<|tool_call_start|>", "$name", "", ", ", "[", "]<|tool_call_end|>", PYTHON, hint="List of tools: "
    ),
    CallFormat(
        "OLMo 3", "<function_calls>", "$name", "", "\n", "", "</function_calls>", PYTHON,
        hint="<function_calls>", listing="functions",
    ),
    _each("Gemma 4", "<|tool_call>", "call:$name", "<tool_call|>", syntax=Literals("{}", ":", ",", '<|"|>')),
    _each(
        "GLM", "<tool_call>", "$name", "\n</tool_call>", "\n",
        syntax=Tags("\n<arg_key>$key</arg_key>\n<arg_value>", "</arg_value>"),
    ),
    _each(
        "Seed-OSS", "<seed:tool_call>", "\n<function=$name>", "\n</function>\n</seed:tool_call>", "\n",
        syntax=replace(QWEN_XML, padded=False),
    ),
    _each(
        "MiniCPM5", '<function name="', '$name">', "</function>", "\n", syntax=Tags('<param name="$key">', "</param>"),
    ),
    _listed("Apriel", "<tool_calls>", "</tool_calls>"),
    _each("Functionary", "<function=", "$name>", "</function>"),
    _listed("Nemotron", "<TOOLCALL>", "</TOOLCALL>"),
    _listed("Apertus", "<|tools_prefix|>", "<|tools_suffix|>", '{"$name": '),
    CallFormat("MiniMax M1", "<tool_calls>", "\n" + _HEAD, "}", after="\n</tool_calls>"),
    CallFormat(
        "MiniMax M2", "<minimax:tool_call>", '\n<invoke name="$name">', "\n</invoke>", after="\n</minimax:tool_call>",
        syntax=Tags('\n<parameter name="$key">', "</parameter>"),
    ),
    LLAMA,  # last, since it has no tag of its own
)  # fmt: skip

# A special token that is in this text is ordinary text to a grammar, so that calls and thoughts can be written.
MARKUP = " ".join(
    [each.opener + each.write([{"name": "", "arguments": {"": ""}}]) for each in FORMATS]
    + [tags.opener + tags.closer for tags in TAGS]
)
