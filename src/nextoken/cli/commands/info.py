"""`nextoken info`: show a model's shapes, parameters, memory and kernels."""

from typing import Any

from nextoken.cli.options.flags import Json
from nextoken.cli.options.model import ModelOptions
from nextoken.cli.rendering.terminal import harmless, print_json, show, table
from nextoken.system import memory

_LABELS = {
    "kv_heads": "key/value heads",
    "mlp_width": "MLP width",
    "tied": "head tied to embedding",
    "parameters_saved": "parameters saved by tying",
    "token_operations": "operations per token",
    "weight_bytes": "weights in memory",
    "cache_bytes_per_token": "KV cache per token",
    "cache_bytes_in_use": "KV cache in use",
    "cache_bytes": "KV cache limit",
}


def info(loader: ModelOptions, json: Json = False) -> None:
    """Show a model's shapes and parameters, what tying saves, its memory, and the kernels in use."""
    facts = loader.load().info()
    if json:
        print_json(facts)
        return
    rows = table("", "")
    for name, value in facts.items():
        rows.add_row(_LABELS.get(name, name.replace("_", " ")), harmless(_readable(name, value)))
    show(rows)


def _readable(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return memory.show(value) if "bytes" in name else f"{value:,}"
    if isinstance(value, list | tuple):
        return ", ".join(map(str, value))
    return str(value)
