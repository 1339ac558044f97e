import pytest
from support.bfloat import multiply_in_bfloat16

from nextoken.backends.cpu.kernels.isa import runnable


@pytest.fixture(params=[isa.name for isa in runnable()])
def isa(request, monkeypatch):
    """Each instruction set that this machine can run."""
    monkeypatch.setenv("NEXTOKEN_ISA", request.param)
    return request.param


@pytest.fixture(params=["exact", "bf16", "q8", "q4"])
def precision(request, monkeypatch):
    multiply_in_bfloat16(monkeypatch)
    return request.param
