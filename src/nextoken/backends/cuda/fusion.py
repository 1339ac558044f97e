"""Kernel fusion: which operations go into a matmul's epilogue, and which matmuls share a launch."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import triton.language as tl

from nextoken.architecture import Activation, Rotary
from nextoken.arrays import ceil_div
from nextoken.backends.cuda.kernels.arguments import Pages, Projection, Source, fixed
from nextoken.backends.cuda.kernels.matmul import matmul
from nextoken.backends.cuda.kv_cache import KvCache
from nextoken.backends.cuda.launches import Buffer, Launch
from nextoken.backends.cuda.store import Store
from nextoken.backends.cuda.tiles import MatmulTile
from nextoken.graph import ops

Producer = Callable[[str], ops.Op]  # the operation that makes a value, looking through aliases


@dataclass
class Chain:
    """A `Linear` and its epilogue: the fields of `Projection`, before they have memory."""

    linear: ops.Linear
    activation: Activation | None = None
    up: ops.Linear | None = None
    rotary: Rotary | None = None
    factor: float = 1.0
    residual: str | None = None


def chain_ending_in(op: ops.Op, producer: Producer) -> Chain | None:
    """A patch in the middle breaks a chain. A tap does not: the tapped value is computed again, on the side."""

    def before(index: int) -> Chain | None:
        return chain_ending_in(producer(op.inputs[index]), producer)

    def bare(index: int) -> ops.Linear | None:
        source = producer(op.inputs[index])
        return source if isinstance(source, ops.Linear) else None

    match op:
        case ops.Linear():
            return Chain(op)
        case ops.Activate() if linear := bare(0):
            return Chain(linear, op.function)
        case ops.Rotate() if (linear := bare(0)) and 2 * len(op.rotary.frequencies) == op.shape[-1]:
            return Chain(linear, rotary=op.rotary)
        case ops.Scale() if linear := bare(0):
            return Chain(linear, factor=op.factor)
        case ops.Multiply() if (up := bare(1)) and isinstance(producer(op.inputs[0]), ops.Activate):
            if (gate := before(0)) and gate.linear.inputs == up.inputs:
                return Chain(gate.linear, gate.activation, up)
        case ops.Add() if isinstance(producer(op.inputs[1]), ops.Linear | ops.Scale) and (update := before(1)):
            return Chain(update.linear, factor=update.factor, residual=op.inputs[0])
    return None


@dataclass
class Member:
    """One chain of a `FusedMatmul`, with the buffers that it reads and writes."""

    chain: Chain
    columns: int  # for each program
    residual: Buffer | None
    out: Buffer | None
    cache: Pages | None
    gain: torch.Tensor | None = None
    prepared: Source | None = None  # for the matmul after the next norm

    @property
    def programs(self) -> int:
        return ceil_div(self.chain.linear.width, 2 * self.columns if self.chain.rotary else self.columns)


@dataclass
class FusedMatmul:
    """Projections of one source. It stays open to more of them until the whole plan is lowered."""

    source: Source
    tile: MatmulTile
    members: list[Member] = field(default_factory=list)

    def add(self, chain: Chain, residual: Buffer | None, out: Buffer | None, cache: Pages | None) -> Member:
        columns = max(self.tile.columns // 2, 16) if chain.up or chain.rotary else self.tile.columns
        self.members.append(Member(chain, columns, residual, out, cache))
        return self.members[-1]

    def launch(self, store: Store, cache: KvCache) -> Launch:
        projections, first = [], 0
        for member in self.members:
            chain, prepared = member.chain, member.prepared
            projections.append(
                Projection(
                    matrix=store.matrices[chain.linear.weight].matrix,
                    bias=store.vector(chain.linear.bias),
                    up=store.matrices[chain.up.weight].matrix if chain.up else None,
                    up_bias=store.vector(chain.up.bias) if chain.up else None,
                    angles=cache.angles[chain.rotary] if chain.rotary else None,
                    residual=member.residual,
                    out=member.out,
                    cache=member.cache,
                    gain=member.gain,
                    gained=prepared.rows if prepared else None,
                    squares=prepared.squares if prepared else None,
                    **fixed(activation=chain.activation, factor=float(chain.factor), width=chain.linear.width),
                    **fixed(pairs=len(chain.rotary.frequencies) if chain.rotary else 0),
                    **fixed(columns=member.columns, first=first, stop=first + member.programs),
                )
            )
            first += member.programs
        tile = self.tile
        constants = {"ROWS": tile.rows, "DEPTH": tile.depth, "DTYPE": operand_type(store)}
        constants |= {"num_warps": tile.warps, "num_stages": tile.stages}
        return Launch(matmul, self.source.rows.domain, tile.rows, (first,), (self.source, (*projections,)), constants)


def operand_type(store: Store) -> tl.dtype:
    return tl.float32 if store.dtype == torch.float32 else tl.bfloat16
