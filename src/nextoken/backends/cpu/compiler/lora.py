"""Lowering of LoRA updates: x · Aᵀ beside the base's matmul, and then its product with B added to the result.

x · Aᵀ is only a panel or two wide, too little to share among threads. So it runs in the same phase as the first matmul
that reads x, and the readers of x share one such product and one more barrier.
"""

from nextoken.backends.cpu.compiler.builder import Builder
from nextoken.backends.cpu.compiler.jobs import TILE_ROWS, Buffer, Call, Fixed, Job, Use
from nextoken.backends.cpu.kernels import backward
from nextoken.backends.cpu.kernels.lora import lora_up
from nextoken.backends.cpu.kernels.matmul import matmul
from nextoken.backends.cpu.layouts import PANEL, Dense
from nextoken.backends.cpu.weights.store import Matrix
from nextoken.graph import ops
from nextoken.graph.backward_ops import BackwardOp, LinearBackward


def lower_adapted(builder: Builder, op: ops.Linear, base: Call) -> None:
    """Schedule `base`, which is the operation's own matmul, and its update."""
    lora, schedule, out = builder.store.loras[op.weight], builder.schedule, base.writes
    name = f"{op.inputs[0]}@{lora.down}"
    down, up = builder.store.matrices[lora.down], builder.store.matrices[lora.up]
    if first := name not in builder.buffers:
        low = builder.buffers[name] = Buffer(out.domain, 4 * down.rows)
        operands = Use(low), Use(builder.buffers[op.inputs[0]], "rows"), _panels(down)
        schedule.call(Call(matmul(down.form, down.width), down.rows, operands, low), out.domain, matmul=True)
    schedule.call(base, out.domain, matmul=True)
    if first:  # fused with the update, the base's matmul would have to wait for x · Aᵀ
        schedule.stages.append(Job(out.domain, "matmul", op.width, PANEL, TILE_ROWS))
    _add_product(builder, out, builder.buffers[name], lora.first, up)


def add_update_backward(builder: Builder, op: BackwardOp) -> None:
    """Add dy · B · A to the base's dy · W, if the weight has an update."""
    if isinstance(op, LinearBackward) and (lora := builder.store.loras.get(op.weight)):
        up, out = builder.store.matrices[lora.up], builder.buffers[op.name]
        low = Buffer(out.domain, 4 * up.width)
        assert isinstance(up.form, Dense)
        arguments = Use(low), Use(builder.buffers[op.inputs[0]], "rows"), up.address, builder.workspace
        kernel = backward.linear_backward(up.form, up.rows, up.width)
        builder.schedule.alone(Call(kernel, up.width, arguments, low, backward.BLOCK), out.domain, TILE_ROWS)
        _add_product(builder, out, low, 0, builder.store.matrices[lora.back])


def _add_product(builder: Builder, out: Buffer, low: Buffer, first: int, matrix: Matrix) -> None:
    assert isinstance(matrix.form, Dense)
    arguments = Use(out), Use(low, "rows"), _panels(matrix), first, matrix.width
    builder.schedule.call(Call(lora_up(matrix.form), matrix.rows, arguments, out), out.domain, matmul=True)


def _panels(matrix: Matrix) -> Fixed:
    return Fixed(matrix.address, PANEL, matrix.form.panel_bytes(matrix.width))
