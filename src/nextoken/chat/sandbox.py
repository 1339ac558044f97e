"""Jinja's sandbox, with a budget of time and memory.

A chat template is a program from a stranger. Jinja's sandbox keeps it away from Python's internals, but lets it loop
for ever or double a string until memory runs out. Here every value that a template makes is paid for by its size, and
paying checks the clock. The few operations whose result can dwarf their operands pay before they run.
"""

import re
import time
from collections.abc import Callable, Iterator, Mapping, MappingView
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from nextoken.errors import PromptError

# A budget is a fixed part, and a part for each character of input.
CHARACTERS, CHARACTERS_PER_INPUT = 8_000_000, 100
SECONDS, SECONDS_PER_INPUT = 1.0, 5e-6

# These pad to any width or take quadratic time, and no chat template needs them.
_BARRED_FILTERS = ("batch", "center", "pprint", "round", "slice", "striptags", "sum", "urlize", "wordwrap")
_BARRED_METHODS = {"center", "encode", "expandtabs", "format_map", "ljust", "rjust", "to_bytes", "translate", "zfill"}


@dataclass
class _Budget:
    characters: float
    deadline: float
    payments: int = 0


_budget: ContextVar[_Budget] = ContextVar("budget")


@contextmanager
def budget(inputs: Any) -> Iterator[None]:
    """The allowance for one run of a template on these inputs."""
    size = _size(inputs, float("inf"))
    deadline = time.thread_time() + SECONDS + SECONDS_PER_INPUT * size
    token = _budget.set(_Budget(CHARACTERS + CHARACTERS_PER_INPUT * size, deadline))
    try:
        yield
    finally:
        _budget.reset(token)


def _spend(characters: float) -> None:
    left = _budget.get()
    left.characters -= max(characters, 0)
    if left.characters < 0:
        raise PromptError("The chat template makes far more text than it was given. Use another chat_template.")
    left.payments += 1
    if (left.payments % 16 == 0 or characters > 1000) and time.thread_time() > left.deadline:
        raise PromptError("The chat template runs for too long. Use another chat_template.")


