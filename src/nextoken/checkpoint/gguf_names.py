"""How GGUF files are named: `Model-Q4_K_M.gguf`, or in parts, `Model-Q4_K_M-00001-of-00003.gguf`."""

import re
from collections.abc import Iterable

_PART = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")


def parts(name: str) -> list[str]:
    """The names of all the parts of the model that `name` is a part of."""
    if not (match := _PART.search(name)) or not int(match[2]):
        return [name]
    return [f"{name[: match.start()]}-{part:05}-of-{match[2]}.gguf" for part in range(1, int(match[2]) + 1)]


def choose(names: Iterable[str], quant: str) -> list[str]:
    """The parts of the model whose name ends in `quant`, or none. Of several, the one with the plainest name."""
    ending = re.compile(rf"(^|[-._/]){re.escape(_stem(quant))}$", re.IGNORECASE)
    found = sorted((name for name in _models(names) if ending.search(_stem(name))), key=lambda name: (len(name), name))
    return parts(found[0]) if found else []


def quants(names: Iterable[str]) -> list[str]:
    return sorted({re.split(r"[-./]", _stem(name))[-1] for name in _models(names)})


def _models(names: Iterable[str]) -> list[str]:
    return [name for name in names if name.endswith(".gguf") and not re.search("mmproj|imatrix[.]gguf", name)]


def _stem(name: str) -> str:
    return _PART.sub("", name).removesuffix(".gguf")
