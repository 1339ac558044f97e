"""The samples file: JSON Lines, one line for each run and one for each measurement, written as they are taken."""

import json
import platform
import subprocess
import sys
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path

OURS = "nextoken"
PEER_FORMAT = {"exact": "BF16", "bf16": "BF16", "q8": "Q8_0", "q6": "Q8_0", "q4": "Q4_0"}  # what each is held against
FORMATS = ("BF16", "Q8_0", "Q4_0", "Q4_K_M")  # as a precision: nextoken runs that very file
DRAFTED = "+draft"  # ends the precision of an engine that has a draft model
HEADED = "+head"  # ends the precision of nextoken with its learned draft head
ANY_FORMAT = ""  # on a peer's sample that every precision is held against


def undrafted(precision: str) -> str:
    return precision.partition("+")[0]


def peer_format(precision: str) -> str:
    return PEER_FORMAT.get(undrafted(precision), undrafted(precision))


def rival_formats(precision: str) -> set[str]:
    """Only nextoken with a draft model meets peers that have it too."""
    kind = peer_format(precision)
    return {kind, ANY_FORMAT, kind + DRAFTED if precision.endswith(DRAFTED) else kind}


@dataclass(frozen=True)
class Sample:
    run: str
    row: str
    model: str
    precision: str  # nextoken's precision; for a peer, the GGUF type
    engine: str
    variant: str  # the name of the engine's settings; "" is nextoken as the row defines it
    measure: str
    value: float


class Log:
    """Appends one run to a samples file."""

    def __init__(self, path: Path, threads: int) -> None:
        self.path = path
        self.run = datetime.now(UTC).isoformat(timespec="milliseconds")
        self.samples: list[Sample] = []
        machine = {"processor": processor(), "threads": threads}
        self._append({"run": self.run, **machine, "commit": commit(), "arguments": sys.argv[1:]})

    def add(self, sample: Sample) -> None:
        self.samples.append(sample)
        self._append(asdict(sample))

    def _append(self, record: dict[str, object]) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")


def read(path: Path) -> tuple[list[dict], list[Sample]]:
    """The runs that a samples file describes, and its samples."""
    records = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines() if line.strip()]
    return [r for r in records if "measure" not in r], [Sample(**r) for r in records if "measure" in r]


def commit() -> str | None:
    """The checkout's commit, which ends in -dirty if files have changed since. None outside git."""
    command = ["git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def processor() -> str:
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if line.startswith("model name")] if info.exists() else []
    return names[0].partition(":")[2].strip() if names else platform.processor() or platform.machine()
