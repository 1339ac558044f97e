"""Models on the Hugging Face Hub, kept in its usual cache. The network is used only for what is not there yet."""

import glob
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import constants

from nextoken import families
from nextoken.checkpoint import gguf_names
from nextoken.checkpoint.files import read_config
from nextoken.checkpoint.folder import CONFIG, GENERATION, INDEX, TOKENIZER, WEIGHTS, weight_files
from nextoken.errors import CheckpointError

_ID = re.compile(
    r"(?P<id>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>\w[\w-]*([./]\w[\w-]*)*))?(:(?P<quant>\w[\w.-]*))?", re.A
)
_TOKENIZER_FILES = (TOKENIZER, "tokenizer_config.json", "special_tokens_map.json")
_TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/tool_use.jinja")
_SMALL_FILES = (CONFIG, GENERATION, INDEX, *_TOKENIZER_FILES, *_TEMPLATE_FILES)


@dataclass(frozen=True)
class Repository:
    """`owner/name`, then optionally `@revision`, then optionally `:QUANT` for a GGUF file."""

    id: str
    revision: str = "main"
    quant: str | None = None

    @staticmethod
    def parse(source: str) -> "Repository | None":
        match = _ID.fullmatch(source)
        return Repository(match["id"], match["revision"] or "main", match["quant"]) if match else None

    def folder(self) -> Path:
        """The files of a safetensors model. Weights are fetched last, once the config is known to be runnable."""
        cached = self.snapshot()
        if cached and _complete(cached):
            return cached
        folder = self.fetch(_SMALL_FILES)
        if not (folder / CONFIG).exists():
            raise CheckpointError(f"{self.id} has no {CONFIG}. {self._offer(self.files())}")
        families.recognise(read_config(folder / CONFIG))
        return self.fetch([path.name for path in weight_files(folder)] or [WEIGHTS], commit=folder.name)

    def gguf_file(self, quant: str) -> Path:
        if cached := self.snapshot():
            present = [path.relative_to(cached).as_posix() for path in cached.rglob("*.gguf")]
            names = gguf_names.choose(_listed(cached) or present, quant)
            if names and all((cached / name).exists() for name in names):
                return cached / names[0]
        files = self.files()
        if not (names := gguf_names.choose(files, quant)):
            raise CheckpointError(f"{self.id} has no {quant} file. {self._offer(files)}")
        return self.fetch(names) / names[0]

    def snapshot(self) -> Path | None:
        """The cache's folder for this revision, in the layout that huggingface_hub documents."""
        root = Path(constants.HF_HUB_CACHE, f"models--{self.id.replace('/', '--')}")
        try:
            commit = (root / "refs" / self.revision).read_text().strip()
        except (OSError, ValueError):
            commit = self.revision
        folder = root / "snapshots" / commit
        return folder if commit and folder.is_dir() else None

    def files(self) -> list[str]:
        from huggingface_hub import HfApi

        with self._explained():
            return HfApi().list_repo_files(self.id, revision=self.revision)

    def fetch(self, names: Sequence[str], commit: str | None = None) -> Path:
        """Download those of these files that exist, with progress on stderr."""
        from huggingface_hub import snapshot_download

        patterns = [glob.escape(name) for name in names]
        with self._explained():
            return Path(snapshot_download(self.id, revision=commit or self.revision, allow_patterns=patterns))

    def _offer(self, files: list[str]) -> str:
        if quants := gguf_names.quants(files):
            return f"It has GGUF files for {', '.join(quants)}: choose one, as in {self.id}:{quants[-1]}."
        return "It has no GGUF files. A model in safetensors form has a config.json, and is named with no :QUANT."

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the client lets through the errors of whichever HTTP library it uses
            raise CheckpointError(self._explain(error)) from error

    def _explain(self, error: BaseException) -> str:
        from huggingface_hub import errors

        page = f"https://huggingface.co/{self.id}"
        if isinstance(error.__cause__, errors.HfHubHTTPError):
            error = error.__cause__
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
        if isinstance(error, errors.GatedRepoError):
            return f"{self.id} is gated. Accept its terms at {page}, then run `hf auth login` or set HF_TOKEN."
        if isinstance(error, errors.RevisionNotFoundError):
            return f"{self.id} has no revision {self.revision}. Its branches are listed at {page}."
        if isinstance(error, errors.HFValidationError) or status in (401, 403, 404):
            return (
                f"{self.id} is neither a folder here nor a model that the hub will give. Check the spelling "
                "(owner/name); if the model is private or gated, run `hf auth login` or set HF_TOKEN."
            )
        if constants.HF_HUB_OFFLINE:
            return f"{self.id} is not fully downloaded, and HF_HUB_OFFLINE is set. Unset it, or give a local folder."
        reason = (str(error.__cause__ or error).strip() or type(error).__name__).splitlines()[0]
        return f"Cannot download {self.id}: {reason}. Check the network and the disk, or give a local folder."


def _complete(snapshot: Path) -> bool:
    """Another program, or an interrupted download, may have left only some of the files."""
    listed = _listed(snapshot) or (CONFIG, TOKENIZER)
    needed = [snapshot / name for name in _SMALL_FILES if name in listed]
    weights = weight_files(snapshot)
    return bool(weights) and all(path.exists() for path in needed + weights)


def _listed(snapshot: Path) -> list[str]:
    """The repository's files, if the client kept a list of them. Older ones do not."""
    try:
        return list(json.loads((snapshot.parents[1] / "trees" / f"{snapshot.name}.json").read_bytes())["files"])
    except (OSError, ValueError, LookupError, TypeError):
        return []
