"""An adapter's weights, packed beside a base model's store, which stays as it is."""

from collections import defaultdict

import numpy as np

from nextoken.arrays import Array, Floats
from nextoken.backends.cpu.kernels.isa import Isa
from nextoken.backends.cpu.weights.store import Lora, Store, packed_bytes
from nextoken.graph import ops
from nextoken.graph.plan import Plan
from nextoken.graph.weights import Adapter, Grid, Tensor, Weights
from nextoken.quant.formats import BITS, Format, choose_formats
from nextoken.quant.hadamard import ROTATION


class Overlay:
    """What an adapter adds to a store: the weights that it replaces whole, and its factors."""

    def __init__(self, plan: Plan, adapter: Adapter, precision: str) -> None:
        kept = {id(tensor): name for name, tensor in adapter.base.tensors.items()}
        self.shared = {name: kept[id(tensor)] for name, tensor in adapter.tensors.items() if id(tensor) in kept}
        self.tensors = {name: tensor for name, tensor in adapter.tensors.items() if name not in self.shared}
        self.formats: dict[str, Format] = {}
        self.loras: dict[str, Lora] = {}
        # Only the token tables are quantized. Another matrix would need the channel scales of its input's readers.
        for name, form in choose_formats(plan, Weights(adapter.tensors), "exact").items():
            if name in self.tensors:
                lossy = precision in BITS and name in ("embed", "unembed")
                self.formats[name] = Format(Grid(8, ROTATION), rotated=True) if lossy else form

        readers: dict[str, list[str]] = defaultdict(list)
        for op in plan.ops:
            if isinstance(op, ops.Linear) and op.weight in adapter.updates:
                readers[op.inputs[0]].append(op.weight)
        import ml_dtypes  # here, so that only a load with an adapter pays for it

        dtype = np.dtype(np.float32 if precision == "exact" else ml_dtypes.bfloat16)
        for names in readers.values():  # their As are stacked, which fills the panels and takes one matmul
            updates = {name: adapter.updates[name] for name in names}
            downs, stack = list(dict.fromkeys(update.down for update in updates.values())), f"{names[0]}.lora_A"
            self._add(stack, downs, 1.0, dtype)
            for name, update in updates.items():
                first = sum(down.shape[0] for down in downs[: downs.index(update.down)])
                self.loras[name] = Lora(stack, first, f"{name}.lora_B", f"{name}.lora_A.T")
                self._add(self.loras[name].up, [update.up], update.scale, dtype)
                if precision == "exact":
                    self._add(self.loras[name].back, [_transposed(update.down)], 1.0, dtype)
        self.plan = Plan((), {name: tensor.shape for name, tensor in self.tensors.items()})

    @property
    def size(self) -> int:
        return packed_bytes(self.plan, self.formats)

    def _add(self, name: str, parts: list[Tensor], scale: float, dtype: np.dtype[np.generic]) -> None:
        def read(start: int, stop: int) -> Array:
            return (np.concatenate([part.floats() for part in parts])[start:stop] * scale).astype(dtype)

        self.tensors[name] = Tensor((sum(part.shape[0] for part in parts), parts[0].shape[1]), dtype.name, read)
        self.formats[name] = Format(dtype.name)


def _transposed(matrix: Tensor) -> Tensor:
    return Tensor(matrix.shape[::-1], "float32", lambda start, stop: matrix.floats().T[start:stop].copy())


class AdaptedStore(Store):
    def __init__(self, base: Store, overlay: Overlay, isa: Isa, threads: int) -> None:
        super().__init__(overlay.plan, overlay.formats, isa)
        self.fill(Weights(overlay.tensors), threads)
        self.loras, self.size = overlay.loras, self.size + base.size
        for name, source in overlay.shared.items():
            self._shapes[name] = base._shapes[source]
            if source in base.matrices:
                self.matrices[name] = base.matrices[source]
            else:
                self._vectors[name] = base._vectors[source]

    def floats(self, name: str, start: int, stop: int | None) -> Floats:
        """With the weight's update added."""
        rows = super().floats(name, start, stop)
        if lora := self.loras.get(name):
            up = super().floats(lora.up, start, stop)
            rows += up @ super().floats(lora.down, lora.first, lora.first + up.shape[1])
        return rows
