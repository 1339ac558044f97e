"""Constrained decoding (structured output): a schema, a regex or tools as a grammar that masks logits."""

from typing import Any


def __getattr__(name: str) -> Any:
    if name in ("Compiler", "json_rule", "regex_rule"):
        from nextoken.chat.grammar import compiler, rules

        markup = ("<tool_call>", "</tool_call>", "<|python_tag|>")
        return getattr(rules, name, lambda tokenizer: compiler.Compiler(tokenizer, markup))
    raise AttributeError(name)
