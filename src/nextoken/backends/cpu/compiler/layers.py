"""Lowering for the operations that only some models have: recurrent layers and mixtures of experts."""

from typing import TYPE_CHECKING

from nextoken.backends.cpu.compiler.jobs import Buffer, Call, Domain, Fixed, Use
from nextoken.backends.cpu.kernels import experts, recurrent
from nextoken.backends.cpu.kernels.jit import Kernel
from nextoken.backends.cpu.layouts import Bytes, Quantised
from nextoken.errors import CheckpointError
from nextoken.graph import ops

if TYPE_CHECKING:
    from nextoken.backends.cpu.compiler.lowering import Lowering

LAYER_OPS = (ops.Recurrence, ops.Decay, ops.Route, ops.TopK, ops.ExpertLinear, ops.Blend)
EVERY_ROW = 1 << 40


class Layers:
    def __init__(self, lowering: "Lowering", workspace: Fixed) -> None:
        self._lowering, self._schedule, self._workspace = lowering, lowering.schedule, workspace
        self._lists: dict[str, Buffer] = {}
        self._rounded: dict[tuple[str, Bytes], Buffer] = {}

    def lower(self, op: ops.Op) -> None:
        vector, source = self._lowering.store.vector, self._lowering.plan.named[op.inputs[0]]
        match op:
            case ops.Convolve():
                kernel = recurrent.convolve(recurrent.ring_of(op), op.bias is not None)
                self._recur(op, kernel, op.width, recurrent.CHANNELS, vector(op.weight), vector(op.bias or op.weight))
            case ops.DeltaRule():
                heads = op.shape[0]
                self._recur(op, recurrent.delta_rule(recurrent.head_of(op), heads // source.shape[0]), heads, 1)
            case ops.Decay():
                self._lowering.local(op, recurrent.decay(), Fixed(vector(op.offset)), Fixed(vector(op.log_rate)))
            case ops.Route(experts=spec):
                self._by_row(op, experts.route(spec.count, spec.chosen, spec.rescaled))
            case ops.TopK():
                self._by_row(op, experts.top_k(source.width, op.width, op.part))
            case ops.ExpertLinear():
                self._expert_linear(op, source)
            case ops.Blend():
                self._by_row(op, experts.blend(op.width, source.width // op.width))

    def _recur(self, op: ops.Recurrence, kernel: Kernel, width: int, columns: int, *weights: int) -> None:
        lowering, out = self._lowering, self._lowering.result(op)
        buffers = (Use(buffer, "whole") for buffer in (out, *(lowering.buffers[name] for name in op.inputs)))
        state = Use(lowering.tables.sequences, "pointer"), *lowering.cache.place(op)
        self._schedule.alone(Call(kernel, width, (*buffers, *weights, *state), out, columns), Domain.SEQUENCES)

    def _by_row(self, op: ops.Op, kernel: Kernel) -> None:
        inputs, out = self._lowering.inputs(op), self._lowering.result(op)
        self._schedule.call(Call(kernel, op.width, (Use(out), *inputs), out, op.width), out.domain)

    def _expert_linear(self, op: ops.ExpertLinear, source: ops.Op) -> None:
        """The store holds a layer's matrices of one kind side by side. They all have the first one's balance."""
        matrices = [self._lowering.store.matrices[name] for name in op.weights]
        first, (chosen, outputs), count = matrices[0], op.shape, len(matrices)
        if any(matrix.form != first.form for matrix in matrices):
            raise CheckpointError(f"{op.weights[0]} and its fellow experts differ in type; save them all in one.")
        step = (matrices[-1].address - first.address) // max(count - 1, 1)
        assert all(matrix.address == first.address + index * step for index, matrix in enumerate(matrices))

        x, runs = self._lowering.buffers[source.name], source.width // first.width
        if isinstance(first.form, Quantised):
            key = source.name, first.form.activations
            if key not in self._rounded:
                rounded = self._rounded[key] = Buffer(x.domain, runs * key[1].row_bytes(first.width))
                arguments = Use(rounded), Use(x), Fixed(first.balance.ctypes.data)
                kernel = experts.round_inputs(key[1], first.width, runs)
                self._schedule.call(Call(kernel, source.width, arguments, rounded, source.width), x.domain)
            x = self._rounded[key]

        lists, out = self._grouped(op.inputs[1], count, chosen), self._lowering.result(op)
        kernel = experts.expert_matmul(first.form, first.width, outputs, count, chosen, runs == 1)
        places = Use(out, "whole"), Use(x, "whole"), self._workspace, Use(lists, "pointer"), first.address, step
        self._schedule.alone(Call(kernel, experts.tiles(outputs, chosen), places, out), out.domain, EVERY_ROW)

    def _grouped(self, name: str, count: int, chosen: int) -> Buffer:
        if name not in self._lists:
            choices = self._lowering.buffers[name]
            lists = self._lists[name] = Buffer(choices.domain, experts.Lists.token_bytes(count, chosen))
            call = Call(experts.group(count, chosen), 1, (Use(lists, "pointer"), Use(choices, "whole")), lists)
            self._schedule.alone(call, lists.domain, EVERY_ROW)
        return self._lists[name]
