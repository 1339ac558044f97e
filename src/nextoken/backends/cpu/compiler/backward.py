"""Lowering for the backward pass."""

from nextoken.backends.cpu.compiler.builder import Builder
from nextoken.backends.cpu.compiler.jobs import Argument, Call, Domain, Use
from nextoken.backends.cpu.kernels import backward, pointwise, rope
from nextoken.backends.cpu.kernels.attention import NO_WINDOW
from nextoken.backends.cpu.kernels.attention_backward import attend_backward
from nextoken.backends.cpu.layouts import Dense
from nextoken.graph import backward_ops as back

TILE_ROWS = 256  # tokens that share the work of transposing a block of a weight


def lower_backward(builder: Builder, op: back.BackwardOp) -> None:
    run = op.shape[-1]
    arguments: tuple[Argument, ...]
    match op:
        case back.LinearBackward():
            matrix, out = builder.store.matrices[op.weight], builder.result(op)
            assert isinstance(matrix.form, Dense), "quantized weights have no backward kernel"
            arguments = Use(out), Use(builder.buffers[op.inputs[0]], "rows"), matrix.address, builder.workspace
            kernel = backward.linear_backward(matrix.form, matrix.rows, matrix.width)
            builder.schedule.alone(Call(kernel, op.width, arguments, out, backward.BLOCK), out.domain, TILE_ROWS)
        case back.ActivateBackward():
            builder.fusable(op, backward.activate_backward(op.function))
        case back.DivisorBackward():
            source, out = builder.plan.named[op.inputs[1]], builder.result(op)
            out.unit = run = source.shape[-1]
            call = Call(backward.divisor_backward(run), source.width, (Use(out), *builder.inputs(op)), out, run)
            builder.schedule.call(call, out.domain)
        case back.NormScaleBackward(norm=norm):
            builder.buffers[op.inputs[0]].unit = builder.buffers[op.inputs[2]].unit = run  # also around a patch
            outside = float(norm.epsilon if norm.epsilon_outside else 0)
            builder.fusable(op, backward.norm_scale_backward(run, norm.centre), outside, granule=run)
        case back.RotateBackward():
            kernel = rope.rotate(run, len(op.rotary.frequencies), True)
            builder.fusable(op, kernel, builder.tokens, builder.cache.angles(op.rotary), granule=run)
        case back.AttendBackward(attention=spec):
            out = builder.result(op)
            arguments = (
                *(Use(buffer, "whole") for buffer in (out, *(builder.buffers[name] for name in op.inputs[:2]))),
                *(builder.workspace, Use(builder.tables.sequences, "pointer"), builder.tokens, *builder.pages(op)),
                *(spec.kv_heads, spec.window or NO_WINDOW, float(spec.scale)),
            )
            kernel = attend_backward(builder.cache.head(op), spec.heads // spec.kv_heads, spec.score_cap)
            builder.schedule.alone(Call(kernel, spec.kv_heads, arguments, out), Domain.SEQUENCES)
        case back.SomeHeads():
            out = builder.result(op)
            arguments = Use(out), Use(builder.buffers[op.inputs[0]], "rows"), op.first * run
            builder.schedule.call(Call(pointwise.columns(op.width), op.width, arguments, out, op.width), out.domain)
        case _:
            raise NotImplementedError(type(op).__name__)
