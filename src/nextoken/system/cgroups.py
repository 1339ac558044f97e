"""Limits that a Linux container puts on this process. Elsewhere there are none."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

ROOT, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def read(controller: str, v2_file: str, *v1_files: str) -> Iterator[str]:
    """The limit's text in this process's group and each one above it. Version 1's files are joined by a space."""
    with suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and controller not in controllers.split(","):
                continue
            mount, files = (ROOT / controller, v1_files) if controllers else (ROOT, (v2_file,))
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                with suppress(OSError):
                    yield " ".join((mount / folder / name).read_text().strip() for name in files)
