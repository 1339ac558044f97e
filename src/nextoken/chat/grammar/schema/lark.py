"""A schema as a Lark grammar.

llguidance's own `%json` fixes the order of properties and refuses many keywords, so it gets only scalars. Its rules
take a 64-bit parameter, which here records the members written so far: any order costs one alternative for each.
"""

import json
from collections.abc import Iterable
from itertools import combinations
from typing import Any

from nextoken.chat.grammar.schema import scalars
from nextoken.chat.grammar.schema.branches import BANNED, TYPES, UNMATCHED, Branch, branches, values
from nextoken.chat.grammar.schema.distinct import CAPTURE
from nextoken.chat.grammar.schema.document import Document, Schema, SchemaError, validator
from nextoken.chat.grammar.schema.patterns import matches
from nextoken.chat.grammar.schema.scalars import Terminal, literal, sizes

BITS = 64
MAX_OVERLAPPING_PATTERNS = 4  # with more `patternProperties` than this, a key may match only one

_SCALAR_KEYWORDS = {"type", "const", "enum", "pattern", "minLength", "maxLength", "multipleOf"}
_SCALAR_KEYWORDS |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}


def to_lark(document: Document) -> str:
    writer = _Writer(document)
    if not (start := writer.value([document.root])):
        raise SchemaError("no value can meet it")
    return "\n".join([f"start: {start}", f'distinct[capture="{CAPTURE}"]: "["', *writer.lines])


