"""Answer a question from a folder of notes, and name the sources: embed, retrieve, rerank, then chat.

python examples/rag.py NOTES "When is the boiler due for a service?"
"""

import argparse
import re
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

import nextoken

PASSAGE_TOKENS, CANDIDATES, SOURCES = 160, 20, 3
MARGIN = 5  # a source's score, a logit, is within this of the best
NO_ANSWER = -8  # below this, the cross-encoder sees no answer in a passage


class Passage(NamedTuple):
    file: Path
    line: int
    text: str


def read_note(file):
    try:
        text = file.read_text("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        sys.exit(printable(f"{file} is not UTF-8 text. Save it as UTF-8."))
    return text


def split(passage, embedder):
    """Passages that are short enough: a long one is cut near its middle, at the strongest kind of break there."""
    file, line, text = passage
    if not text.strip():
        return []
    if len(text) < 20 * PASSAGE_TOKENS and len(embedder.encode(text)) <= PASSAGE_TOKENS:
        return [Passage(file, line + text[: text.index(text.strip())].count("\n"), text.strip())]
    quarter = len(text) // 4
    breaks = (re.compile(kind).search(text, quarter, 3 * quarter) for kind in (r"\n[ \t]*\n", r"[.!?]\s|。|\n", r"\s"))
    cut = next((found.end() for found in breaks if found), len(text) // 2)
    halves = Passage(file, line, text[:cut]), Passage(file, line + text.count("\n", 0, cut), text[cut:])
    return [piece for half in halves for piece in split(half, embedder)]


def retrieve(question, folder):
    """The passages that answer the question best."""
    embedder = nextoken.load("sentence-transformers/all-MiniLM-L6-v2")
    notes = sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".md", ".txt") and path.is_file())
    shown = (note for note in notes if not any(part.startswith(".") for part in note.relative_to(folder).parts))
    passages = [passage for note in shown for passage in split(Passage(note, 1, read_note(note)), embedder)]
    if not passages:
        sys.exit(printable(f"{folder} is not a folder with text in .md or .txt files."))
    cosines = embedder.embed(passage.text for passage in passages) @ embedder.embed(question)  # of unit vectors
    nearest = [passages[index] for index in np.argsort(-cosines)[:CANDIDATES]]

    scores = nextoken.load("cross-encoder/ms-marco-MiniLM-L6-v2").rerank(question, [each.text for each in nearest])
    least = max(scores.max() - MARGIN, NO_ANSWER)
    return [nearest[index] for index in np.argsort(-scores)[:SOURCES] if scores[index] >= least]


def printable(text):
    """So that a note cannot drive the terminal."""
    return re.sub(r"[\0-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "\ufffd", text)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="holds .md and .txt files, at any depth")
    parser.add_argument("question")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="the model that answers")
    options = parser.parse_args()
    sys.stdout.reconfigure(errors="replace")  # a terminal may lack a note's characters

    sources = retrieve(options.question, options.folder)
    if not sources:
        print("The notes do not seem to answer that.")
        return
    notes = "\n\n".join(source.text for source in sources)
    message = f"Notes:\n{notes}\n\nAnswer briefly, using only the notes. {options.question}"
    print(printable(nextoken.load(options.model).chat(message, max_tokens=150).text), "\n\nSources:", sep="")
    for source in sources:
        print(printable(f"  {source.file.relative_to(options.folder).as_posix()}, line {source.line}"))


if __name__ == "__main__":
    try:
        main()
    except (nextoken.NextokenError, OSError) as error:
        sys.exit(printable(str(error)))
