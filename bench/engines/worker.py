"""Serves one adapter over standard input and output, a JSON line for each call. Needs only the standard library."""

import json
import os
import sys
from pkgutil import resolve_name


def serve(adapter: str, options: dict) -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # whatever the engine prints stays out of the answers
    engine = resolve_name(adapter)(**options)
    for line in sys.stdin:
        method, arguments, keywords = json.loads(line)
        print(json.dumps(getattr(engine, method)(*arguments, **keywords)), file=answers, flush=True)


if __name__ == "__main__":
    serve(sys.argv[1], json.loads(sys.argv[2]))
