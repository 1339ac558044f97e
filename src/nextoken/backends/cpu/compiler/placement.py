"""Barrier placement and buffer allocation. A buffer's memory is reused once a barrier has passed its last reader."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from nextoken.arrays import ceil_div, round_up
from nextoken.backends.cpu.compiler.jobs import Buffer, Domain, HostWork, Job, Use


class Sizes(NamedTuple):
    rows: list[int]  # bytes for one row of each domain
    scratch: int  # bytes for each thread


def place(stages: list[Job | HostWork], tables: Iterable[Buffer]) -> Sizes:
    phases = _phases(stages)
    users: dict[Buffer, list[int]] = defaultdict(list)  # the stages that touch each buffer
    shared: set[Buffer] = set()
    for index, stage in enumerate(stages):
        for buffer in _touched(stage):
            users[buffer].append(index)
        if isinstance(stage, HostWork):
            shared.update(_touched(stage))
        else:
            uses = (argument for call in stage.calls for argument in call.arguments if isinstance(argument, Use))
            shared.update(use.buffer for use in uses if use.view != "tile")
    shared.update(buffer for buffer, indices in users.items() if buffer.kept or indices[0] != indices[-1])
    scratch = max((_place_local(stage, shared) for stage in stages if isinstance(stage, Job)), default=0)

    rows = [0] * len(Domain)
    holders: dict[tuple[Domain, int], list[tuple[int, int]]] = defaultdict(list)  # (last phase, offset) for each size
    for buffer in dict.fromkeys([*tables, *(buffer for buffer in users if buffer in shared)]):
        first, last = (0, len(stages)) if buffer.kept else (phases[users[buffer][0]], phases[users[buffer][-1]])
        slots = holders[buffer.domain, buffer.stride]
        if free := next((slot for slot in slots if slot[0] < first), None):
            slots.remove(free)
            buffer.offset = free[1]
        else:
            buffer.offset = rows[buffer.domain]
            rows[buffer.domain] += buffer.stride
        if not buffer.kept:
            slots.append((last, buffer.offset))
    return Sizes(rows, scratch)


def _touched(stage: Job | HostWork) -> Iterable[Buffer]:
    if isinstance(stage, HostWork):
        return (*stage.reads, stage.writes) if stage.writes else stage.reads
    return (buffer for call in stage.calls for buffer in (*call.after, call.writes))


def _phases(stages: list[Job | HostWork]) -> list[int]:
    """Mark the jobs that must wait. Stages in one phase may run at the same time."""
    phases, phase, pending = [], 0, set[Buffer]()
    for index, stage in enumerate(stages):
        if isinstance(stage, Job) and isinstance(stages[index - 1], Job):
            stage.wait = not pending.isdisjoint(_touched(stage))
        if isinstance(stage, HostWork) or isinstance(stages[index - 1], HostWork) or stage.wait:
            phase += 1
            pending.clear()
        if isinstance(stage, Job):
            pending.update(stage.written)
        phases.append(phase)
    return phases


def _place_local(job: Job, shared: set[Buffer]) -> int:
    """Values that never leave a job live in the thread's scratch, one tile at a time."""
    last_use = {buffer: call for call in job.calls for buffer in call.after}
    free: list[Buffer] = []
    used = 0
    for call in job.calls:
        dead = [buffer for buffer in dict.fromkeys(call.after) if buffer.local_stride and last_use[buffer] is call]
        buffer = call.writes
        if buffer not in shared and not buffer.local_stride:
            tile_bytes = ceil_div(job.columns, buffer.unit) * buffer.unit_bytes
            buffer.local_stride = round_up(min(buffer.row_bytes, tile_bytes), 256)
            # Only an input with the same columns may be overwritten: a norm's divisors are still needed by later heads.
            candidates = (*(other for other in dead if call.in_place and other.unit == buffer.unit), *free)
            if slot := next((other for other in candidates if other.local_stride == buffer.local_stride), None):
                (dead if slot in dead else free).remove(slot)
                buffer.offset = slot.offset
            else:
                buffer.offset = used
                used += buffer.local_stride * job.rows
        free.extend(dead)
    return used
