"""A schema's logic (`$ref`, `allOf`, `anyOf`, `oneOf`, `not`, `if`, dependencies) in disjunctive normal form.

A branch is a list of schemas that all hold, of which only the plain keywords remain to be read. Where the logic cannot
be written that way the branches allow too much, and the validator has the last word.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from nextoken.chat.grammar.schema.document import Document, Schema

Branch = list[dict[str, Any]]

TYPES = ("object", "array", "string", "number", "boolean", "null")
BANNED, UNMATCHED = "\0banned", "\0unmatched"  # keywords of our own: the opposites of `enum` and `pattern`
MAX_BRANCHES = 256  # past this, a further choice multiplies them no more, and is left to the validator

_NOTES = {"title", "description", "default", "examples", "$comment", "deprecated"}
_OPPOSITE_BOUNDS = {
    "minimum": "exclusiveMaximum",
    "maximum": "exclusiveMinimum",
    "exclusiveMinimum": "maximum",
    "exclusiveMaximum": "minimum",
}
_SIZES = {"Length": "string", "Items": "array", "Properties": "object"}


def values(branch: Branch, keyword: str) -> list[Any]:
    return [part[keyword] for part in branch if keyword in part]


def branches(document: Document, schemas: Iterable[Schema], within: frozenset[int] = frozenset()) -> list[Branch]:
    """The ways to meet all of `schemas`. One that is `within` itself has no value."""
    found: list[Branch] = [[]]
    for schema in schemas:
        if schema is False or id(schema) in within:
            return []
        if schema is not True:
            for options in _choices(document, schema, within | {id(schema)}):
                if min(len(found), len(options)) <= 1 or len(found) * len(options) <= MAX_BRANCHES:
                    found = [[*{id(p): p for p in first + second}.values()] for first in found for second in options]
    return found


def _choices(document: Document, schema: dict[str, Any], within: frozenset[int]) -> Iterator[list[Branch]]:
    """A value takes one branch from each of these."""

    def either(*options: list[Schema]) -> list[Branch]:
        return [branch for option in options for branch in branches(document, option, within)]

    if schema.keys() - _NOTES - {"$ref", "allOf", "anyOf", "oneOf"}:
        yield [[schema]]
    if "$ref" in schema:
        yield either([document.target(schema)])
    yield either(schema.get("allOf", []))
    if "anyOf" in schema:
        options = either(*([option] for option in schema["anyOf"]))
        yield _tagged(options) if "discriminator" in schema else options
    if ones := schema.get("oneOf"):
        # Options that only say which keys are there exclude each other by the keys that are not.
        exclusive = all(isinstance(option, dict) and option.keys() - _NOTES == {"required"} for option in ones)
        yield _tagged(
            either(*([one, *(_opposite(o) for o in ones if o is not one)] if exclusive else [one] for one in ones))
        )
    if "not" in schema:
        yield either([_opposite(schema["not"])])
    if "if" in schema:
        yield either([schema["if"], schema.get("then", True)], [_opposite(schema["if"]), schema.get("else", True)])
    for keyword in ("dependentRequired", "dependentSchemas", "dependencies"):
        for name, needs in schema.get(keyword, {}).items():
            present = [{"required": [name]}, {"required": needs} if isinstance(needs, list) else needs]
            yield either([{"properties": {name: False}}], present)


def _tagged(options: list[Branch]) -> list[Branch]:
    """A union's tag must be written even if it has a default, or no reader could tell which option is meant."""
    tags = [
        {
            name
            for properties in values(option, "properties")
            for name, schema in properties.items()
            if isinstance(schema, dict) and schema.keys() & {"const", "enum"}
        }
        for option in options
    ]
    shared = sorted(set.intersection(*filter(None, tags))) if any(tags) else []
    return [[*option, {"required": shared}] if own else option for option, own in zip(options, tags, strict=True)]


def _opposite(schema: Schema) -> Schema:
    """Allows every value that `schema` rejects: one that breaks any of its keywords."""
    if isinstance(schema, bool):
        return not schema
    return {"anyOf": [way for key, value in schema.items() if key not in _NOTES for way in _breaking(key, value)]}


def _breaking(keyword: str, value: Any) -> list[Schema]:
    match keyword:
        case "type":
            return [{"type": [kind for kind in TYPES if kind not in ([value] if isinstance(value, str) else value)]}]
        case "const" | "enum":
            return [{BANNED: [value] if keyword == "const" else value}]
        case "pattern":
            return [{"type": "string", UNMATCHED: value}]
        case "required":
            return [{"type": "object", "properties": {name: False}} for name in value]
        case "properties":
            return [{"type": "object", "required": [name], keyword: {name: _opposite(value[name])}} for name in value]
        case "not":
            return [value]
        case "anyOf":
            return [{"allOf": [_opposite(option) for option in value]}]
        case "allOf":
            return [_opposite(part) for part in value]
        case _ if keyword in _OPPOSITE_BOUNDS and not isinstance(value, bool):
            return [{"type": "number", _OPPOSITE_BOUNDS[keyword]: value}]
        case _ if keyword[:3] == "max" and (size := keyword[3:]) in _SIZES:
            return [{"type": _SIZES[size], f"min{size}": value + 1}]
        case _ if keyword[:3] == "min" and (size := keyword[3:]) in _SIZES:
            return [{"type": _SIZES[size], f"max{size}": value - 1}] if value else []
    return [True]
