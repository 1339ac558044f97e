"""A job's settings, and the keys that tie each output row to them."""

import json
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from xxhash import xxh3_64_hexdigest

from nextoken.checkpoint import Checkpoint, open_checkpoint
from nextoken.errors import CheckpointError
from nextoken.model import Model

_LOCAL_FILES = ("*.safetensors", "*.gguf", "config.json", "generation_config.json", "tokenizer*", "chat_template*")

Json = dict[str, Any]


@dataclass(frozen=True)
class Job:
    source: str
    load: Json = field(default_factory=dict)  # options of `nextoken.load`
    defaults: Json = field(default_factory=dict)  # options for the short forms
    name: str | None = None  # what `model` says in OpenAI's form
    fingerprint: str = ""  # the back end, and a digest of the model's contents; `pinned` fills it in
    truncate: bool = False  # the default for the short forms that embed and rerank

    def pinned(self) -> Self:
        """The job, tied to the model that its source names now."""
        checkpoint = open_checkpoint(self.source, self.load.get("context"), self.load.get("adapter"))
        return replace(self, fingerprint=self._fingerprint(checkpoint, self.load.get("backend", "auto")))

    def checked(self, model: Model) -> Model:
        """Refuse another model: the files may have changed since `pinned`, or differ on another node."""
        if (found := self._fingerprint(model.checkpoint, model.engine.backend.name)) != self.fingerprint:
            raise CheckpointError(
                f"{self.source} was loaded as {found}, but this job began with {self.fingerprint}. Give every node "
                "the same files (for a hub model, name a commit: owner/name@COMMIT) and, at q6 or q4, the same "
                "NEXTOKEN_ISA."
            )
        return model

    def key(self, text: str) -> str:
        """A hash of an input line and of all else that can change its row."""
        return _digest(self._settings, text)

    def unpinned_key(self, text: str) -> str:
        """The key in a row that has no fingerprint. It knows a model by its name, and its files' sizes and times."""
        return _digest(self._unpinned_settings, text)

    def _fingerprint(self, checkpoint: Checkpoint, backend: str) -> str:
        if backend in ("auto", "cpu"):
            from nextoken.backends.cpu.kernels.isa import choose
            from nextoken.quant.formats import CALIBRATED

            # Instruction sets round alike, but without fused multiply-add, in calibration and in bfloat16 products.
            isa, precision = choose(), self.load.get("precision")
            own = isa.plain or precision in CALIBRATED or (precision == "bf16" and isa.bfloat16)
            backend = f"cpu-{isa.name}" if own else "cpu"
        return f"{backend}-{checkpoint.identity}"

    @cached_property
    def _settings(self) -> str:
        return self._settings_for(self.fingerprint)

    @cached_property
    def _unpinned_settings(self) -> str:
        path = Path(self.source).expanduser()
        files = [path] if path.is_file() else sorted(file for pattern in _LOCAL_FILES for file in path.glob(pattern))
        stamps = [(file.name, file.stat().st_size, int(file.stat().st_mtime)) for file in files]
        return self._settings_for(stamps or self.source)

    def _settings_for(self, model: object) -> str:
        load = [self.load.get(name) for name in ("precision", "context", "chat_template")]
        defaults = self.defaults | {"truncate": self.truncate}
        given = {name: value for name, value in defaults.items() if value not in (None, []) and value is not False}
        return json.dumps([self.name or self.source, model, load, given], sort_keys=True)


def _digest(settings: str, text: str) -> str:
    return xxh3_64_hexdigest(f"{settings}\n{text}".encode(errors="surrogateescape"))
