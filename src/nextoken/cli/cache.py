"""nextoken cache"""

from dataclasses import asdict
from datetime import datetime
from typing import Annotated

import typer

from nextoken import diskcache
from nextoken.cli.options import Json
from nextoken.cli.terminal import harmless, print_json, show, size_text, table, write


def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Remove every entry.")] = False, json: Json = False
) -> None:
    """Show the compiled kernels and packed weights that are kept between runs.

    Clearing them costs only the time to make them again. Downloaded models are in Hugging Face's cache, and stay.
    """
    freed = diskcache.clear() if clear else 0
    folder, entries = diskcache.folder(), diskcache.entries()
    size = sum(entry.size for entry in entries)
    if json:
        print_json({"folder": str(folder), "size": size, "freed": freed, "entries": list(map(asdict, entries))})
        return
    if entries:
        rows = table("kind", "name", "size", "last used", left=("kind", "name", "last used"))
        for entry in reversed(entries):
            used = f"{datetime.fromtimestamp(entry.used):%Y-%m-%d %H:%M}"
            rows.add_row(entry.kind, harmless(entry.name.rpartition("-")[0]), size_text(entry.size), used)
        show(rows)
    write(f"{f'Freed {size_text(freed)}. ' if clear else ''}{folder} holds {size_text(size)}.\n")
