"""The kernel language: SIMD code written as Python expressions, and traced to LLVM IR.

Python loops unroll while a kernel is traced, so a register tile is a plain list. `loop`, `when` and `repeat`
become machine loops and branches. Nothing is reassociated or contracted: the arithmetic is exactly as written.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from nextoken.backends.cpu.kernels.isa import Isa

Type = Any  # one of llvmlite's
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32, PTR, VOID = ir.HalfType(), ir.FloatType(), ir.PointerType(), ir.VoidType()
LANES = 16


class _Bfloat(ir.Type):  # type: ignore[misc]
    """llvmlite has no name for it."""

    def _to_string(self) -> str:
        return "bfloat"


BF16 = _Bfloat()


def vector(element: Type, lanes: int = LANES) -> Type:
    return ir.VectorType(element, lanes)


VF, VI = vector(F32), vector(I32)


class _Tracing(threading.local):
    module: Any
    builder: Any
    isa: Isa


_now = _Tracing()


def isa() -> Isa:
    """The instruction set that is being traced for."""
    return _now.isa


def _element(kind: Type) -> Type:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def const(kind: Type, number: float | Sequence[float]) -> "Value":
    if isinstance(kind, ir.VectorType) and not isinstance(number, Sequence):
        splat = ir.FormattedConstant(kind, "")  # a list of lanes would make tracing several times slower
        splat.constant = f"splat ({ir.Constant(kind.element, number)})"
        return Value(splat)
    return Value(ir.Constant(kind, number))


def _arithmetic(on_ints: str, on_floats: str = "", swap: bool = False) -> Callable[["Value", "Operand"], "Value"]:
    def method(self: "Value", other: "Operand") -> "Value":
        pair = [self.raw, self.like(other).raw]
        name = on_floats if _element(self.type) == F32 else on_ints
        return Value(getattr(_now.builder, name)(*(pair[::-1] if swap else pair)))

    return method


def _comparison(sign: str) -> Callable[["Value", "Operand"], "Value"]:
    def method(self: "Value", other: "Operand") -> "Value":
        compare = _now.builder.fcmp_ordered if _element(self.type) == F32 else _now.builder.icmp_signed
        return Value(compare(sign, self.raw, self.like(other).raw))

    return method


class Value:
    """A number, a vector or a pointer in the code being traced. `>>`, `//` and `%` are unsigned."""

    def __init__(self, raw: Any) -> None:
        self.raw, self.type = raw, raw.type

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", swap=True)
    __truediv__, __rtruediv__ = _arithmetic("", "fdiv"), _arithmetic("", "fdiv", swap=True)
    __floordiv__, __mod__ = _arithmetic("udiv"), _arithmetic("urem")
    __and__, __or__, __xor__ = _arithmetic("and_"), _arithmetic("or_"), _arithmetic("xor")
    __lshift__, __rshift__, shift_signed = _arithmetic("shl"), _arithmetic("lshr"), _arithmetic("ashr")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    equals = _comparison("==")

    def __bool__(self) -> bool:
        raise TypeError("a traced value is only known when the kernel runs; use `when` or `select`")

    def like(self, other: "Operand") -> "Value":
        return other if isinstance(other, Value) else const(self.type, other)

    def to(self, how: str, element: Type) -> "Value":
        """Convert each lane with an LLVM cast, such as "sitofp" or "trunc"."""
        kind = vector(element, self.type.count) if isinstance(self.type, ir.VectorType) else element
        return Value(getattr(_now.builder, how)(self.raw, kind))

    def bits(self, kind: Type) -> "Value":
        return Value(_now.builder.bitcast(self.raw, kind))

    def splat(self, lanes: int = LANES) -> "Value":
        one = _now.builder.insert_element(ir.Constant(vector(self.type, 1), ir.Undefined), self.raw, I32(0))
        return Value(one).shuffle([0] * lanes)

    def shuffle(self, order: Sequence[int], other: "Value | None" = None) -> "Value":
        """Lanes by index, counting on into `other`."""
        mask = ir.Constant(vector(I32, len(order)), list(order))
        return Value(_now.builder.shuffle_vector(self.raw, (self if other is None else other).raw, mask))

    def lane(self, index: "Operand" = 0) -> "Value":
        return Value(_now.builder.extract_element(self.raw, integer(index).raw))

    def at(self, offset: "Operand") -> "Value":
        """This pointer, `offset` bytes on."""
        return Value(_now.builder.gep(self.raw, [integer(offset).raw], source_etype=I8))

    def load(self, kind: Type = VF) -> "Value":
        return Value(_now.builder.load(self.raw, typ=kind, align=1))

    def store(self, value: "Value") -> None:
        _now.builder.store(value.raw, self.raw, align=1)

    def atomic(self, how: str, value: "Operand") -> "Value":
        """Change the 64-bit word here with an operation such as "add"; returns what it held."""
        return Value(_now.builder.atomic_rmw(how, self.raw, integer(value).raw, "seq_cst"))

    def exchange_if(self, expected: "Value", value: "Value") -> "Value":
        """Replace the word here if it is still `expected`; returns whether it was."""
        return Value(_now.builder.extract_value(_now.builder.cmpxchg(self.raw, expected.raw, value.raw, "seq_cst"), 1))

    def load_atomic(self) -> "Value":
        return Value(_now.builder.load_atomic(self.raw, "seq_cst", 8, typ=I64))


Operand = Value | float


def integer(value: Operand) -> Value:
    return value if isinstance(value, Value) else const(I64, value)


def select(condition: Value, yes: Value, no: Operand) -> Value:
    return Value(_now.builder.select(condition.raw, yes.raw, yes.like(no).raw))


def scratch(size: int) -> Value:
    """A pointer to `size` bytes on the stack."""
    with _now.builder.goto_entry_block():
        slot = _now.builder.alloca(I8, size)
    slot.align, slot.type = 64, PTR
    return Value(slot)


class Var:
    """A value that a machine loop updates; LLVM keeps it in a register."""

    def __init__(self, value: Operand) -> None:
        value = integer(value)
        with _now.builder.goto_entry_block():
            self._slot = _now.builder.alloca(value.type)
        self._slot.type = PTR  # llvmlite 0.45, the last for Intel Macs, writes a pointer to a pointer wrongly
        self.set(value)

    def set(self, value: Operand) -> None:
        _now.builder.store(integer(value).raw, self._slot)

    def get(self) -> Value:
        return Value(_now.builder.load(self._slot, typ=self._slot.allocated_type))


@contextmanager
def repeat(condition: Callable[[], Value]) -> Iterator[None]:
    """A while loop."""
    builder = _now.builder
    test, body, done = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    builder.cbranch(condition().raw, body, done)
    builder.position_at_end(body)
    yield
    builder.branch(test)
    builder.position_at_end(done)


@contextmanager
def loop(start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
    index = Var(start)
    with repeat(lambda: index.get() < stop):
        yield index.get()
        index.set(index.get() + step)


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with _now.builder.if_then(condition.raw):
        yield


def intrinsic(name: str, returns: Type, *arguments: Value) -> Value:
    kind = ir.FunctionType(returns, [argument.type for argument in arguments])
    declared = _now.module.globals.get(name) or ir.Function(_now.module, kind, name)
    return Value(_now.builder.call(declared, [argument.raw for argument in arguments]))


def pinned(value: Value) -> Value:
    """The same x86 register, computed by this point. LLVM otherwise reorders integer sums until registers run out."""
    kind = ir.FunctionType(value.type, [value.type])
    return Value(_now.builder.asm(kind, "", "=x,0", [value.raw], side_effect=True))


def call_pointer(pointer: Value, *arguments: Value) -> None:
    """Call the function, with no result, that `pointer` points to."""
    callee = Value(_now.builder.gep(pointer.raw, [I64(0)], source_etype=I8)).raw
    callee.type = ir.FunctionType(VOID, [argument.type for argument in arguments]).as_pointer()
    _now.builder.call(callee, [argument.raw for argument in arguments])


def function(*kinds: Type, name: str = "") -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Trace the body once, as a native function; calling the result emits a call. Unnamed ones are private."""

    def trace(body: Callable[..., None]) -> Callable[..., None]:
        made = ir.Function(_now.module, ir.FunctionType(VOID, kinds), name or _now.module.get_unique_name("part"))
        made.linkage = "" if name else "internal"
        for attribute in ("noinline", "nounwind"):
            made.attributes.add(attribute)
        outer, _now.builder = _now.builder, ir.IRBuilder(made.append_basic_block())
        body(*map(Value, made.args))
        _now.builder.ret_void()
        _now.builder = outer

        def call(*arguments: Operand) -> None:
            _now.builder.call(made, [integer(argument).raw for argument in arguments])

        return call

    return trace


def trace(name: str, kinds: Sequence[Type], body: Callable[..., None], target: Isa) -> str:
    """LLVM IR for a module whose one public function is `body`."""
    _now.module, _now.builder, _now.isa = ir.Module(), None, target
    function(*kinds, name=name)(body)
    return str(_now.module)