class _Writer:
    """Its methods return a rule's name or body, or None where no value will do."""

    def __init__(self, document: Document) -> None:
        self.lines: list[str] = []
        self._document = document
        self._names: dict[str, str] = {}  # by body
        self._values: dict[str, str | None] = {}  # by schema

    def value(self, schemas: list[Schema]) -> str | None:
        """A value that meets all of `schemas`."""
        schemas = [*{json.dumps(schema): schema for schema in schemas if schema is not True}.values()]
        key = json.dumps(schemas)
        if key not in self._values:
            name = self._values[key] = f"value_{len(self._values)}"  # named first, since it may hold itself
            options = [body for branch in branches(self._document, schemas) for body in self._branch(branch) if body]
            self.lines.append(f"{name}: {' | '.join(dict.fromkeys(map(self._named, options))) or '/[a&&b]/'}")
            if not options:
                self._values[key] = None
        return self._values[key]

    def _named(self, body: str) -> str:
        if body not in self._names:
            name = self._names[body] = f"{'PART' if isinstance(body, Terminal) else 'part'}_{len(self._names)}"
            self.lines.append(f"{name}: {body}")
        return self._names[body]

    def _branch(self, branch: Branch) -> Iterable[str | None]:
        if (listed := _listed(branch)) is not None:
            return [Terminal(" | ".join(map(literal, listed)))]
        kinds = _kinds(branch)
        simple = _allowed(branch, [True, False, None])
        return [
            self._object(branch) if "object" in kinds else None,
            self._array(branch) if "array" in kinds else None,
            scalars.string(branch) if "string" in kinds else None,
            *(scalars.numbers(branch, whole="number" not in kinds) if "integer" in kinds else ()),
            Terminal(" | ".join(map(literal, simple))),
        ]

    def _array(self, branch: Branch) -> str | None:
        least, most = sizes(branch, "Items")
        layouts = [_layout(part) for part in branch]
        rest = [rest for _, rest in layouts]
        fixed = max((len(first) for first, _ in layouts), default=0)
        # What it must contain comes first.
        wanted = [(part["contains"], part.get("minContains", 1)) for part in branch if "contains" in part]
        wanted = wanted[:1] if not fixed and not any(values(branch, "uniqueItems")) else []
        places = [[first[at] if at < len(first) else rest for first, rest in layouts] for at in range(fixed)]
        places += [[*rest, schema] for schema, count in wanted for _ in range(min(int(count), BITS))]
        least = max(least, len(places) - fixed)
        items = [self.value(place) for place in places[:most]]
        item = self.value(rest) if all(items) else None
        if not item:
            items = items[: [*items, None].index(None)]
            most = len(items)
        if most is not None and least > most:
            return None
        if most == 0:
            return '"[" "]"'
        opener = '"["'
        if not items and any(values(branch, "uniqueItems")):
            options = branches(self._document, rest)
            if choices := _choices(options):
                return self._subset(choices, least, most)
            if not any(_kinds(option) & {"array", "object"} and _listed(option) is None for option in options):
                opener = "distinct"
        items = items or [item]
        more = "" if most is None else most - len(items)
        body = f'(", " {item}){{{max(least - len(items), 0)},{more}}}' if more != 0 else ""
        for at in reversed(range(len(items))):
            body = f"""{'", "' if at else ""} {items[at]} {body}"""
            body = body if at < least else self._named(body) + "?"
        return f'{opener} {body} "]"'

    def _subset(self, choices: list[Any], least: int, most: int | None) -> str | None:
        """An array of distinct choices."""
        texts = list(dict.fromkeys(map(literal, choices)))
        if least > len(texts):
            return None
        name = f"set_{len(self.lines)}"
        self._parametric(name, [(f"{text} {name}_on::set_bit({i})", f"bit_clear({i})") for i, text in enumerate(texts)])
        more = _fewer("_", min(most or BITS, len(texts)))
        self._parametric(f"{name}_on", [(f'", " {name}::_', more), ('"]"', f"not({_fewer('_', least)})")])
        return f'"[" {name}::0' if least else f'"[" {name}::0 | "[" "]"'

    def _object(self, branch: Branch) -> str | None:
        """Required properties come in the order listed, optional ones anywhere, and others after the required."""
        needed = dict.fromkeys(name for names in values(branch, "required") for name in names)
        listed = dict.fromkeys(name for properties in values(branch, "properties") for name in properties) | needed
        keys = branches(self._document, values(branch, "propertyNames"))
        if all(_listed(key) is not None for key in keys):  # a record with fixed keys
            listed |= dict.fromkeys(name for key in keys for name in _listed(key) or () if isinstance(name, str))
        required, optional = list[str](), list[str]()
        for name in listed:
            if any(_allowed(key, [name]) for key in keys) and (value := self.value(_property(branch, name))):
                (required if name in needed else optional).append(f'{literal(name)} ": " {value}')
            elif name in needed:
                return None
        extra = " | ".join(self._extras(branch, [key for key in keys if _listed(key) is None], list(listed)))
        least, most = sizes(branch, "Properties")
        least, most = max(least - len(required), 0), None if most is None else most - len(required)
        if (most is not None and least > most) or (least > len(optional) and not extra):
            return None
        if most == 0:
            optional, extra = [], ""
        extra = extra and self._named(extra)
        if optional:
            return self._members(required, optional, extra, least, most)
        members = ' ", " '.join(required)
        if extra and required:
            members += f' (", " {extra}){{{least},{most or ""}}}'
        elif extra:
            more = f'(", " {extra}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}' if most != 1 else ""
            members = f"({extra} {more}){'' if least else '?'}"
        return f'"{{" {members} "}}"'

    def _members(self, required: list[str], optional: list[str], extra: str, least: int, most: int | None) -> str:
        """The parameter's low bits count required members, and then each optional one has a bit while there are any.

        `least` and `most` bound the optional members.
        """
        name, low = f"members_{len(self.lines)}", max(len(required).bit_length(), 1)
        count, seen = f"[0:{low}]", f"[{low}:{min(low + len(optional), BITS)}]"
        complete = f"eq({count}, {len(required)})"
        room = _fewer(seen, min(most or BITS, len(optional)))
        enough = f"bit_count_ge({seen}, {min(least, len(optional), BITS - low)})"
        options = [(f"{member} {name}_on::incr({count})", f"eq({count}, {at})") for at, member in enumerate(required)]
        for bit, member in enumerate(optional, low):
            if bit < BITS:
                options.append((f"{member} {name}_on::set_bit({bit})", f"and(bit_clear({bit}), {room})"))
            else:
                options.append((f"{member} {name}_on::_", room))
        more = f"or(not({complete}), {room})"
        if extra and most is None:
            options.append((f"{extra} {name}_on::_", complete))
            more = "true"
        self._parametric(name, options)
        self._parametric(f"{name}_on", [(f'", " {name}::_', more), ('"}"', f"and({complete}, {enough})")])
        return f'"{{" {name}::0' + ("" if required or least else ' | "{" "}"')

    def _extras(self, branch: Branch, keys: list[Branch], listed: list[str]) -> Iterable[str]:
        """Members that the schema does not name, by the `patternProperties` that their keys match."""
        patterns = list(dict.fromkeys(pattern for some in values(branch, "patternProperties") for pattern in some))
        overlap = len(patterns) if len(patterns) <= MAX_OVERLAPPING_PATTERNS else 1
        for matched in (some for size in range(overlap + 1) for some in combinations(patterns, size)):
            if value := self.value(_applying(branch, None, matched)):
                rules: Branch = [{"pattern" if pattern in matched else UNMATCHED: pattern} for pattern in patterns]
                names = (scalars.string([*key, *rules, {BANNED: listed}]) for key in keys if "string" in _kinds(key))
                yield from (f'{self._named(name)} ": " {value}' for name in names if name)

    def _parametric(self, name: str, options: list[tuple[str, str]]) -> None:
        self.lines.append(f"{name}::_ : " + "\n | ".join(f"{body} %if {condition}" for body, condition in options))


