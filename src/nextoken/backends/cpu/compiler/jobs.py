"""Fusion: kernel calls are grouped into jobs, the units of work that threads share tile by tile.

Fusion here is only scheduling. Calls that need nothing outside a tile share a job, so they run back to back on that
tile while it is in the nearest cache, with no barrier between them. The kernels are the same fused or not, which is
why a tap cannot change a bit.
"""

from dataclasses import dataclass, field
from enum import IntEnum
from math import lcm
from typing import Literal, NamedTuple

from nextoken.backends.cpu.kernels.jit import Kernel
from nextoken.backends.cpu.layouts import PANEL, row_stride
from nextoken.graph.ops import Op

TILE_ROWS = 96  # tokens that a matmul takes through a panel while the panel is in the cache
ROW_FLOATS = 4096  # in one tile of a job that works on whole rows


class Domain(IntEnum):
    """What a buffer or a job has one row for. Each step says how many there are."""

    TOKENS = 0
    PICKED = 1  # tokens whose logits are wanted
    SPANS = 2  # attention's tasks
    PARTIALS = 3  # and their results
    PAGES = 4  # entries in the sequences' page tables
    SEQUENCES = 5  # segments


@dataclass(eq=False, slots=True)
class Buffer:
    """`unit` columns take `unit_bytes`. `placement.py` finds it a place."""

    domain: Domain
    row_bytes: int
    unit: int = 1
    unit_bytes: int = 4
    kept: bool = False  # Python reads or writes it before or after the whole step
    offset: int = 0  # within one row of its domain's region; or, if it is local, within a thread's scratch
    local_stride: int = 0  # not zero if it only ever exists a tile at a time

    @property
    def stride(self) -> int:
        return self.local_stride or (row_stride(self.row_bytes) if self.row_bytes else 0)


class Use(NamedTuple):
    """A buffer as an argument: from the tile's corner, from its first row, from the very start, or as a pointer."""

    buffer: Buffer
    view: Literal["tile", "rows", "whole", "pointer"] = "tile"


class Fixed(NamedTuple):
    """Memory that is not a buffer, such as weights, seen from the tile's first column or from the thread's share."""

    address: int
    unit: int = 1
    unit_bytes: int = 4
    per_thread: int = 0


Argument = Use | Fixed | int | float


@dataclass(slots=True)
class Call:
    kernel: Kernel
    width: int
    arguments: tuple[Argument, ...]
    writes: Buffer
    granule: int = 1  # its tiles must be a multiple of this many columns
    in_place: bool = False  # the result may overwrite an input
    after: tuple[Buffer, ...] = ()  # it depends on these through memory that is not a buffer

    def __post_init__(self) -> None:
        self.after = (
            *self.after,
            *(a.buffer for a in self.arguments if isinstance(a, Use) and a.buffer is not self.writes),
        )


@dataclass(eq=False)
class Job:
    domain: Domain
    # "matmul": tiled over columns, for a matmul and what follows it. "rows": tiles are whole rows.
    # "alone": one call, with the tile size that it asked for.
    kind: Literal["matmul", "rows", "alone"]
    width: int
    columns: int
    rows: int
    calls: list[Call] = field(default_factory=list)
    written: set[Buffer] = field(default_factory=set)
    wait: bool = False  # for all earlier jobs

    def add(self, call: Call) -> None:
        self.calls.append(call)
        self.written.add(call.writes)
        if self.kind == "matmul":
            self.columns = lcm(self.columns, call.granule)
        elif self.kind == "rows":
            self.width = self.columns = max(self.width, call.width)
            self.rows = min(max(ROW_FLOATS // self.width, 1), 8)

    def can_fuse(self, call: Call, domain: Domain, matmul: bool) -> bool:
        if domain != self.domain or self.kind == "alone":
            return False
        if any(isinstance(a, Use) and a.view != "tile" and a.buffer in self.written for a in call.arguments):
            return False
        if self.kind == "rows":
            return not matmul
        return call.width == self.width and (matmul or call.granule < call.width)


class HostWork(NamedTuple):
    """An operation that has no kernel. NumPy computes it between two native calls."""

    op: Op
    reads: tuple[Buffer, ...]
    writes: Buffer | None  # None if no kernel reads the result


class Schedule:
    def __init__(self) -> None:
        self.stages: list[Job | HostWork] = []

    def call(self, call: Call, domain: Domain, matmul: bool = False) -> None:
        last = self.stages[-1] if self.stages else None
        if not (isinstance(last, Job) and last.can_fuse(call, domain, matmul)):
            last = Job(domain, "matmul" if matmul else "rows", call.width, PANEL, TILE_ROWS)
            self.stages.append(last)
        last.add(call)

    def alone(self, call: Call, domain: Domain, rows: int = 1) -> None:
        """A job of its own, with tiles of `rows` × the call's granule."""
        self.stages.append(job := Job(domain, "alone", call.width, call.granule, rows))
        job.add(call)
