"""The options that say which model to load, and how to run it."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from nextoken.cli.options.flags import option, size_option
from nextoken.cli.options.reading import read_text
from nextoken.cli.rendering.terminal import progress
from nextoken.loading import load
from nextoken.model import DEFAULT_MODEL, Model


@dataclass(frozen=True)
class ModelOptions:
    model: Annotated[
        str,
        option(
            "Model",
            f"A hub id, a folder, a .gguf file or toy (random weights). Default: {DEFAULT_MODEL}.",
            "-m",
            "--model",
            metavar="NAME",
        ),
    ] = DEFAULT_MODEL
    adapter: Annotated[
        str | None, option("Model", "A LoRA adapter's folder or hub id, to apply to the model.", metavar="NAME")
    ] = None
    precision: Annotated[
        str | None, option("Model", "exact (the default), bf16, or quantization to q8, q6 or q4.", metavar="NAME")
    ] = None
    backend: Annotated[str, option("Model", "auto (the default), cpu, cuda or reference.", metavar="NAME")] = "auto"
    threads: Annotated[int | None, option("Model", "CPU threads. Default: one for each usable core.")] = None
    context: Annotated[int | None, option("Model", "Lower the limit on prompt plus reply, in tokens.")] = None
    cache_bytes: Annotated[int | None, size_option("Model", "Cap the KV and prefix cache, as in 1GB.")] = None
    no_speculate: Annotated[bool, option("Model", "Turn speculative decoding off.", "--no-speculate")] = False
    draft: Annotated[
        str | None,
        option("Model", "A smaller model to draft for this one; or head, to train a draft head once.", metavar="MODEL"),
    ] = None
    chat_template: Annotated[
        Path | None, option("Model", "A Jinja file to use as the chat template.", metavar="FILE")
    ] = None

    def keywords(self, **more: Any) -> dict[str, Any]:
        """As `nextoken.load` takes them, after the model's name."""
        options = asdict(self) | more
        del options["model"]
        options["speculate"] = not options.pop("no_speculate")
        options["chat_template"] = self.chat_template and read_text(self.chat_template)
        return options

    def load(self, **more: Any) -> Model:
        with progress() as report:
            return load(self.model, progress=report, **self.keywords(**more))