def _fewer(bits: str, count: int) -> str:
    """The condition that fewer than `count` of these bits are set."""
    return f"bit_count_le({bits}, {count - 1})" if count else "not(true)"


def _kinds(branch: Branch) -> set[str]:
    kinds = {*TYPES, "integer"}
    for named in values(branch, "type"):
        named = {named} if isinstance(named, str) else set(named)
        kinds &= named | ({"integer"} if "number" in named else set())
    return kinds


def _listed(branch: Branch) -> list[Any] | None:
    """The values that it allows, if it lists them."""
    lists = [[value] for value in values(branch, "const")] + values(branch, "enum")
    return _allowed(branch, lists[0]) if lists else None


def _choices(options: list[Branch]) -> list[Any] | None:
    """Every value that they allow, if there are few."""
    found: list[Any] = []
    for branch in options:
        if (listed := _listed(branch)) is None:
            kinds, (low, high) = _kinds(branch), scalars.whole_range(scalars.bounds(branch))
            listed = [True, False, None]
            if kinds == {"integer"} and low is not None and high is not None and high - low < BITS:
                listed = [*range(low, high + 1)]
            elif kinds - {"boolean", "null"}:
                return None
        found += _allowed(branch, listed)
    return found if len(found) <= BITS else None


def _allowed(branch: Branch, candidates: list[Any]) -> list[Any]:
    parts = [
        {k: v for k, v in part.items() if k in _SCALAR_KEYWORDS and (k == "const" or type(v) is not bool)}
        for part in branch
    ]
    parts += [{"not": {"enum": banned}} for banned in values(branch, BANNED)]
    parts += [{"not": {"pattern": pattern}} for pattern in values(branch, UNMATCHED)]
    return list(filter(validator({"allOf": [{}, *parts]}).is_valid, candidates))


def _layout(part: dict[str, Any]) -> tuple[list[Schema], Schema]:
    """The schemas of an array's first items, and of the rest."""
    if isinstance(part.get("items"), list):
        return part["items"], part.get("additionalItems", True)
    return part.get("prefixItems", []), part.get("items", True)


def _property(branch: Branch, name: str) -> list[Schema]:
    patterns = (pattern for some in values(branch, "patternProperties") for pattern in some)
    return _applying(branch, name, tuple(pattern for pattern in patterns if matches(pattern, name)))


def _applying(branch: Branch, name: str | None, matched: tuple[str, ...]) -> list[Schema]:
    """The schemas for the value of a key with this name, or an unlisted one, that matches these patterns."""
    found: list[Schema] = []
    for part in branch:
        own = [schema for pattern, schema in part.get("patternProperties", {}).items() if pattern in matched]
        own += [part["properties"][name]] if name in part.get("properties", {}) else []
        found += own or values([part], "additionalProperties")
    return found or values(branch, "unevaluatedProperties")
