"""What a family is: how to read its config, and where its checkpoints keep each weight."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from nextoken.architecture import Architecture
from nextoken.families.config import Config


@dataclass(frozen=True)
class Stored:
    """A stored module whose tensors are not laid out as the plan's are. `checkpoint/binding.py` rearranges them."""

    name: str
    transposed: bool = False  # matrices are [inputs, outputs]
    per_head: bool = False  # fused parts take turns within each head
    paired: bool = False  # each head's rotary pairs are neighbours, not half a head apart
    bare: bool = False  # `name` is the tensor itself, with no ".weight" after it
    single: bool = False  # one number stands for all of a vector's


# The plan's modules → the checkpoint's. Each `*` is a number, such as the layer's. The plan's `X` or `X.gain` is the
# stored `.weight`, and `X.bias` the stored `.bias`. Modules with one stored name are fused, in the table's order.
TensorTable = Mapping[str, str | Stored]


@dataclass(frozen=True)
class Family:
    model_type: str  # as in config.json
    classes: tuple[str, ...]  # what config.json may list under "architectures"
    architecture: Callable[[Config], Architecture]
    tensors: TensorTable
    defaults: Mapping[str, Any] = field(default_factory=dict)  # transformers' values for settings that are left out
    prefixes: tuple[str, ...] = ("model.",)  # a stored name may start with any of these
    section: str | None = None  # where a multimodal config keeps the text model's settings
    ships_code: bool = False  # its repositories carry a copy of transformers' own model code, which is ignored
    per_layer: bool = False  # it reads per_layer_config
