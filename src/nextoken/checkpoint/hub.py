"""Models on the Hugging Face Hub, kept in its usual cache. The network is used only for what is not there yet."""

import errno
import glob
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import constants

from nextoken.checkpoint import gguf_names, pooling
from nextoken.checkpoint.files import read_config
from nextoken.checkpoint.folder import CONFIG, GENERATION, INDEX, WEIGHTS, read_settings, weight_files
from nextoken.checkpoint.lora_config import ADAPTER, ADAPTER_WEIGHTS, LoraConfig
from nextoken.errors import CheckpointError, NextokenError
from nextoken.text import files as text_files

_ID = re.compile(
    r"(?P<id>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>\w[\w-]*([./]\w[\w-]*)*))?(:(?P<quant>\w[\w.-]*))?", re.A
)
_SETTINGS = (CONFIG, GENERATION, ADAPTER)
_SMALL_FILES = (*_SETTINGS, INDEX, *text_files.FILES, *pooling.FILES)
_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOTDIR, errno.EEXIST)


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

    def folder(self, context: int | None = None) -> Path:
        """The files of a safetensors model. Weights are fetched last, once all else is known to be runnable."""
        cached = self.snapshot()
        if cached and _opens(cached) and _opens(cached := self._completed(cached)):  # it may have gained an adapter
            return cached
        commit, files = self.listing()
        folder = self._small_files(commit, files)
        names = [WEIGHTS] if WEIGHTS in files else [path.name for path in weight_files(folder)]
        if ADAPTER in files:
            LoraConfig(folder)
        if names or ADAPTER not in files:
            read_settings(folder, self.id, context)
        names += [ADAPTER_WEIGHTS] if {ADAPTER, ADAPTER_WEIGHTS} <= set(files) else []
        if absent := [name for name in names if name not in files]:
            raise CheckpointError(f"{self.id} lacks {absent[0]}, which its {INDEX} lists. Choose another revision.")
        return self.fetch(names, folder.name) if names else folder

    def gguf_file(self, quant: str, context: int | None = None) -> Path:
        if cached := self.snapshot():
            present = [path.relative_to(cached).as_posix() for path in cached.rglob("*.gguf")]
            names = gguf_names.choose(_listed(cached) or present, quant)
            if names and all((cached / name).exists() for name in names):
                return cached / names[0]

        from nextoken.checkpoint.gguf import read_parts
        from nextoken.checkpoint.gguf.remote import HubFile

        commit, files = self.listing()
        if not (names := gguf_names.choose(files, quant)):
            raise CheckpointError(f"{self.id} has no {quant} file. {self._offer(files)}")
        if absent := [name for name in names if name not in files]:
            raise CheckpointError(f"{self.id} lacks the part {absent[0]}. Choose another quantization.")
        with self._explained():
            read_parts([HubFile(self.id, commit, name) for name in names], context)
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

    def listing(self) -> tuple[str, list[str]]:
        """The revision's commit, and its files."""
        from huggingface_hub import HfApi

        with self._explained():
            info = HfApi().model_info(self.id, revision=self.revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        return info.sha or self.revision, [file.rfilename for file in info.siblings or ()]

    def fetch(self, names: Sequence[str], commit: str | None = None) -> Path:
        """Download files that the repository has, with progress on stderr."""
        from huggingface_hub import hf_hub_download, snapshot_download

        patterns = [glob.escape(name) for name in names]
        with self._explained():
            folder = Path(snapshot_download(self.id, revision=commit or self.revision, allow_patterns=patterns))
            for name in names:  # when the hub fails, that call hands back whatever is cached
                if not (folder / name).exists():
                    hf_hub_download(self.id, name, revision=folder.name)
        return folder

    def _small_files(self, commit: str, files: list[str]) -> Path:
        """Fetch all but the weights, and note which files there are not, so that the hub is asked only once."""
        if CONFIG not in files and ADAPTER not in files:
            raise CheckpointError(f"{self.id} has no {CONFIG}. {self._offer(files)}")
        names = [name for name in _SMALL_FILES if name in files]
        folder = self.fetch(names)
        with suppress(OSError):  # a cache may be read-only
            for name in {*_SMALL_FILES, WEIGHTS} - set(files):
                mark = _absent(folder.with_name(commit), name)
                mark.parent.mkdir(parents=True, exist_ok=True)
                mark.touch()
        return folder

    def _completed(self, cached: Path) -> Path:
        """Another program may have fetched only what it reads. The rest comes from the same commit."""
        if not (lacking := _lacking(cached)):
            return cached
        pinned = replace(self, revision=cached.name)
        try:
            commit, files = pinned.listing()
        except CheckpointError as error:
            if not _listed(cached):  # nothing says that the repository has those files
                return cached
            raise CheckpointError(f"The cached copy of {self.id} lacks {', '.join(lacking)}. {error}") from error
        return pinned._small_files(commit, files)

    def _offer(self, files: list[str]) -> str:
        if quants := gguf_names.quants(files):
            return f"It has GGUF files for {', '.join(quants)}: choose one, as in {self.id}:{quants[-1]}."
        return "It has no GGUF files. A model in safetensors form has a config.json, and is named with no :QUANT."

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except NextokenError:
            raise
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
        if status == 429:
            return (
                f"The hub is limiting requests (429), so {self.id} cannot be downloaded now. Try again in a few "
                "minutes, or raise the limit: run `hf auth login` or set HF_TOKEN."
            )
        if status and status >= 500:
            return f"The hub has a fault of its own ({status}), so {self.id} cannot be downloaded now. Try again later."
        if constants.HF_HUB_OFFLINE:
            return f"{self.id} is not fully downloaded, and HF_HUB_OFFLINE is set. Unset it, or give a local folder."
        if isinstance(error, OSError) and error.errno in _DISK_FAULTS:
            return (
                f"Cannot write {self.id} to {constants.HF_HUB_CACHE}: {error.strerror}. Make room or allow writing "
                "there, or set HF_HUB_CACHE to another folder."
            )
        reason = (str(error.__cause__ or error).strip() or type(error).__name__).splitlines()[0]
        return f"Cannot download {self.id}: {reason}. Check the network, or give a local folder."


def _opens(snapshot: Path) -> bool:
    """Whether the files that every model has are there, or an adapter that comes with no model."""
    if (snapshot / ADAPTER).exists():
        fetched = (snapshot / ADAPTER_WEIGHTS).exists()
        if not fetched or not _offered(snapshot, [WEIGHTS, INDEX]):
            return fetched
    weights = weight_files(snapshot)
    needed = [snapshot / CONFIG, snapshot / text_files.TOKENIZER, *weights]
    return bool(weights) and all(path.exists() for path in needed)


def _lacking(snapshot: Path) -> list[str]:
    """The small files that would be read, that are not cached, and that the repository may have."""
    # With no list of the repository's files, the hub is not asked about pooling for a model that shows no sign of it.
    encoder = (snapshot / CONFIG).exists() and read_config(snapshot / CONFIG).has("type_vocab_size")
    pools = _listed(snapshot) or (snapshot / pooling.MODULES).exists() or encoder
    read = (*_SETTINGS, *text_files.files_read(snapshot), *(pooling.FILES if pools else ()))
    return _offered(snapshot, [name for name in read if not (snapshot / name).exists()])


def _offered(snapshot: Path, names: list[str]) -> list[str]:
    """Those of the files that the repository may have."""
    listed = _listed(snapshot)
    return [name for name in names if (name in listed if listed else not _absent(snapshot, name).exists())]


def _absent(snapshot: Path, name: str) -> Path:
    """The cache's mark for a file that a commit does not have."""
    return snapshot.parents[1] / ".no_exist" / snapshot.name / name


def _listed(snapshot: Path) -> list[str]:
    """The repository's files, if the client kept a list of them. Older ones do not."""
    try:
        return list(json.loads((snapshot.parents[1] / "trees" / f"{snapshot.name}.json").read_bytes())["files"])
    except (OSError, ValueError, LookupError, TypeError):
        return []
