"""What a plan is lowered to: kernel launches and host work, over buffers that have no memory yet."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from nextoken.arrays import ceil_div
from nextoken.backends.cuda.batch import Domain
from nextoken.graph import ops


@dataclass(frozen=True, eq=False)
class Buffer:
    domain: Domain
    width: int
    dtype: torch.dtype = torch.float32


@dataclass
class Launch:
    """kernel(count, step, *arguments, **constants), on a grid of (count / `rows`, *`across`)."""

    kernel: Any
    domain: Domain
    rows: int
    across: tuple[int, ...]
    arguments: tuple[Any, ...]
    constants: Mapping[str, Any] = field(default_factory=dict)

    def buffers(self) -> Iterator[Buffer]:
        return _buffers(self.arguments)

    def bound(self, step: Any, memory: Mapping[Buffer, torch.Tensor]) -> Callable[[tuple[int, ...]], None]:
        """A function of the step's counts."""
        arguments = _bound(self.arguments, memory)

        def launch(counts: tuple[int, ...]) -> None:
            if count := counts[self.domain]:
                self.kernel[(ceil_div(count, self.rows), *self.across)](count, step, *arguments, **self.constants)

        return launch


@dataclass
class HostWork:
    """An operation that `reference.evaluate` does."""

    op: ops.Op
    inputs: tuple["Buffer | HostWork | None", ...]  # None for what is in the cache
    out: Buffer | None = None  # if a kernel reads the result

    def buffers(self) -> Iterator[Buffer]:
        return _buffers((*self.inputs, self.out))


def _buffers(value: object) -> Iterator[Buffer]:
    if isinstance(value, Buffer):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _buffers(item)


def _bound(value: Any, memory: Mapping[Buffer, torch.Tensor]) -> Any:
    if isinstance(value, tuple):
        items = [_bound(item, memory) for item in value]
        return value._make(items) if hasattr(value, "_make") else tuple(items)
    return memory[value] if isinstance(value, Buffer) else value
