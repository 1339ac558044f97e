"""Lowering: a plan's operations become Triton launches, or work for the host fallback.

A value is computed when something asks for it, by the longest fused chain that ends in it. So a value inside a chain
costs nothing unless it is tapped, and then it is computed again without disturbing the chain.
"""

from typing import Any

import torch

from nextoken.arrays import ceil_div, round_up
from nextoken.backends.cuda import tiles
from nextoken.backends.cuda.batch import Domain
from nextoken.backends.cuda.fusion import Chain, FusedMatmul, Member, chain_ending_in, operand_type
from nextoken.backends.cuda.kernels import attention, common, rowwise
from nextoken.backends.cuda.kernels.arguments import Pages, Source, fixed
from nextoken.backends.cuda.kv_cache import KvCache
from nextoken.backends.cuda.launches import Buffer, HostWork, Launch
from nextoken.backends.cuda.store import Store
from nextoken.backends.host import ON_HOST
from nextoken.graph import ops
from nextoken.graph.plan import Plan
from nextoken.quant.hadamard import ROTATION


class Lowering:
    def __init__(self, plan: Plan, store: Store, cache: KvCache, decode: bool) -> None:
        """With `decode`, every segment is a few tokens, and the logits of all are wanted."""
        self.plan, self._store, self._cache, self._decode = plan, store, cache, decode
        self._exact = store.dtype == torch.float32
        self._stages: list[Launch | HostWork | FusedMatmul] = []
        self._buffers: dict[tuple[str, torch.dtype], Buffer] = {}
        self._on_host: dict[str, HostWork] = {}
        self._written: set[str] = set()
        self._sources: dict[tuple[str, int], Source] = {}
        self._writers: dict[Buffer, Member] = {}
        self._open: dict[Buffer, FusedMatmul] = {}  # by the rows that they read
        self.output: Buffer | None = None
        picked = frozenset() if decode else plan.picked
        self._domains = {op.name: Domain.PICKED if op.name in picked else Domain.TOKENS for op in plan.ops}

        for op in plan.ops:  # these need nothing, so they interrupt nothing if they go first
            if isinstance(op, ops.Given):
                self._host(op)
        matmul_inputs = {op.inputs[0] for op in plan.ops if isinstance(op, ops.Linear)}
        for op in plan.ops:  # in order, which also keeps the recursion within one layer
            if isinstance(op, ON_HOST):
                self._host(op)
            elif isinstance(op, ops.Attend):
                self._value(op.name, store.dtype if op.name in matmul_inputs else torch.float32)
            if op.name == plan.output:
                self.output = self._value(op.name)
                self._open.clear()  # what is only tapped joins no launch that the output depends on
        self.taps = {name: self._anywhere(name) for name in plan.taps}
        self.stages = [it.launch(store, cache) if isinstance(it, FusedMatmul) else it for it in self._stages]

    def _producer(self, name: str) -> ops.Op:
        op = self.plan.named[name]
        renames = isinstance(op, ops.Alias) or (isinstance(op, ops.Pick) and self._decode)
        return self._producer(op.inputs[0]) if renames else op

    def _anywhere(self, name: str) -> Buffer | HostWork:
        op = self._producer(name)
        return self._host(op) if isinstance(op, ON_HOST) else self._value(name)

    def _host(self, op: ops.Op) -> HostWork:
        if op.name not in self._on_host:
            inputs: list[Buffer | HostWork | None] = []
            for source in map(self._producer, op.inputs):
                if isinstance(source, ops.KvWrite):
                    self._kv_write(source)
                inputs.append(None if isinstance(source, ops.KvWrite) else self._anywhere(source.name))
            self._on_host[op.name] = HostWork(op, (*inputs,))
            self._stages.append(self._on_host[op.name])
        return self._on_host[op.name]

    def _value(self, name: str, dtype: torch.dtype = torch.float32) -> Buffer:
        """A value on the device. A reader that would round it anyway names the `dtype` that is enough."""
        op = self._producer(name)
        if isinstance(op, ON_HOST):
            work = self._host(op)
            work.out = work.out or Buffer(self._domains[op.name], op.width)
            return work.out
        if (op.name, dtype) not in self._buffers:
            out = Buffer(self._domains[op.name], op.width, dtype)
            self._compute(op, out, None)
            self._buffers[op.name, dtype] = out
        return self._buffers[op.name, dtype]

    def _kv_write(self, op: ops.KvWrite) -> Pages:
        pages, source = self._cache.pages(op, op.part), self._producer(op.inputs[0])
        if op.name not in self._written:
            self._written.add(op.name)
            if isinstance(source, ops.Linear | ops.Rotate):
                self._compute(source, None, pages)
            else:
                rows = self._value(source.name)
                self._rowwise(rowwise.rope_and_write, source, rows, None, None, pages, PAIRS=0, HEAD=0)
        return pages

    def _compute(self, op: ops.Op, out: Buffer | None, pages: Pages | None) -> None:
        if chain := chain_ending_in(op, self._producer):
            self._project(chain, out, pages)
            return
        match op:
            case ops.Embed():
                table, by = self._store.matrices[op.table], common.ID if op.by == "id" else common.POSITION
                self._rowwise(rowwise.embed, op, table.matrix, table.channel_scales, out, BY=by.value)
            case ops.NormScale() | ops.Normalise() | ops.Affine():
                self._norm(op, out)
            case ops.Rotate():
                arguments = self._value(op.inputs[0]), self._cache.angles[op.rotary], out, pages
                pairs = len(op.rotary.frequencies)
                self._rowwise(rowwise.rope_and_write, op, *arguments, PAIRS=pairs, HEAD=op.shape[-1])
            case ops.Attend():
                self._attend(op, out)
            case ops.Add() | ops.Multiply() | ops.Mask() | ops.Scale() | ops.Activate() | ops.Pick():
                x, other, *_ = *map(self._value, op.inputs), None
                detail = float(op.factor) if isinstance(op, ops.Scale) else getattr(op, "function", None)
                self._rowwise(rowwise.pointwise, op, x, other, out, KIND=type(op).__name__, DETAIL=detail)
            case _:
                raise NotImplementedError(type(op).__name__)

    def _rowwise(self, kernel: Any, op: ops.Op, *arguments: Any, **constants: Any) -> None:
        constants |= {"WIDTH": op.width, "ROWS": 16, "COLUMNS": ROTATION}
        across = (ceil_div(op.width, ROTATION),)
        self._stages.append(Launch(kernel, self._domains[op.name], 16, across, arguments, constants))

    def _norm_ending_in(self, op: ops.Op) -> list[ops.Op]:
        """Those of NormScale, Normalise and Affine that lead up to `op` with no patch between them."""
        source = self._producer(op.inputs[-1])
        if isinstance(op, ops.Affine) and isinstance(source, ops.Normalise):
            return [*self._norm_ending_in(source), op]
        return [source, op] if isinstance(op, ops.Normalise) and isinstance(source, ops.NormScale) else [op]

    def _norm(self, op: ops.Op, out: Buffer | None) -> None:
        first = self._norm_ending_in(op)[0]
        x, divisors, *_ = *map(self._value, first.inputs), None
        gain, bias = map(self._store.vector, (op.gain, op.bias) if isinstance(op, ops.Affine) else (None, None))
        width = self.plan.named[first.inputs[0]].shape[-1]
        constants = {"FIRST": type(first).__name__, "LAST": type(op).__name__, "RUNS": x.width // width, "WIDTH": width}
        norm = first.norm if isinstance(first, ops.NormScale | ops.Normalise) else None
        constants |= {"CENTRE": norm and norm.centre, "OUTSIDE": norm and norm.epsilon_outside}
        constants |= {"EPSILON": norm and float(norm.epsilon)}
        arguments = x, divisors, gain, bias, out
        self._stages.append(Launch(rowwise.norm, x.domain, 1, (x.width // width,), arguments, constants))

    def _project(self, chain: Chain, out: Buffer | None, pages: Pages | None) -> None:
        linear = chain.linear
        stored = self._store.matrices[linear.weight]
        assert not chain.up or self._store.matrices[chain.up.weight].channel_scales is stored.channel_scales
        residual = self._value(chain.residual) if chain.residual else None
        source = self._source(linear.inputs[0], stored.channel_scales)
        # Queries, keys and values share a launch. One that adds a residual may not run before that is written.
        shareable = not (residual or chain.up)
        if not (shareable and (fused := self._open.get(source.rows))):
            outputs = linear.width * (2 if chain.up else 1)
            fused = FusedMatmul(source, tiles.matmul_tile(outputs, self._decode, self._exact, stored.quantized))
            self._stages.append(fused)
            if shareable:
                self._open[source.rows] = fused
        member = fused.add(chain, residual, out, pages)
        if out and residual:
            self._writers[out] = member

    def _source(self, name: str, channel_scales: torch.Tensor | None) -> Source:
        op, dtype = self._producer(name), self._store.dtype
        if (key := (op.name, id(channel_scales))) in self._sources:
            return self._sources[key]
        if channel_scales is not None:
            plain = self._source(name, None)
            rows = Buffer(plain.rows.domain, round_up(op.width, ROTATION), dtype)
            self._rowwise(rowwise.hadamard, op, plain.rows, channel_scales, rows)
            source = plain._replace(rows=rows, **fixed(width=rows.width))
        else:
            facts = fixed(width=op.width, pieces=0, terms=0, epsilon=0.0)
            source = self._fused_norm(op) or Source(self._value(name, dtype), None, **facts)
        self._sources[key] = source
        return source

    def _fused_norm(self, op: ops.Op) -> Source | None:
        """An RMS norm between two matmuls needs no launch: see `kernels/matmul.py`."""
        if not isinstance(op, ops.Affine) or op.bias or len(op.shape) > 1:
            return None
        norm_scale = self._norm_ending_in(op)[0]
        if not isinstance(norm_scale, ops.NormScale) or norm_scale.norm.centre or norm_scale.norm.epsilon_outside:
            return None
        stream = self._value(norm_scale.inputs[0])
        if not (writer := self._writers.pop(stream, None)):
            return None
        rows, squares = Buffer(stream.domain, op.width, self._store.dtype), Buffer(stream.domain, writer.programs)
        facts = fixed(width=op.width, pieces=writer.programs, terms=op.width, epsilon=float(norm_scale.norm.epsilon))
        writer.gain, writer.prepared = self._store.vector(op.gain), Source(rows, squares, **facts)
        return writer.prepared

    def _attend(self, op: ops.Attend, out: Buffer | None) -> None:
        spec, group = op.attention, op.attention.heads // op.attention.kv_heads
        q = self._value(op.inputs[0], self._store.dtype)
        keys, values = (self._kv_write(it) for it in map(self._producer, op.inputs[1:]) if isinstance(it, ops.KvWrite))
        tile = tiles.attention_tile(group, spec.head_width, self._decode, self._exact)
        splits = tiles.SPLITS if self._decode else 1
        constants = {"HEADS": spec.heads, "GROUP": group, "WINDOW": spec.window or None, "SPLITS": splits}
        constants |= {"ROWS": tile.rows, "PADDED": tile.padded, "BLOCK": tile.block}
        constants |= {"DTYPE": operand_type(self._store), "num_warps": tile.warps, "num_stages": tile.stages}
        if not self._decode:
            whole = q, keys, values, out, None, float(spec.scale)
            self._stages.append(Launch(attention.attend, Domain.SPANS, 1, (spec.heads,), whole, constants))
            return
        partials, sums = Buffer(Domain.TOKENS, splits * op.width), Buffer(Domain.TOKENS, splits * spec.heads * 2)
        split = q, keys, values, partials, sums, float(spec.scale)
        self._stages.append(Launch(attention.attend, Domain.TOKENS, 1, (spec.kv_heads, splits), split, constants))
        constants = {"HEADS": spec.heads, "WIDTH": spec.head_width, "SPLITS": splits, "num_warps": 1}
        self._stages.append(Launch(attention.merge, Domain.TOKENS, 1, (spec.heads,), (partials, sums, out), constants))
