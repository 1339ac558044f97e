"""Child processes that stand still while another engine is being timed."""

import json
import os
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil

from bench.subject import UnavailableError

ROOT = Path(__file__).parents[2]


def child_environment(extra: Mapping[str, str]) -> dict[str, str]:
    """This process's environment, with `bench` importable by any Python."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": path, **extra}


class Child:
    """A long-lived process. It is suspended between calls, so that no spinning thread takes a rival's core."""

    def __init__(self, command: Sequence[object], environment: Mapping[str, str], piped: bool) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as the process)
        self.process = psutil.Popen(
            list(map(str, command)),
            env=child_environment(environment),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE if piped else self._errors,
            stderr=self._errors,
            text=True,
        )

    @contextmanager
    def awake(self) -> Iterator[None]:
        try:
            self.process.resume()
            yield
            self.process.suspend()
        except (OSError, EOFError, psutil.NoSuchProcess) as error:
            raise self.failure(error) from error

    def failure(self, cause: object) -> UnavailableError:
        """An error that ends with the process's last words."""
        self._errors.seek(0)
        return UnavailableError(f"{cause}\n{self._errors.read()[-1500:].decode(errors='replace')}")

    def close(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self.process.kill()
        self.process.wait()
        self._errors.close()


class Worker(Child):
    """An adapter class in another Python (see `worker`); its methods are called as if it were here."""

    def __init__(self, python: object, adapter: str, options: dict, environment: Mapping[str, str]) -> None:
        command = [python, "-m", "bench.engines.worker", adapter, json.dumps(options)]
        super().__init__(command, environment, piped=True)
        for method in ("ready", "speed", "reply", "batch", "info", "idle", "memory"):
            setattr(self, method, partial(self._call, method))

    def _call(self, method: str, *arguments: object, **options: object):
        with self.awake():
            print(json.dumps([method, arguments, options]), file=self.process.stdin, flush=True)
            if not (line := self.process.stdout.readline()):
                raise EOFError("the engine's process ended")
        return json.loads(line)
