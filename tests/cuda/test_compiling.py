"""Every kernel compiles for an H100, as a real step specialises it."""

import re
import subprocess

import pytest
import triton
from support.devices import compiling

import nextoken
from bench.gpu import MODELS
from bench.shapes import write_checkpoint
from nextoken.backends.cuda.kernels import attention, matmul, rowwise

SHARED_BYTES = 99 * 1024  # for one program, on the devices of compute capability 8.0 and later that have least


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("shapes") / "model"
    write_checkpoint(path, MODELS["SmolLM2-135M"] | {"num_hidden_layers": 1, "vocab_size": 1024})
    return path


def compiled_for(source, precision, max_tokens):
    with compiling() as kernels:
        model = nextoken.load(source, backend="cuda", precision=precision)
        model.generate([1, 2], max_tokens=max_tokens, ignore_end=True)
    return kernels


def spilled(kernel, folder):
    (folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", folder / "kernel.cubin"]
    return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def passed(signature):
    return sum(map(passed, signature)) if isinstance(signature, tuple) else signature != "constexpr"


def test_every_kernel_compiles_and_fits(folder, tiny, tmp_path):
    half, exact = compiled_for(folder, "bf16", 2), compiled_for(tiny("pythia"), "exact", 1)
    kernels = half + exact + compiled_for(tiny("small"), "q4", 1)
    functions = {**vars(attention), **vars(matmul), **vars(rowwise)}
    launched = {name for name, it in functions.items() if getattr(it, "do_not_specialize", None)}
    assert {kernel.name for kernel in kernels} == launched
    for kernel in kernels:
        assert ".target sm_90" in kernel.asm["ptx"]
        assert kernel.metadata.shared <= SHARED_BYTES
        # The launcher passes what is not constant, in order, and two scratch pointers of its own.
        assert (
            len(re.findall(r"^\s*\.param ", kernel.asm["ptx"], re.M)) == passed((*kernel.src.signature.values(),)) + 2
        )
        assert spilled(kernel, tmp_path) == 0
    for kernel in exact:
        assert not re.search(r"mma\.|\.tf32", kernel.asm["ptx"])
    for kernel in half:
        if kernel.name in ("matmul", "attend"):  # on the tensor cores, with reads in flight meanwhile
            assert re.search(r"mma\S*\.bf16", kernel.asm["ptx"])
            assert "cp.async" in kernel.asm["ptx"]
