"""Stand-ins for a device: one that runs kernels in Triton's interpreter, and one that only compiles them."""

import contextlib

import ml_dtypes
import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from nextoken.backends.cuda import device


class HostDevice(device.Device):
    """Tensors in main memory. New memory is poisoned, and a graph repeats its launches with the arguments they had."""

    def __init__(self):
        self.torch_device, self.name = torch.device("cpu"), "Triton's interpreter"
        self.recording = None

    def _selected(self):
        return contextlib.nullcontext()

    def free_bytes(self):
        return 16 << 20

    def empty(self, shape, dtype):
        assert self.recording is None, "nothing may be allocated while a graph is captured"
        return torch.full(shape, torch.nan if dtype.is_floating_point else 99, dtype=dtype)

    def send(self, array, target=None):
        assert self.recording is None, "a graph holds only launches"
        return torch.from_numpy(array).clone() if target is None else target.copy_(torch.from_numpy(array))

    def fetch(self, tensor):
        return tensor.clone().numpy()

    def capture(self, launch):
        self.recording = recorded = []
        try:
            with replaced(JITFunction, "run", lambda *args, **options: recorded.append((args, options))):
                launch()
        finally:
            self.recording = None
        return lambda: [JITFunction.run(*args, **options) for args, options in recorded]


@contextlib.contextmanager
def replaced(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def _extents(arguments):
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from _extents(argument)
        elif isinstance(argument, torch.Tensor):
            storage = argument.untyped_storage()
            yield storage.data_ptr(), storage.data_ptr() + storage.nbytes()


def _widened(handle):
    if handle.dtype != tl.bfloat16:
        return handle
    return interpreter.TensorHandle(handle.data.view(ml_dtypes.bfloat16).astype(np.float32), tl.float32)


@contextlib.contextmanager
def interpreting():
    """As TRITON_INTERPRET=1 would, but for a while: that has to be set before anything imports Triton.

    The interpreter holds bfloat16 as integers, which it multiplies as such and truncates to. Both are mended here.
    Every load and store is checked against the memory that the kernel was given.
    """
    builder = interpreter.InterpreterBuilder
    plain_cast = builder.cast_impl
    edges = []  # where the memory of the running kernel's arguments starts and stops, in order

    def checked(access, mask_at):
        def inner(self, pointers, *rest):
            addresses = pointers.data[np.broadcast_to(rest[mask_at].data, pointers.data.shape)]
            assert (np.searchsorted(edges[0], addresses, "right") % 2).all(), "an access outside every argument"
            return access(self, pointers, *rest)

        return inner

    def run(kernel, *args, **options):
        edges[:] = [np.array([edge for extent in sorted(set(_extents(args))) for edge in extent], np.uint64)]
        scope = interpreter._patch_lang(tl.sum.fn)  # Triton's own functions see the language under another name
        try:
            with np.errstate(all="ignore"):
                interpreter.InterpretedFunction(kernel.fn).run(*args, **options)
        finally:
            scope.restore()

    rewritten = {}

    def call(function, *args, **options):
        if function.fn not in rewritten:
            rewritten[function.fn] = interpreter.InterpretedFunction(function.fn).rewrite()
        return rewritten[function.fn](*args, **options)

    def dot(self, a, b, total, *_):  # not by BLAS, whose rounding depends on a row's place in the tile
        product = np.einsum("ik,kj->ij", _widened(a).data, _widened(b).data, dtype=total.data.dtype)
        return interpreter.TensorHandle(product + total.data, total.dtype.scalar)

    def cast(self, source, kind):
        if kind.scalar == tl.bfloat16:
            return interpreter.TensorHandle(source.data.astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)
        return plain_cast(self, _widened(source), kind)

    with (
        replaced(JITFunction, "run", run),
        replaced(JITFunction, "__call__", call),
        replaced(builder, "create_dot", dot),
        replaced(builder, "cast_impl", cast),
        replaced(builder, "create_masked_load", checked(builder.create_masked_load, 0)),
        replaced(builder, "create_masked_store", checked(builder.create_masked_store, 1)),
        replaced(interpreter.interpreter_builder, "options", interpreter.InterpreterOptions(sanitize_overflow=False)),
        replaced(device, "Device", HostDevice),
    ):
        yield


@contextlib.contextmanager
def compiling(capability=90):
    """Launches are specialised and compiled just as on a device, and not run. Yields the list of what was compiled."""

    class Driver:
        def get_current_target(self):
            return GPUTarget("cuda", capability, 32)

        def get_current_device(self):
            return f"sm_{capability}"  # only a key to each kernel's compiled forms

        def get_current_stream(self, device):
            return 0

    class ZeroedDevice(HostDevice):
        def empty(self, shape, dtype):
            return torch.zeros(shape, dtype=dtype)

    compiled, plain_run = [], JITFunction.run

    def run(kernel, *args, warmup, **options):
        if (result := plain_run(kernel, *args, warmup=True, **options)) not in compiled:
            compiled.append(result)

    with (
        replaced(triton.runtime.driver, "_active", Driver()),
        replaced(JITFunction, "run", run),
        replaced(device, "Device", ZeroedDevice),
    ):
        yield compiled
