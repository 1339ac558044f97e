"""Lowering for recurrent layers: short convolutions and the gated delta rule."""

from nextoken.backends.cpu.compiler.builder import Builder
from nextoken.backends.cpu.compiler.jobs import Call, Domain, Fixed, Use
from nextoken.backends.cpu.kernels import recurrent
from nextoken.backends.cpu.kernels.jit import Kernel
from nextoken.graph import ops

RECURRENT_OPS = (ops.Recurrence, ops.Decay)


def lower_recurrent(builder: Builder, op: ops.Op) -> None:
    vector = builder.store.vector
    match op:
        case ops.Convolve():
            kernel = recurrent.convolve(recurrent.ring_of(op), op.bias is not None)
            _scan(builder, op, kernel, op.width, recurrent.CHANNELS, vector(op.weight), vector(op.bias or op.weight))
        case ops.DeltaRule():
            heads, key_heads = op.shape[0], builder.plan.named[op.inputs[0]].shape[0]
            kernel = recurrent.delta_rule(recurrent.head_of(op), 1 if op.interleaved else heads // key_heads, key_heads)
            _scan(builder, op, kernel, heads, 1)
        case ops.Decay():
            builder.fusable(op, recurrent.decay(), Fixed(vector(op.offset)), Fixed(vector(op.log_rate)))


def _scan(builder: Builder, op: ops.Recurrence, kernel: Kernel, width: int, columns: int, *weights: int) -> None:
    """A job whose tiles each take `columns` of one sequence through its tokens, in order."""
    out = builder.result(op)
    buffers = (Use(buffer, "whole") for buffer in (out, *(builder.buffers[name] for name in op.inputs)))
    state = Use(builder.tables.sequences, "pointer"), *builder.cache.place(op)
    builder.schedule.alone(Call(kernel, width, (*buffers, *weights, *state), out, columns), Domain.SEQUENCES)
