"""Every kernel compiles for systems that the tests may never run on, and needs no library there."""

import re
from pathlib import Path

import lief
import llvmlite.binding as llvm
import pytest
from support.rig import GRIDS, Rig, coded, dense, normal
from support.synthetic import ids, load

from nextoken import OptionError
from nextoken.architecture import Attention
from nextoken.backends.cpu.kernels import jit, lora, pointwise, roofline
from nextoken.backends.cpu.kernels.isa import ISAS, with_extras
from nextoken.backends.cpu.kernels.matmul import matmul, quantize
from nextoken.backends.cpu.kernels.panels import embed
from nextoken.backends.cpu.layouts import Dense, Paired
from nextoken.backends.reference import ACTIVATIONS

# Windows grows a stack a page at a time, so a frame larger than that calls a probe, which its ntdll exports.
WINDOWS = {"__chkstk"}
TARGETS = [  # LLVM loads ELF on Windows too
    ("aarch64-unknown-linux-gnu", "", "neon", set()),
    ("arm64-apple-darwin23", "", "neon", set()),
    ("x86_64-pc-windows-msvc-elf", "icelake-server", "avx512", WINDOWS),
    ("x86_64-pc-windows-msvc-elf", "", "avx2", WINDOWS),
    ("x86_64-unknown-linux-gnu", "alderlake", "avxvnni", set()),
    ("x86_64-pc-windows-msvc-elf", "", "plain", WINDOWS),
]


class Watched(dict):
    def get(self, key):
        self.asked.add(key[0])
        return super().get(key)


@pytest.fixture(scope="module")
def kernels():
    """Those that some models use, and the formats and activations that they leave out."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jit, "_addresses", watched := Watched(jit._addresses))
        watched.asked = set()
        for name, precision in (("rotary", "exact"), ("learned", "q8"), ("hybrid", "q4")):
            load(name, precision=precision).generate(ids(3), max_tokens=1)
        load("learned").gradients(ids(3), 1)
        load("learned").trace(ids(3), "*.hook_pattern")
        rig = Rig(1)
        for weight in (dense(33, 100, "float16"), coded(45, 512, GRIDS["Q5_K"])):
            rig.matmul(str(weight.stored), rig.given(f"x {weight.stored}", normal(1, weight.shape[1])), weight)
        x = rig.given("x", normal(1, 8))
        for function in ACTIVATIONS:
            rig.activate(function, x, function)
        rig.mask("masked", x, x)
        rig.scale("half", x, 0.5)
        rig.attention("z", *[normal(1, 2, 256)] * 3, Attention(2, 2, 256, 1.0))
        rig.open("q8").run()
    jit._addresses.update(watched)
    others = {lora.lora_up(Dense("bfloat16")), pointwise.columns(20)}
    return watched.asked | others | {roofline.read(), *map(roofline.multiply, ("float32", "int8"))}


def test_no_kernel_is_left_out(kernels):
    files = Path(roofline.__file__).parent.glob("*.py")
    written = {
        (file.stem, name) for file in files for name in re.findall(r"@kernel\ndef (\w+)", file.read_text("utf-8"))
    }
    assert written <= {(kernel.emit.__module__.rpartition(".")[2], kernel.emit.__name__) for kernel in kernels}


@pytest.mark.parametrize(("triple", "processor", "name", "allowed"), TARGETS, ids=[f"{t[0]}-{t[2]}" for t in TARGETS])
def test_object_code_stands_alone(kernels, triple, processor, name, allowed):
    isa = next(isa for isa in ISAS if isa.name == name)
    machine = target_machine(triple, processor, isa)
    for kernel in kernels:
        code = jit.object_code(kernel, "kernel", isa, machine)
        defined, outside = symbols(code)
        assert defined & {"kernel", "_kernel"}
        assert outside <= allowed, f"{kernel.emit.__name__}{kernel.settings}"


def test_bf16_uses_the_dot_product_of_a_processor_that_has_one():
    isa = with_extras(ISAS[0], {"avx512bf16"})
    machine = target_machine("x86_64-unknown-linux-gnu", "", isa)
    for kernel in (roofline.multiply("bfloat16"), quantize(Paired.activations, True), embed(Paired(), "id")):
        assert not symbols(jit.object_code(kernel, "kernel", isa, machine))[1]
    code = jit.object_code(matmul(Paired(), 64), "kernel", isa, machine)
    vdpbf16ps = rb"\x62[\x02-\xf2][\x06-\x7e][\x40\x48\x50\x58]\x52"  # EVEX.512.F3.0F38.W0 52
    assert len(re.findall(vdpbf16ps, code)) == 2 * sum(range(isa.float_tile[0] + 1))  # each tile's accumulators
    assert not symbols(code)[1]


def test_windows_on_arm_is_refused_before_the_compiler_can_abort(monkeypatch):
    monkeypatch.setattr(llvm, "get_process_triple", lambda: "aarch64-pc-windows-msvc")
    with pytest.raises(OptionError, match="Windows on Arm"):
        load()


def target_machine(triple, processor, isa):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = ",".join(f"+{feature}" for feature in isa.features)
    return llvm.Target.from_triple(triple).create_target_machine(cpu=processor, features=features, jit=True)


def symbols(code):
    """The names that an ELF or Mach-O object defines, and those that it expects to be given."""
    parsed = lief.parse(code)
    section = "shndx" if isinstance(parsed, lief.ELF.Binary) else "numberof_sections"
    names = [(symbol.name, getattr(symbol, section)) for symbol in parsed.symbols if symbol.name]
    return {name for name, at in names if at}, {name for name, at in names if not at}
