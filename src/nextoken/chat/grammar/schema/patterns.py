r"""A schema's `pattern`, which is in JavaScript's syntax, as a Lark terminal for the inside of a JSON string.

llguidance has no look-around, but it intersects (`&`) and negates (`~`). A look-ahead is an intersection with all that
follows it, and a look-behind with all that comes before. Anchors and `\b` are look-arounds too.
"""

import re
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby

import jsonschema_rs

_UNESCAPED = r"[^\x22\x5C\x00-\x1F\x7F]"
_ESCAPES = {'"': r"\x22", "\\": r"\x5C", "\n": "n", "\r": "r", "\t": "t", "\b": "b", "\f": "f"}
_SETS = {
    r"\d": "[0-9]",
    r"\D": "[^0-9]",
    r"\w": "[0-9A-Za-z_]",
    r"\W": "[^0-9A-Za-z_]",
    r"\s": r"[\s\x{FEFF}&&[^\x85]]",
    r"\S": r"[^\s\x{FEFF}]",
}
_ESCAPE = r"\\(?:[pPu]\{[^}]*\}|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|k<\w+>|.)"
_TOKEN = re.compile(
    rf"\[(?:\\.|[^\]\\])*\]|{_ESCAPE}|\((?:\?(?:<?[=!]|:|P?<\w+>)?)?|(?:[*+?]|\{{\d+(?:,\d*)?\}})\??|.", re.DOTALL
)


class UnsupportedError(Exception):
    """The pattern has syntax that is not translated here, such as a flag or a back-reference."""


@dataclass(frozen=True)
class Character:
    source: str  # a literal, an escape, a class or the dot


@dataclass(frozen=True)
class Group:
    options: tuple[tuple["Node", ...], ...]


@dataclass(frozen=True)
class Repeat:
    body: "Node"
    count: str  # as it is written: *, +, ? or {m,n}


@dataclass(frozen=True)
class Look:
    body: "Node"
    ahead: bool
    negative: bool


Node = Character | Group | Repeat | Look

_ANY, _WORD = Character(r"[\s\S]"), Character(r"\w")
_START, _END = Look(_ANY, ahead=False, negative=True), Look(_ANY, ahead=True, negative=True)
_BOUNDARIES = {r"\b": Look(Group(()), True, False), r"\B": Look(Group(()), True, True)}  # until `_settled`

_CHARACTER = rf"(?:{_UNESCAPED}|\x5C[{''.join(_ESCAPES.values())}])"
TEXT = f"/{_CHARACTER}*/"


@lru_cache(4096)
def matches(pattern: str, text: str) -> bool:
    return jsonschema_rs.is_valid({"pattern": pattern}, text)


def terminal(pattern: str) -> str:
    """The strings in which `pattern` is found. It may allow more, where look-arounds nest or repeat."""
    tokens = _TOKEN.findall(pattern)[::-1]
    return _either([_found(option) for option in _group(tokens).options])


def _group(tokens: list[str]) -> Group:
    """Parses up to a closing parenthesis. The next token is the list's last."""
    options: list[list[Node]] = [[]]
    while tokens and (token := tokens.pop()) != ")":
        nodes = options[-1]
        if token == "|":
            options.append([])
        elif token == "(?" or re.fullmatch(r"\\[1-9]|\\k<.*|\[.*\[:\w+:\]", token):
            raise UnsupportedError
        elif token[0] == "(":
            body = _group(tokens)
            nodes.append(Look(body, "<" not in token, token[-1] == "!") if token[-1] in "=!" else body)
        elif token[0] in "*+?{" and nodes:
            nodes.append(Repeat(nodes.pop(), token[0] + token[1:].rstrip("?")))
        else:
            nodes.append(({"^": _START, "$": _END} | _BOUNDARIES).get(token) or Character(token))
    return Group(tuple(tuple(_settled(nodes, at) for at in range(len(nodes))) for nodes in options))


def _settled(nodes: list[Node], at: int) -> Node:
    """A word boundary as a look to one side, given what the pattern has on the other."""
    node = nodes[at]
    if not isinstance(node, Look) or node not in _BOUNDARIES.values():
        return node
    for ahead, known in ((False, _edge(nodes[at + 1 :], 1)), (True, _edge(nodes[:at], -1))):
        if known in ({True}, {False}):
            return Look(_WORD, ahead, negative=known.pop() != node.negative)
    return Group(((),))


def _edge(nodes: list[Node] | tuple[Node, ...], step: int) -> set[bool | None]:
    """Whether their first character (or last, with a step of -1) is a word's. None: there may be no character."""
    found: set[bool | None] = {None}
    for node in nodes[::step]:
        if None not in found:
            break
        found.remove(None)
        match node:
            case Character(source):
                found |= {matches(r"\w", c) for c in (*map(chr, range(128)), source[-1]) if matches(source, c)}
            case Group(options):
                found = found.union(*(_edge(option, step) for option in options))
            case Repeat(body, count):
                found |= _edge([body], step) | ({None} if re.match(r"[*?]|\{0\b", count) else set())
            case Look():
                found.add(None)
    return found


