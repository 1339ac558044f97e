"""Jobs as the table of 64-bit words that the dispatch loop reads (see `kernels/calling.py`)."""

import struct
from collections.abc import Sequence

import numpy as np

from nextoken.backends.cpu.compiler.jobs import Domain, Fixed, Job, Use
from nextoken.backends.cpu.kernels.dispatch import CALL_HEADER, JOB_FIELDS
from nextoken.backends.cpu.kernels.isa import Isa
from nextoken.backends.cpu.kernels.jit import address


class Table:
    """Buffers move with the size of a step, so their addresses are filled in by `bind`."""

    def __init__(self, jobs: Sequence[Job], isa: Isa, scratch: int, scratch_bytes: int) -> None:
        words = [0] * (len(JOB_FIELDS) * len(jobs))
        moving: list[tuple[int, Domain, int]] = []
        for index, job in enumerate(jobs):
            first = len(words)
            for call in job.calls:
                start = len(words)
                words += address(call.kernel, isa), call.width, 0
                for argument in call.arguments:
                    if not isinstance(argument, Use):
                        words += _words(argument)
                        continue
                    buffer, view = argument
                    if buffer.local_stride:
                        words += scratch + buffer.offset, scratch_bytes, 0, 1, 0, buffer.stride
                        continue
                    moving.append((len(words), buffer.domain, buffer.offset))
                    stride = buffer.stride
                    by_row, by_column = 0 if view == "whole" else stride, buffer.unit_bytes if view == "tile" else 0
                    words += (0,) if view == "pointer" else (0, 0, by_row, buffer.unit, by_column, stride)
                words[start + CALL_HEADER - 1] = 8 * (len(words) - start)
            fields = job.wait, job.domain, job.rows, job.width, job.columns, 8 * first, 8 * len(words)
            words[index * len(JOB_FIELDS) : (index + 1) * len(JOB_FIELDS)] = fields
        self._words = np.array(words, np.int64)
        self._slots, self._domains, self._offsets = np.array(moving, np.int64).reshape(-1, 3).T
        self.address = self._words.ctypes.data

    def bind(self, starts: Sequence[int], capacities: Sequence[int]) -> None:
        """Each domain's region starts at its address in `starts`, and has room for so many rows of every buffer."""
        domains = self._domains
        self._words[self._slots] = np.array(starts)[domains] + self._offsets * np.array(capacities)[domains]


def _words(argument: Fixed | int | float) -> tuple[int, ...]:
    if isinstance(argument, Fixed):
        return argument.address, argument.per_thread, 0, argument.unit, argument.unit_bytes, 0
    return struct.unpack("I", struct.pack("f", argument)) if isinstance(argument, float) else (argument,)
