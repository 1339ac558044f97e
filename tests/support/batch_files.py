"""A batch job's input and output."""

import json

LINES = [{"prompt": f"Row é{number}", "max_tokens": 5, "sample": True} for number in range(4)]


def write(path, lines):
    text = "".join(f"{line if isinstance(line, str) else json.dumps(line, ensure_ascii=False)}\n" for line in lines)
    path.write_text(text, encoding="utf-8", errors="surrogateescape", newline="\n")
    return path


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
