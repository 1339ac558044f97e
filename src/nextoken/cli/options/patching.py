"""The options that patch the forward pass: ablation of heads, and steering."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import numpy as np

from nextoken import probes
from nextoken.cli.options.flags import option
from nextoken.errors import OptionError

if TYPE_CHECKING:
    from nextoken.graph.patches import AffinePatch


@dataclass(frozen=True)
class PatchOptions:
    """Changes to make in the forward pass."""

    zero_head: Annotated[
        list[str] | None,
        option("Patching", "Ablate a head: set its output to zero, as in 9.6. Repeatable.", metavar="LAYER.HEAD"),
    ] = None
    steer: Annotated[
        list[str] | None,
        option("Patching", "Add the vector in a .npy file to a value. Repeatable.", metavar="NAME=FILE"),
    ] = None

    def heads(self) -> list[tuple[int, int]]:
        """The layer and head of each --zero-head."""
        found = []
        for item in self.zero_head or ():
            if not (match := re.fullmatch(r"([0-9]{1,6})\.([0-9]{1,6})", item)):
                raise OptionError(f"zero_head takes LAYER.HEAD, such as 9.6, not {item!r}.", "zero_head")
            found.append((int(match[1]), int(match[2])))
        return found

    def patches(self) -> "dict[str, AffinePatch]":
        found: dict[str, list[AffinePatch]] = {}
        for layer, head in self.heads():
            found.setdefault(f"blocks.{layer}.*.hook_z", []).append(probes.zero_head(head))
        for item in self.steer or ():
            name, _, path = item.partition("=")
            if not (name and path):
                raise OptionError(
                    f"steer takes NAME=FILE, such as blocks.6.hook_resid_pre=v.npy, not {item!r}.", "steer"
                )
            try:
                vector = np.load(path, mmap_mode="r", allow_pickle=False)
            except (ValueError, EOFError):
                raise OptionError(f"{path} is not a .npy file of numbers. Write it with numpy.save.", "steer") from None
            found.setdefault(name, []).append(probes.steer(vector))
        return {name: probes.combine(*patches) for name, patches in found.items()}
