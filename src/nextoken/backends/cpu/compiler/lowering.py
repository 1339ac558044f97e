"""Lowering: each of a plan's operations becomes kernel calls, or work for the host fallback."""

from collections import defaultdict

from nextoken.backends.cpu.compiler.backward import lower_backward
from nextoken.backends.cpu.compiler.builder import Builder
from nextoken.backends.cpu.compiler.experts import EXPERT_OPS, ExpertLowering
from nextoken.backends.cpu.compiler.jobs import Argument, Buffer, Call, Domain, Fixed, HostWork, Use
from nextoken.backends.cpu.compiler.lora import add_update_backward, lower_adapted
from nextoken.backends.cpu.compiler.recurrent import RECURRENT_OPS, lower_recurrent
from nextoken.backends.cpu.kernels import attention, matmul, norms, panels, pointwise, rope
from nextoken.backends.cpu.kv_cache import KvCache
from nextoken.backends.cpu.layouts import PANEL, Activations
from nextoken.backends.cpu.weights.store import Matrix, Store
from nextoken.backends.host import ON_HOST
from nextoken.graph import ops
from nextoken.graph.backward_ops import BackwardOp
from nextoken.graph.plan import Plan
from nextoken.quant.hadamard import ROTATION


class Lowering(Builder):
    def __init__(self, plan: Plan, store: Store, cache: KvCache, workspace: Fixed) -> None:
        super().__init__(plan, store, cache, workspace)
        self._quantized: dict[tuple[str, Activations], Buffer] = {}
        self._readers: dict[str, list[ops.Op]] = defaultdict(list)
        for op in plan.ops:
            for name in op.inputs:
                self._readers[name].append(op)

        experts = ExpertLowering(self)  # not kept, as it refers back here and would delay freeing a model
        for op in plan.ops:
            if isinstance(op, EXPERT_OPS):
                experts.lower(op)
            elif isinstance(op, RECURRENT_OPS):
                lower_recurrent(self, op)
            else:
                self._lower(op)
            self._quantize_for_readers(op)
        for name in plan.outputs:
            if name in self.buffers:
                self.buffers[name].kept = True

    def _lower(self, op: ops.Op) -> None:
        vector, run = self.store.vector, op.shape[-1] if op.shape else 0
        match op:
            case ops.Alias():
                self.buffers[op.name] = self.buffers[op.inputs[0]]
            case ops.Given():
                self.result(op).kept = True
            case ops.Embed():
                table = self.store.matrices[op.table]
                places = table.address, table.form.panel_bytes(op.width), table.channel_scales.ctypes.data
                self.fusable(op, panels.embed(table.form, op.by), self.tokens, *places, granule=op.width)
            case ops.NormScale(norm=norm):
                source = self.plan.named[op.inputs[0]]
                out, run = self.result(op), source.shape[-1]
                out.unit = run
                arguments: tuple[Argument, ...] = Use(out), *self.inputs(op), float(norm.epsilon)
                kernel = norms.norm_scale(run, norm.centre, norm.epsilon_outside)
                self.schedule.call(Call(kernel, source.width, arguments, out, run), out.domain)
            case ops.Normalise():
                self.buffers[op.inputs[1]].unit = run  # also when the divisor was patched
                self.fusable(op, norms.normalise(run, op.norm.centre), granule=run)
            case ops.Affine():
                kernel = norms.affine(run, float(op.offset), op.bias is not None)
                self.fusable(op, kernel, vector(op.gain), vector(op.bias or op.gain), granule=run)
            case ops.Linear():
                self._linear(op)
            case ops.Rotate():
                kernel = rope.rotate(run, len(op.rotary.frequencies), False)
                self.fusable(op, kernel, self.tokens, self.cache.angles(op.rotary), granule=run)
            case ops.Activate():
                self.fusable(op, pointwise.activate(op.function))
            case ops.Add():
                self.fusable(op, pointwise.add())
            case ops.Multiply():
                self.fusable(op, pointwise.multiply())
            case ops.Mask():
                self.fusable(op, pointwise.mask())
            case ops.Scale():
                self.fusable(op, pointwise.scale(), float(op.factor))
            case ops.Slice():
                out = self.result(op)
                arguments = Use(out), Use(self.buffers[op.inputs[0]], "rows"), op.index * op.width
                self.schedule.call(Call(pointwise.columns(op.width), op.width, arguments, out, op.width), out.domain)
            case ops.Pick():
                out = self.result(op)
                arguments = Use(out), Use(self.buffers[op.inputs[0]], "whole"), Use(self.tables.picked, "pointer")
                self.schedule.call(Call(pointwise.pick(), op.width, arguments, out, op.width), out.domain)
            case ops.KvWrite():
                head, source = self.cache.head(op), self.plan.named[op.inputs[0]]
                arguments = *self.inputs(op), self.tokens, *self.pages(op)
                call = Call(attention.kv_write(head, op.part), source.width, arguments, self.result(op), head.width)
                self.schedule.call(call, Domain.TOKENS)
            case ops.Attend():
                self._attend(op)
            case BackwardOp() if not isinstance(op, ON_HOST):
                lower_backward(self, op)
                add_update_backward(self, op)
            case _:
                reads = tuple(self.buffers[name] for name in op.inputs if name in self.buffers)
                native = any(not isinstance(reader, ON_HOST) for reader in self._readers[op.name])
                writes = self.result(op) if native or op.name == self.plan.output else None
                self.schedule.stages.append(HostWork(op, reads, writes))

    def _quantize_for_readers(self, op: ops.Op) -> None:
        """Some matmuls read narrow activations. A value is quantized as soon as it is made, once for each form."""
        for reader in self._readers[op.name]:
            matrix = self.store.matrices[reader.weight] if isinstance(reader, ops.Linear) else None
            if matrix and matrix.form.activations:
                self._input(op.name, matrix)

    def _input(self, name: str, matrix: Matrix) -> Buffer:
        """A value in the form that a matrix reads."""
        source = self.buffers[name]
        if not matrix.form.activations:
            return source
        form, width = matrix.form.activations, matrix.width
        if (name, form) not in self._quantized:
            out = Buffer(source.domain, form.row_bytes(width), ROTATION, form.row_bytes(ROTATION))
            arguments = Use(out), Use(source), Fixed(matrix.channel_scales.ctypes.data)
            kernel = matmul.quantize(form, width % ROTATION != 0)
            self.schedule.call(Call(kernel, width, arguments, out, ROTATION), out.domain)
            self._quantized[name, form] = out
        return self._quantized[name, form]

    def _linear(self, op: ops.Linear) -> None:
        matrix, (name,), out = self.store.matrices[op.weight], op.inputs, self.result(op)
        form, x = matrix.form, self._input(name, matrix)
        arguments = Use(out), Use(x, "rows"), Fixed(matrix.address, PANEL, form.panel_bytes(matrix.width))
        call = Call(matmul.matmul(form, matrix.width), op.width, arguments, out)
        if op.weight in self.store.loras:
            lower_adapted(self, op, call)
        else:
            self.schedule.call(call, out.domain, matmul=True)
        if op.bias:
            arguments = Use(out), Use(out), Fixed(self.store.vector(op.bias))
            self.schedule.call(Call(pointwise.add(), op.width, arguments, out), out.domain)

    def _attend(self, op: ops.Attend) -> None:
        spec, head = op.attention, self.cache.head(op)
        q, *kv_writes = (self.buffers[name] for name in op.inputs)
        partials = Buffer(Domain.PARTIALS, spec.heads * head.partial_bytes)
        arguments = (
            *(Use(partials, "whole"), Use(q, "whole"), self.workspace),
            *(self.tokens, Use(self.tables.spans, "pointer"), *self.pages(op)),
            *(spec.kv_heads, spec.window or attention.NO_WINDOW, float(spec.scale)),
        )
        kernel = attention.attend(head, spec.heads // spec.kv_heads, spec.causal, spec.score_cap)
        self.schedule.alone(Call(kernel, spec.kv_heads, arguments, partials, after=tuple(kv_writes)), Domain.SPANS)
        out = self.result(op)
        call = Call(
            attention.merge_partitions(head), op.width, (Use(out), Use(partials, "whole"), self.tokens), out, op.width
        )
        self.schedule.call(call, Domain.TOKENS)
