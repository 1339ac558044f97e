"""The model under test, its GGUF files, and the texts that it is given."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

NEWS_TASK, NEWS_INSTRUCTION = "summarization", "Summarize: "


class UnavailableError(Exception):
    """Something that a measurement needs was not given, or an engine could not do it."""


class Subject:
    """A hub id, a checkpoint folder, or a SmolLM2-Instruct size such as 360M."""

    def __init__(self, source: str, gguf_folders: Sequence[Path]) -> None:
        is_size = re.fullmatch(r"[\d.]+[MB]", source)
        self.source = f"HuggingFaceTB/SmolLM2-{source}-Instruct" if is_size else source
        self.name = Path(self.source).name
        self._folders = gguf_folders

    def gguf(self, kind: str) -> Path:
        name = f"{self.name}-{kind}.gguf"
        for folder in self._folders:
            if (folder / name).exists():
                return folder / name
        raise UnavailableError(f"no {name} in the folders given by --gguf")

    @cached_property
    def tokenizer(self):
        """Every engine gets the same ids, from a tokenizer that belongs to none of the fast ones."""
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self.source)

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def chat_prompt(self, message: str) -> list[int]:
        turn = [{"role": "user", "content": message}]
        return self.encode(self.tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False))


def read_tasks(path: Path | None) -> dict[str, list[str]]:
    """The prompts of each task, from JSON Lines with the keys `task` and `prompt`."""
    if path is None:
        raise UnavailableError("this row needs --prompts")
    tasks = defaultdict(list)
    for line in path.read_text(encoding="utf-8").splitlines():
        if line.strip():
            record = json.loads(line)
            tasks[record["task"]].append(record["prompt"])
    return dict(tasks)


def read_prose(text: Path | None, prompts: Path | None) -> str:
    """Running text: the given file, or else the news articles among the prompts."""
    if text:
        return text.read_text(encoding="utf-8")
    return "\n\n".join(prompt.removeprefix(NEWS_INSTRUCTION) for prompt in read_tasks(prompts).get(NEWS_TASK, []))
