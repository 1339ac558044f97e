"""The calling convention: a kernel's tile and its arguments. `compiler/table.py` writes what is read here."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import wraps
from inspect import unwrap
from typing import Concatenate, ParamSpec, cast

from nextoken.backends.cpu.kernels.jit import Kernel
from nextoken.backends.cpu.kernels.vector import F32, I64, LANES, PTR, Operand, Value, integer, loop
from nextoken.backends.cpu.layouts import SPAN_FIELDS, TOKEN_FIELDS

Settings = ParamSpec("Settings")


@dataclass(frozen=True)
class Rows:
    """A buffer, seen from the tile's first row and column."""

    start: Value
    stride: Value

    def __getitem__(self, row: Operand) -> Value:
        return self.start.at(self.stride * row)

    def across(self, offset: Operand) -> "Rows":
        return Rows(self.start.at(offset), self.stride)


@dataclass(frozen=True)
class Record:
    """A row of a table of 64-bit words, by field name."""

    start: Value
    fields: tuple[str, ...]

    def __getitem__(self, field: str) -> Value:
        return self.start.at(8 * self.fields.index(field)).load(I64)

    def pointer(self, field: str) -> Value:
        return self.start.at(8 * self.fields.index(field)).load(PTR)


class Tile:
    """The rows and columns that one call covers. Arguments are taken in the order in which the call lists them."""

    def __init__(self, arguments: Value, thread: Value, row: Value, rows: Value, column: Value, columns: Value) -> None:
        self.thread, self.row, self.rows, self.column, self.columns = thread, row, rows, column, columns
        self._arguments, self._taken = arguments, 0

    def _next(self) -> Value:
        self._taken += 1
        return self._arguments.at(8 * (self._taken - 1))

    def integer(self) -> Value:
        return self._next().load(I64)

    def number(self) -> Value:
        """A float, in every lane."""
        return self._next().load(F32).splat()

    def pointer(self) -> Value:
        return self._next().load(PTR)

    def buffer(self) -> Rows:
        base = self.pointer()
        per_thread, per_row, unit, per_unit, stride = (self.integer() for _ in range(5))
        return Rows(base.at(self.thread * per_thread + self.row * per_row + self.column // unit * per_unit), stride)

    @contextmanager
    def vectors(self) -> Iterator[tuple[Value, Value]]:
        """Loop over (row, byte offset) of each vector of floats. The last may run on into the row's padding."""
        with loop(0, self.rows) as row, loop(0, self.columns * 4, 4 * LANES) as offset:
            yield row, offset


def token(table: Value, index: Value) -> Record:
    return Record(table.at(index * (8 * len(TOKEN_FIELDS))), TOKEN_FIELDS)


def span(table: Value, index: Value) -> Record:
    return Record(table.at(index * (8 * len(SPAN_FIELDS))), SPAN_FIELDS)


def kernel(body: Callable[Concatenate[Tile, Settings], None]) -> Callable[Settings, Kernel]:
    """`body(tile, *settings)` becomes a function from the settings to a `Kernel`."""

    @wraps(body)
    def emit(*values: Value) -> None:
        cast(Callable[..., None], body)(Tile(*values[:6]), *values[6:])

    def specialise(*settings: Hashable) -> Kernel:
        return Kernel(emit, settings)

    return cast(Callable[Settings, Kernel], specialise)


class _Part(Tile):
    def __init__(self, buffers: Sequence[Rows], rows: Operand, columns: Operand) -> None:
        self.rows, self.columns, self._buffers = integer(rows), integer(columns), iter(buffers)

    def buffer(self) -> Rows:
        return next(self._buffers)


def inline(other: Kernel, buffers: Sequence[Rows], rows: Operand, columns: Operand) -> None:
    """Trace, inside this kernel, another whose arguments are all buffers."""
    unwrap(other.emit)(_Part(buffers, rows, columns), *other.settings)
