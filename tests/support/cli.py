"""Run the command line inside the test process."""

import json
import os
import tempfile
from dataclasses import dataclass

from nextoken.cli import main


@dataclass
class Run:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


def run_cli(capture, *arguments, stdin=b""):
    """`capture` is pytest's capsys."""
    saved = os.dup(0)
    with tempfile.TemporaryFile() as source:
        source.write(stdin)
        source.seek(0)
        os.dup2(source.fileno(), 0)
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as stop:
            return Run(stop.code, *capture.readouterr())
        finally:
            os.dup2(saved, 0)
            os.close(saved)