def _found(nodes: tuple[Node, ...]) -> str:
    nodes = nodes[1:] if nodes[:1] == (_START,) else (Repeat(_ANY, "*"), *nodes)
    nodes = nodes[:-1] if nodes[-1:] == (_END,) else (*nodes, Repeat(_ANY, "*"))
    split = max((at + 1 for at, node in enumerate(nodes) if False in _sides(node)), default=0)
    found = f"({_joined(nodes[:split], '', ahead=False)} {_joined(nodes[split:], '', ahead=True)})"
    return f"({found} & {_joined(nodes, '', ahead=True)})" if True in _sides(Group((nodes[:split],))) else found


def _sides(node: Node) -> set[bool]:
    """Whether it looks ahead (True) or behind (False), outside of other look-arounds."""
    match node:
        case Group(options):
            return {side for option in options for part in option for side in _sides(part)}
        case Repeat(body):
            return _sides(body)
        case Look(ahead=ahead):
            return {ahead}
    return set()


def _joined(nodes: tuple[Node, ...], rest: str, ahead: bool) -> str:
    """The nodes and then `rest`, with look-aheads enforced; or `rest` and then the nodes, with look-behinds."""

    def join(near: str, far: str) -> str:
        return f"({near} {far})" if ahead else f"({far} {near})"

    runs = [(looks, list(run)) for looks, run in groupby(nodes, lambda node: ahead in _sides(node))]
    rest = rest or '""'
    for looks, run in reversed(runs) if ahead else runs:
        for node in (run[::-1] if ahead else run) if looks else [Group((tuple(run),))]:
            match node:
                case _ if not looks:
                    rest = join(f"/(?:{_regex(node)})/", rest)
                case Look(body, _, negative):
                    rest = f"({rest} & {'~' * negative}{_joined((body,), TEXT, ahead)})"
                case Group(options):
                    rest = _either([_joined(option, rest, ahead) for option in options])
                case Repeat(body, "?"):
                    rest = _either([_joined((body,), rest, ahead), rest])
                case Repeat(body):
                    rest = join(_repeated(node, ahead), rest)
    return rest


def _repeated(node: Repeat, ahead: bool) -> str:
    """A look-around in a repeat sees no further than its own round, except in the idiom `((?!x).)*`."""
    match node.body:
        case Group(((Look(banned, negative=True), Character()),)) if not _sides(banned):
            return f"(/{_regex(node)}/ & ~/{_CHARACTER}*{_regex(banned)}{_CHARACTER}*/)"
        case Group(options) if all(_is_local(part) for option in options for part in option):
            return _joined((node.body,), "", ahead) + node.count
    return f"/{_regex(node)}/"


def _is_local(node: Node) -> bool:
    """What it bans within a round is banned whatever lies beyond."""
    return node.negative and not _sides(node.body) if isinstance(node, Look) else not _sides(node)


def _either(options: list[str]) -> str:
    return f"({' | '.join(options)})"


def _regex(node: Node) -> str:
    """In Rust's syntax, without its look-arounds, and with characters spelled as JSON spells them."""
    match node:
        case Character(source):
            escapes = "".join(letter for character, letter in _ESCAPES.items() if matches(source, character))
            plain = f"[{_set(source)}&&{_UNESCAPED}]"
            return rf"(?:{plain}|\x5C[{escapes}])" if escapes else plain
        case Group(options):
            return f"(?:{'|'.join(''.join(map(_regex, option)) for option in options)})"
        case Repeat(body, count):
            return f"(?:{_regex(body)}){count}"
    return ""


def _set(source: str) -> str:
    if source in (".", "[^]", r"[\s\S]"):
        return r"[^\x{2028}\x{2029}]" if source == "." else r"[\s\S]"
    negated = source.startswith("[^")
    parts = re.findall(f"{_ESCAPE}|.", source[1 + negated : -1] if source[0] == "[" else source, re.DOTALL)
    members = []
    while parts:
        size = 3 if parts[1:2] == ["-"] and parts[2:] else 1
        members.append("-".join(map(_member, parts[:size:2])))
        del parts[:size]
    return f"[{'^' * negated}{''.join(members)}]"


def _member(part: str) -> str:
    if part[0] == "\\" and part[1:2].isalnum():
        return (_SETS | {r"\b": r"\x08", r"\0": r"\x00"}).get(part, part)
    return rf"\x{{{ord(part[-1]):X}}}"
