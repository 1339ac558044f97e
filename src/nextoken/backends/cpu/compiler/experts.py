"""Lowering for a mixture of experts: routing, top-k, the grouped matmul and the weighted sum."""

from nextoken.backends.cpu.compiler.builder import Builder
from nextoken.backends.cpu.compiler.jobs import Buffer, Call, Fixed, Use
from nextoken.backends.cpu.kernels import experts
from nextoken.backends.cpu.kernels.jit import Kernel
from nextoken.backends.cpu.layouts import Activations
from nextoken.errors import CheckpointError
from nextoken.graph import ops

EXPERT_OPS = (ops.Route, ops.TopK, ops.ExpertLinear, ops.Blend)
EVERY_ROW = 1 << 40


class ExpertLowering:
    def __init__(self, builder: Builder) -> None:
        self._builder, self._schedule = builder, builder.schedule
        self._lists: dict[str, Buffer] = {}
        self._quantized: dict[tuple[str, Activations], Buffer] = {}

    def lower(self, op: ops.Op) -> None:
        source = self._builder.plan.named[op.inputs[0]]
        match op:
            case ops.Route(experts=spec):
                self._by_row(op, experts.route(spec.count, spec.chosen, spec.rescaled))
            case ops.TopK():
                self._by_row(op, experts.top_k(source.width, op.width, op.part))
            case ops.ExpertLinear():
                self._expert_linear(op, source)
            case ops.Blend():
                self._by_row(op, experts.blend(op.width, source.width // op.width))

    def _by_row(self, op: ops.Op, kernel: Kernel) -> None:
        inputs, out = self._builder.inputs(op), self._builder.result(op)
        self._schedule.call(Call(kernel, op.width, (Use(out), *inputs), out, op.width), out.domain)

    def _expert_linear(self, op: ops.ExpertLinear, source: ops.Op) -> None:
        """The store holds a layer's matrices of one kind side by side. They share the first one's channel scales."""
        matrices = [self._builder.store.matrices[name] for name in op.weights]
        first, (chosen, outputs), count = matrices[0], op.shape, len(matrices)
        if any(matrix.form != first.form for matrix in matrices):
            raise CheckpointError(f"{op.weights[0]} and its layer's other experts differ in type; save all in one.")
        stride = (matrices[-1].address - first.address) // max(count - 1, 1)
        assert all(matrix.address == first.address + index * stride for index, matrix in enumerate(matrices))

        x, runs = self._builder.buffers[source.name], source.width // first.width
        if first.form.activations:
            key = source.name, first.form.activations
            if key not in self._quantized:
                quantized = self._quantized[key] = Buffer(x.domain, runs * key[1].row_bytes(first.width))
                arguments = Use(quantized), Use(x), Fixed(first.channel_scales.ctypes.data)
                kernel = experts.quantize_inputs(key[1], first.width, runs)
                self._schedule.call(Call(kernel, source.width, arguments, quantized, source.width), x.domain)
            x = self._quantized[key]

        lists, out = self._grouped(op.inputs[1], count, chosen), self._builder.result(op)
        kernel = experts.expert_matmul(first.form, first.width, outputs, count, chosen, runs == 1)
        buffers = Use(out, "whole"), Use(x, "whole"), self._builder.workspace, Use(lists, "pointer")
        call = Call(kernel, experts.tiles(outputs, chosen), (*buffers, first.address, stride), out)
        self._schedule.alone(call, out.domain, EVERY_ROW)

    def _grouped(self, name: str, count: int, chosen: int) -> Buffer:
        if name not in self._lists:
            choices = self._builder.buffers[name]
            lists = self._lists[name] = Buffer(choices.domain, experts.ExpertLists.token_bytes(count, chosen))
            arguments = Use(lists, "pointer"), Use(choices, "whole")
            call = Call(experts.group_by_expert(count, chosen), 1, arguments, lists)
            self._schedule.alone(call, lists.domain, EVERY_ROW)
        return self._lists[name]
