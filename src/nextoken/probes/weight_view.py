"""`Model.weights`: the numbers that the back end applies, by TransformerLens's names and in its axis order."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from nextoken.arrays import Floats
from nextoken.backends.base import Backend
from nextoken.checkpoint import Checkpoint
from nextoken.graph import ops
from nextoken.probes.trace import UnknownName
from nextoken.system.locks import fork_safe_lock

KEPT_BYTES = 512 << 20  # of unpacked weights, so that asking again is quick
_lock = fork_safe_lock()
_LETTERS = {"query": "Q", "key": "K", "value": "V", "output": "O", "up": "in", "down": "out", "gate": "gate"}


@dataclass(frozen=True)
class View:
    """offset + factor · a stored weight, reshaped and then transposed."""

    stored: str
    shape: tuple[int, ...]
    axes: tuple[int, ...] | None = None
    factor: float = 1.0
    offset: float = 0.0

    def arranged(self, stored: Floats) -> Floats:
        return stored.reshape(self.shape).transpose(self.axes or range(len(self.shape)))


class WeightView(Mapping[str, Floats]):
    """At a lossy precision the values are the quantized ones."""

    __eq__, __hash__ = object.__eq__, object.__hash__  # a mapping's own would compare arrays

    def __init__(self, checkpoint: Checkpoint, backend: Backend) -> None:
        self._backend, self._plan, self._views = backend, checkpoint.plan, dict(views(checkpoint))
        self._kept: OrderedDict[tuple[str, int, int | None], Floats] = OrderedDict()

    def __getitem__(self, name: str) -> Floats:
        if name not in self._views:
            raise UnknownName.among(self._views, name, "This model has no weight named")
        view = self._views[name]
        array = view.arranged(self.stored(view.stored))
        if view.factor != 1 or view.offset:
            array = view.offset + view.factor * array
        array.flags.writeable = False
        return array

    def __contains__(self, name: object) -> bool:
        return name in self._views

    def __iter__(self) -> Iterator[str]:
        return iter(self._views)

    def __len__(self) -> int:
        return len(self._views)

    def __repr__(self) -> str:
        return f"<{len(self)} read-only weights: {', '.join(list(self)[:6])}, …>"

    @property
    def head(self) -> ops.Linear:
        assert self._plan.head, "the model has no head"
        return self._plan.head

    def head_row(self, token: int) -> Floats:
        """The token's unembedding vector."""
        return self.row(self.head.weight, token)

    def row(self, name: str, index: int) -> Floats:
        """One row of a weight, by the plan's name."""
        row: Floats = self._backend.weight(name, index, index + 1)[0].copy()
        return row

    def stored(self, name: str, start: int = 0, stop: int | None = None) -> Floats:
        """Rows of a weight, by the plan's name and in the plan's layout."""
        key = (name, start, stop)
        with _lock:
            rows = self._kept.pop(key, None)
            if rows is None:
                rows = self._backend.weight(name, start, stop).view()
                rows.flags.writeable = False
            self._kept[key] = rows
            excess = sum(array.nbytes for array in self._kept.values()) - KEPT_BYTES
            while excess > 0:
                excess -= self._kept.popitem(last=False)[1].nbytes
            return rows


def views(checkpoint: Checkpoint) -> Iterator[tuple[str, View]]:
    """Every weight, by the name that users know it by."""
    plan = checkpoint.plan
    named: set[str] = set()
    for op in plan.ops:
        for name, view in _views_of(op, checkpoint):
            named.add(view.stored)
            yield name, view
    for name, shape in plan.weights.items():
        if name not in named:  # TransformerLens has no name for it
            yield name, View(name, shape)


def _views_of(op: ops.Op, checkpoint: Checkpoint) -> Iterator[tuple[str, View]]:
    plan = checkpoint.plan
    match op:
        case ops.Embed(table="embed"):
            yield "W_E", View(op.table, plan.weights[op.table], factor=checkpoint.architecture.embedding_scale)
        case ops.Embed(by="position"):
            yield "W_pos", View(op.table, plan.weights[op.table])
        case ops.Affine():
            place = op.gain.rpartition(".")[0]
            yield f"{place}.w", View(op.gain, plan.weights[op.gain], offset=op.offset)
            if op.bias:
                yield f"{place}.b", View(op.bias, plan.weights[op.bias])
        case ops.Linear(role="head"):
            yield "W_U", View(op.weight, plan.weights[op.weight], (1, 0))
        case ops.Linear(role=str(role)):
            place = op.weight.rpartition(".")[0]
            if place in (f"blocks.{op.block}.attn", f"blocks.{op.block}.mlp"):  # the modules that TransformerLens has
                inputs = plan.named[op.inputs[0]].shape
                shape = (*op.shape, *inputs)
                # [heads, head width, width] → [heads, width, head width]; else the outputs go last
                axes = (0, 2, 1) if (len(op.shape), len(inputs)) == (2, 1) else _outputs_last(len(op.shape), len(shape))
                yield f"{place}.W_{_LETTERS[role]}", View(op.weight, shape, axes)
                if op.bias:
                    yield f"{place}.b_{_LETTERS[role]}", View(op.bias, op.shape)


def _outputs_last(outputs: int, axes: int) -> tuple[int, ...]:
    return (*range(outputs, axes), *range(outputs))
