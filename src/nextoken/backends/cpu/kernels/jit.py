"""JIT compilation: from a kernel's Python source to native code that can be called, through the disk cache."""

import ctypes
import struct
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from nextoken.arrays import Array
from nextoken.system import disk_cache
from nextoken.backends.cpu.kernels.isa import Isa, runnable
from nextoken.backends.cpu.sources import READERS, source_digest
from nextoken.backends.cpu.kernels.vector import I64, PTR, trace
from nextoken.system.locks import fork_safe_lock

# Every native function takes (pointer to its arguments, thread, first row, rows, first column, columns).
SIGNATURE = (PTR, I64, I64, I64, I64, I64)
_Function = ctypes.CFUNCTYPE(None, ctypes.c_char_p, *[ctypes.c_int64] * 5)


@dataclass(frozen=True)
class Kernel:
    """`emit(*SIGNATURE, *settings)` traces it. The settings are compiled in, and their `repr` keys the cache."""

    emit: Callable[..., None]
    settings: tuple[Hashable, ...] = ()


_lock = fork_safe_lock()
_addresses: dict[tuple[Kernel, str], int] = {}  # code is never unloaded: a worker may be running it at exit


def address(kernel: Kernel, isa: Isa) -> int:
    key = (kernel, isa.name)
    if (found := _addresses.get(key)) is None:
        with _lock:
            found = _addresses[key] = _addresses.get(key) or _load(kernel, isa)
    return found


def bind(kernel: Kernel, isa: Isa, rows: int, columns: int, *arguments: Array | int) -> Callable[[], None]:
    """A call of a kernel, with arrays for its buffers and one tile that covers them (see `calling.py`)."""
    words: list[int] = []
    for argument in arguments:
        words += (argument,) if isinstance(argument, int) else (argument.ctypes.data, 0, 0, 1, 0, argument.strides[0])
    function, packed = _Function(address(kernel, isa)), struct.pack(f"{len(words)}q", *words)

    def call(_alive: object = arguments) -> None:
        function(packed, 0, 0, rows, 0, columns)

    return call


def run_once(kernel: Kernel, isa: Isa, rows: int, columns: int, *arguments: Array | int) -> None:
    bind(kernel, isa, rows, columns, *arguments)()


def _load(kernel: Kernel, isa: Isa) -> int:
    label = kernel.emit.__name__
    key = kernel.emit.__module__, kernel.settings, source_digest(*READERS), _target(isa), isa
    file = disk_cache.path("code", label, *key)
    symbol = file.stem.replace("-", "_")
    if (code := disk_cache.read(file)) is None:
        code = object_code(kernel, symbol, isa, _machine(isa))
        disk_cache.write(file, [code])
    engine = _engine()
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    found: int = engine.get_function_address(symbol)
    assert found, f"{symbol} is not in its object code"
    return found


def object_code(kernel: Kernel, symbol: str, isa: Isa, machine: Any) -> bytes:
    """`machine` is one of LLVM's target machines."""
    module = llvm.parse_assembly(trace(symbol, SIGNATURE, lambda *values: kernel.emit(*values, *kernel.settings), isa))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1))
    # Loops are already shaped by hand. These passes only tidy up, and none of them can add a call to a C library.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_simplify_cfg_pass()
    module.verify()
    passes.run(module, builder)
    return bytes(machine.emit_object(module))


@cache
def _target(isa: Isa) -> tuple[str, str, str]:
    """(triple, processor, features). The best set is tuned to this processor; the others get nothing beyond theirs."""
    features = ",".join(f"+{name}" for name in isa.features)
    if isa is runnable()[0] and isa.pause == "x86":
        return llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    return llvm.get_process_triple(), "", features


def _machine(isa: Isa) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple, processor, features = _target(isa)
    return llvm.Target.from_triple(triple).create_target_machine(cpu=processor, features=features, opt=2, jit=True)


@cache
def _engine() -> Any:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(runnable()[0]))
    engine._dispose = lambda: None  # see `_addresses`
    return engine
