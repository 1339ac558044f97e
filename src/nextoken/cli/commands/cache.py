"""`nextoken cache`: show or clear the disk cache."""

from dataclasses import asdict
from datetime import datetime
from typing import Annotated

import typer

from nextoken.cli.options.flags import Json
from nextoken.cli.rendering.terminal import harmless, print_json, show, table, write
from nextoken.system import disk_cache, memory


def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Remove every entry.")] = False, json: Json = False
) -> None:
    """Show the compiled kernels and packed weights that are kept between runs.

    Clearing them costs only the time to make them again. Downloaded models are in Hugging Face's cache, and stay.
    """
    freed = disk_cache.clear() if clear else 0
    folder, entries = disk_cache.folder(), disk_cache.entries()
    size = sum(entry.size for entry in entries)
    if json:
        print_json({"folder": str(folder), "size": size, "freed": freed, "entries": list(map(asdict, entries))})
        return
    if entries:
        _show(entries)
    write(f"{f'Freed {memory.show(freed)}. ' if clear else ''}{folder} holds {memory.show(size)}.\n")


def _show(entries: list[disk_cache.Entry]) -> None:
    """One line for all the entries of a name, since a kernel is compiled for many shapes. The latest come first."""
    named: dict[tuple[str, str], list[disk_cache.Entry]] = {}
    for entry in reversed(entries):
        named.setdefault((entry.kind, entry.name.rpartition("-")[0]), []).append(entry)
    rows = table("kind", "name", "entries", "size", "last used", left=("kind", "name", "last used"))
    for (kind, name), group in named.items():
        used = f"{datetime.fromtimestamp(group[0].used):%Y-%m-%d %H:%M}"
        rows.add_row(kind, harmless(name), str(len(group)), memory.show(sum(entry.size for entry in group)), used)
    show(rows)
