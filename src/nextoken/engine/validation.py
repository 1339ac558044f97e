"""The check on a finished reply: its answer and its calls' arguments, each against its schema."""

import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nextoken.chat.grammar.compiler import Grammar
from nextoken.chat.grammar.rules import schema_text
from nextoken.chat.reply import ReplyReader
from nextoken.sampling import Constraint

if TYPE_CHECKING:
    from nextoken.chat.tools.offer import Tools


def schema_check(grammar: Constraint | None, json_schema: Any, tools: "Tools | None") -> Callable[[str, bool], None]:
    """A `Request.check`. It runs in the grammar's worker, since a user's pattern can take any time."""
    assert isinstance(grammar, Grammar)
    answer = None if json_schema is None else schema_text(json_schema, "json_schema")
    parameters = {name: schema_text(schema, "tools") for name, schema in tools.parameters.items()} if tools else {}

    def check(text: str, whole: bool) -> None:
        """An answer that was cut short is no value, but the calls before the cut are."""
        reader = ReplyReader(tools.parser(0) if tools else None)
        reader.push(text)
        reader.finish()
        for call in reader.tool_calls:
            grammar.validate(parameters[call.name], json.dumps(call.arguments), f"The call to {call.name}")
        if answer and whole and not reader.tool_calls:
            grammar.validate(answer, reader.text, "The reply")

    return check
