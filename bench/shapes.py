"""Write checkpoints with random weights in the shapes of published models, to time them without downloading them.

    python -m bench.shapes FOLDER [NAME ...]

Each is a bfloat16 safetensors folder that transformers and llama.cpp's converter also read. Its replies are noise.
"""

import argparse
import json
import shutil
from math import prod
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from huggingface_hub import hf_hub_download

from nextoken import families
from nextoken.checkpoint.binding import sources
from nextoken.families.config import Config
from nextoken.transformer import forward

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK = 4_194_301  # weights are one random block, repeated. Its length is prime, so no two rows are alike.


def _sizes(vocabulary: int, width: int, wide: int, layers: int, heads: int, kv_heads: int, head: int) -> dict[str, int]:
    return {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": wide,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head,
    }


SHAPES: dict[str, dict[str, Any]] = {
    "Qwen3-0.6B": {
        "model_type": "qwen3",
        **_sizes(151_936, 1024, 3072, 28, 16, 8, 128),
        "max_position_embeddings": 40_960,
    },
    "Llama-3.2-1B": {
        "model_type": "llama",
        **_sizes(128_256, 2048, 8192, 16, 32, 8, 64),
        "max_position_embeddings": 131_072,
        "rope_theta": 5e5,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 32.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    },
    "Gemma-3-1B": {
        "model_type": "gemma3_text",
        **_sizes(262_144, 1152, 6912, 26, 4, 1, 256),
        "max_position_embeddings": 32_768,
        "sliding_window": 512,
    },
    "Mistral-7B": {
        "model_type": "mistral",
        **_sizes(32_768, 4096, 14_336, 32, 32, 8, 128),
        "max_position_embeddings": 32_768,
        "sliding_window": None,
        "tie_word_embeddings": False,
    },
}
COMMON = {
    "rope_theta": 1e6,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def write_checkpoint(folder: Path, settings: dict[str, Any]) -> None:
    config = COMMON | settings
    family, model = families.recognise(Config(config, str(folder)))
    plan = forward(model)
    shapes = {
        name if weight == "unembed" else family.prefixes[0] + name: plan.weights[weight]
        for name, (_, (weight,)) in sources(plan, family.tensors).items()
    }
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config | {"architectures": family.classes[:1]}, indent=2))
    _write_tokenizer(folder, model.vocabulary)
    _write_weights(folder / "model.safetensors", shapes, gain=1 - model.norm.gain_offset)


def _write_tokenizer(folder: Path, size: int) -> None:
    """A real tokenizer and template, cut or padded to the vocabulary's size."""
    shutil.copyfile(hf_hub_download(TOKENIZER, "tokenizer_config.json"), folder / "tokenizer_config.json")
    tokenizer = json.loads(Path(hf_hub_download(TOKENIZER, "tokenizer.json")).read_bytes())
    bpe = tokenizer["model"]
    vocabulary = {token: id for token, id in bpe["vocab"].items() if id < size}
    bpe["vocab"] = vocabulary | {f"Ġspare{id}": id for id in range(len(vocabulary), size)}
    bpe["merges"] = [merge for merge in bpe["merges"] if merge.replace(" ", "") in vocabulary]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def _write_weights(path: Path, shapes: dict[str, tuple[int, ...]], gain: float) -> None:
    """Written piece by piece, because the safetensors library wants every tensor in memory at once."""
    header, end = {}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + 2 * prod(shape)]}
    text = json.dumps({"__metadata__": {"format": "pt"}, **header}).encode()
    text += b" " * (-len(text) % 8)
    random = np.random.default_rng(0)
    block = random.normal(0, 0.02, BLOCK).astype(ml_dtypes.bfloat16).view(np.uint16)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for shape in shapes.values():
            if len(shape) == 1:
                file.write(np.full(shape, gain, ml_dtypes.bfloat16).tobytes())
                continue
            turned = np.roll(block, random.integers(BLOCK))
            for done in range(0, prod(shape), BLOCK):
                file.write(turned[: prod(shape) - done].data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(SHAPES)}; all by default")
    arguments = parser.parse_args()
    names = arguments.names or list(SHAPES)
    for name in names:
        if name not in SHAPES or (arguments.folder / name).exists():
            parser.error(f"{name} exists already" if name in SHAPES else f"{name} is not one of {', '.join(SHAPES)}")
    for name in names:
        write_checkpoint(arguments.folder / name, SHAPES[name])
        print(arguments.folder / name)


if __name__ == "__main__":
    main()