def _size(value: Any, limit: float | None = None) -> int:
    """About how long a value is when printed. Counting stops at the limit."""
    if isinstance(value, str):
        return len(value)
    limit = _budget.get().characters if limit is None else limit
    size, pending = 0, [value]
    while pending and size <= limit:
        value = pending.pop()
        if isinstance(value, str):
            size += len(value)
        elif isinstance(value, int):
            size += (value.bit_length() // 64) ** 2  # multiplying long numbers is slow
        elif isinstance(value, range):
            size += len(value)
        elif isinstance(value, list | tuple | set | dict | MappingView):
            size += 8 * len(value)
            pending += [*value, *value.values()] if isinstance(value, dict) else list(value)  # type: ignore[arg-type]
    return size


def _paid(value: Any) -> Any:
    _spend(_size(value))
    return value


def _paid_slice(value: Any) -> Any:
    """A slice shares its items with the whole."""
    _spend(len(value) if isinstance(value, str | list | tuple) else 0)
    return value


def _growth(name: str, subject: Any, arguments: list[Any]) -> float:
    """A bound on what a filter or a string method may add to its subject."""
    if name == "replace" and len(arguments) > 1:
        return (str(subject).count(str(arguments[0])) + 1) * max(map(_size, arguments))
    if name == "join":
        return len(subject) * _size(arguments)
    if name == "indent":
        widths = [width if isinstance(width, int) else _size(width) for width in arguments]
        return (len(str(subject).splitlines()) + 1) * max([4, *widths])
    if name == "format":
        if (
            re.search(r"[%)][-+ #.\d]*(\*|\d{4})|\{[^{}]*:[^{}]*(\{|\d{4})", str(subject)[:4096])
            or _size(subject) > 4096
        ):
            return float("inf")
        return (str(subject).count("%") + str(subject).count("{")) * (_size(arguments) + 16)
    if name in ("trim", "strip", "lstrip", "rstrip", "rfind", "rindex", "rsplit", "rpartition"):
        return _size(subject) * (_size(arguments) // 256)  # time, not memory
    return 0


def _metered_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    at = 1 if hasattr(function, "jinja_pass_arg") else 0  # some filters take Jinja's context first

    @wraps(function)
    def metered(*arguments: Any, **keywords: Any) -> Any:
        subject, rest = arguments[at], arguments[at + 1 :]
        if name == "join":
            subject = _paid(list(subject))
        _spend(_growth(name, subject, [*rest, *(keywords[key] for key in sorted(keywords, reverse=True))]))
        result = function(*arguments[:at], subject, *rest, **keywords)
        return result if result is subject else _paid(result)

    return metered


class _Namespace(Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # its contents can grow after it has been paid for


class _Meter(NodeTransformer):
    """Rewrites a template so that it pays for each loop turn, comparison, new container and piece of output."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.Output | nodes.Concat):
            node.nodes = [self._through("paid", part) for part in node.nodes]
        elif isinstance(node, nodes.For):
            node.body.insert(0, nodes.ExprStmt(self._through("paid", nodes.Const(None))))
        elif isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice):
            return self._through("paid_slice", node)
        elif isinstance(node, nodes.List | nodes.Dict | nodes.Compare | nodes.Tuple):
            return node if getattr(node, "ctx", "load") != "load" else self._through("paid", node)
        return node

    @staticmethod
    def _through(name: str, node: nodes.Expr) -> nodes.Filter:
        return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class Sandbox(ImmutableSandboxedEnvironment):
    """Compile with `metered`; compile and render inside `budget`."""

    intercepted_binops = frozenset(("+", "*", "**", "%"))

    def __init__(self, filters: Mapping[str, Any], functions: Mapping[str, Any], **options: Any) -> None:
        super().__init__(optimized=False, **options)
        allowed = {
            name: function for name, function in (self.filters | dict(filters)).items() if name not in _BARRED_FILTERS
        }
        self.filters = {name: _metered_filter(name, function) for name, function in allowed.items()}
        # A filter that takes the context is never worked out while compiling, so it is paid for on every turn.
        self.filters["paid"] = jinja2.pass_context(lambda _, value: _paid(value))
        self.filters["paid_slice"] = jinja2.pass_context(lambda _, value: _paid_slice(value))
        self.tests["in"] = _metered_filter("in", jinja2.tests.test_in)
        self.globals.update(functions, namespace=_Namespace)
        del self.globals["lipsum"]

    def metered(self, source: str) -> jinja2.Template:
        tree = _Meter().visit(self.parse(source))
        return self.from_string(tree.set_lineno(1).set_environment(self))

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        barred = attr in _BARRED_METHODS and isinstance(obj, str | int)
        return not barred and super().is_safe_attribute(obj, attr, value)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        safe = super().wrap_str_format(value)
        if safe is not None:
            safe.__self__ = value.__self__  # type: ignore[attr-defined]
        return safe

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        subject, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
        if isinstance(subject, str) and name == "join" and arguments:
            arguments = (_paid(list(arguments[0])),)
            _spend(_growth(name, arguments[0], [subject]))
        elif isinstance(subject, str):
            given = [value for key, value in keywords.items() if key not in ("_loop_vars", "_block_vars")]
            _spend(_growth("format" if name == "format_map" else name, subject, [*arguments, *given]))
        elif isinstance(function, jinja2.runtime.Macro) and (function.catch_varargs or function.catch_kwargs):
            _paid([arguments, keywords])  # they become a tuple and a dict
        return _paid(super().call(context, function, *arguments, **keywords))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "*" and isinstance(left, int) != isinstance(right, int):
            count, repeated = (left, right) if isinstance(left, int) else (right, left)
            _spend(count * _size(repeated))
        elif operator == "**" and isinstance(left, int) and isinstance(right, int):
            _spend((left.bit_length() * right // 64) ** 2)
        elif operator == "%" and isinstance(left, str):
            _spend(_growth("format", left, [right]))
        return _paid(super().call_binop(context, operator, left, right))
