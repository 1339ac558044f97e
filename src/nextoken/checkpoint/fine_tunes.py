"""What training leaves in a model's folder, and in the names of its tensors."""

import re
from collections.abc import Mapping
from pathlib import Path

from nextoken.checkpoint.stored import Entry
from nextoken.text.files import TOKENIZER

# What torch.compile, DistributedDataParallel, FSDP and activation checkpointing put into the names.
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|module|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_STEP = re.compile(r"checkpoint-(\d+)")


def unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name)


def tokenizer_folder(folder: Path) -> Path:
    """Trainer writes no tokenizer into its checkpoints unless it was given one. The run's own folder may have it."""
    run = folder.absolute().parent
    inherits = _STEP.fullmatch(folder.absolute().name) and not (folder / TOKENIZER).exists()
    return run if inherits and (run / TOKENIZER).exists() else folder


def why_no_adapter(folder: Path) -> str:
    return _why_a_run(folder) or "Give the folder that peft saved. A whole model goes in as the source."


def why_no_config(folder: Path) -> str:
    if cause := _why_a_run(folder):
        return cause
    if any(folder.glob("*.safetensors")):
        return "Trainer saves none for a compiled or wrapped model: copy it from the model that was fine-tuned."
    return _why_sharded(folder) or "Give the folder that holds it, or the path of a .gguf file."


def why_no_weights(folder: Path, expected: str) -> str:
    if (folder / expected).exists():
        return "That file holds no tensors: save the model again."
    if others := sorted(path.name for path in folder.glob("*.safetensors") if path.name != "model.safetensors"):
        return f"It has {others[0]!r:.80}: if that holds all the weights, rename it. Shards need their index."
    return (
        _why_a_run(folder)
        or _why_sharded(folder)
        or (
            "nextoken does not open pickle files such as pytorch_model.bin or adapter_model.bin, because they can run "
            "code: save the model with save_pretrained, which writes safetensors."
        )
    )


def why_no_tensor(name: str, entries: Mapping[str, Entry], head: bool) -> str:
    if found := next((entry for key, entry in entries.items() if key.endswith(f".{name}")), None):
        return f"It has {found.name!r:.120}, so it was saved inside another module: save the language model alone."
    if head:
        return "It was saved without its head; or, if the head is the embedding, set tie_word_embeddings to true."
    return "The config and the weights must come from the same model, saved whole."


def _why_a_run(folder: Path) -> str | None:
    steps = {int(found[1]): path for path in folder.glob("checkpoint-*") if (found := _STEP.fullmatch(path.name))}
    if not steps:
        return None
    return f"It holds a training run's checkpoints: give one of them, such as the latest, {steps[max(steps)]}."


def _why_sharded(folder: Path) -> str | None:
    if any(folder.glob("global_step*")):
        return "It holds DeepSpeed's shards: join them with its zero_to_fp32.py, and save the result as safetensors."
    if any(folder.glob("pytorch_model_fsdp_*")):
        return "It holds FSDP's shards: join them with `accelerate merge-weights`."
    return None
