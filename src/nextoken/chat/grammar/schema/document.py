"""A schema as a document: its validator, and where its `$ref`s lead. Nothing outside it is ever fetched."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

import jsonschema_rs

Schema = dict[str, Any] | bool

_BASE = "https://schema.invalid/"
_DATA = {"const", "enum", "default", "examples"}  # keywords that hold no schema
_MAPS = {"properties", "patternProperties", "$defs", "definitions", "dependentSchemas", "dependencies"}


class SchemaError(Exception):
    """Why a schema cannot be used."""


class Document:
    def __init__(self, text: str) -> None:
        self.root: dict[str, Any] = _parse(text)
        self._bases: dict[int, str] = {}
        self._named: dict[str, Any] = {_BASE: self.root}
        for schema, base in _subschemas(self.root, _BASE):
            self._bases[id(schema)] = base
            self._named.setdefault(base, schema)
            for anchor in (schema.get("$anchor"), schema.get("$dynamicAnchor"), urldefrag(_id(schema)).fragment):
                if anchor:
                    self._named[f"{base}#{anchor}"] = schema
            if isinstance(schema.get("pattern"), str):
                schema["pattern"] = _strict_pattern(schema["pattern"])
        self._validator = validator(self.root)

    def target(self, schema: dict[str, Any]) -> Schema:
        """What its `$ref` names."""
        address, fragment = urldefrag(schema["$ref"])
        address = urljoin(self._bases.get(id(schema), _BASE), address)
        try:
            if fragment and not fragment.startswith("/"):
                address, fragment = f"{address}#{fragment}", ""
            found: Any = self._named[address]
            for step in unquote(fragment).split("/")[1:]:
                found = found[int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            found = None
        if not isinstance(found, dict | bool):
            raise SchemaError(f"the $ref {schema['$ref']!r:.200} must point inside the schema")
        return found

    def violation(self, text: str) -> str:
        """How a JSON text breaks the schema, or nothing."""
        try:
            self._validator.validate(_parse(text))
        except (SchemaError, ValueError) as error:
            return _told(error)
        return ""


def validator(schema: dict[str, Any]) -> jsonschema_rs.Validator:
    """For the draft that it names or, since many name none or the wrong one, the latest that it is valid in."""
    bare = {key: value for key, value in schema.items() if key != "$schema"}
    drafts = ({"$schema": f"http://json-schema.org/draft-0{number}/schema#"} | bare for number in (7, 4))
    errors = []
    for attempt in (schema, bare, *drafts):
        try:
            return jsonschema_rs.validator_for(attempt, validate_formats=False, offline=True, base_uri=_BASE)
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            errors.append(error)
    outside = isinstance(getattr(errors[1], "kind", None), jsonschema_rs.ValidationErrorKind.Referencing)
    raise SchemaError("a $ref must point inside the schema. " * outside + _told(errors[1]))


def _told(error: Exception) -> str:
    if not isinstance(error, jsonschema_rs.ValidationError):
        return str(error)[:400]
    place = "".join(f"/{step}" for step in error.instance_path)
    message = error.message if len(error.message) <= 400 else f"{error.message[:200]}…{error.message[-200:]}"
    return (f"at {place[:200]}, {message}" if place else message).rstrip(".")


def _parse(text: str) -> Any:
    def finite(digits: str) -> float:
        if not math.isfinite(number := float(digits)):
            raise SchemaError(f"{digits[:40]} is not a finite number")
        return number

    return json.loads(text, parse_float=finite, parse_constant=finite)


def _id(schema: dict[str, Any]) -> str:
    return name if isinstance(name := schema.get("$id", schema.get("id")), str) else ""


def _subschemas(value: Any, base: str) -> Iterator[tuple[dict[str, Any], str]]:
    """Each with the address that its `$ref` is relative to."""
    if isinstance(value, list):
        for item in value:
            yield from _subschemas(item, base)
    elif isinstance(value, dict):
        yield value, (base := urljoin(base, urldefrag(_id(value)).url))
        for key, item in value.items():
            if key not in _DATA:
                yield from _subschemas([*item.values()] if key in _MAPS and isinstance(item, dict) else item, base)


def _strict_pattern(pattern: str) -> str:
    r"""JavaScript and Python let through `[\w-.]`, a lone brace and `\Z`, which a schema's dialect does not."""
    loose = {"{": r"\{", "}": r"\}", r"\A": "^", r"\Z": "$", r"\z": "$"}

    def strict(match: re.Match[str]) -> str:
        if match[0].startswith("["):
            return re.sub(r"(\\[dswDSW])-|\\.", lambda part: part[1] + r"\-" if part[1] else part[0], match[0])
        return loose.get(match[0], match[0])

    return re.sub(r"\[(?:\\.|[^\]\\])*\]|\\[pPux]\{[^}]*\}|\\.|\{\d+(?:,\d*)?\}|[{}]", strict, pattern)
