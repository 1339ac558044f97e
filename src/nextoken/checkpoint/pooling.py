"""The files that sentence-transformers saves beside a model: how its outputs for a text become one vector or score.

A setting that would change the result is applied, or refused by name.
"""

from dataclasses import dataclass, replace
from pathlib import Path

from tokenizers import normalizers

from nextoken.architecture import Architecture
from nextoken.checkpoint.files import read_config, read_json
from nextoken.families.config import Config
from nextoken.text.tokenizer import Tokenizer

MODULES, _MODEL, _TRANSFORMER = "modules.json", "config_sentence_transformers.json", "sentence_bert_config.json"
FILES = (MODULES, _MODEL, _TRANSFORMER, "1_Pooling/config.json", "2_Normalize/config.json")

_MODES = {  # by the flags of older files, in the order in which their vectors are joined
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_IS_SIGMOID = {
    f"torch.nn.{name}": name.endswith("Sigmoid")
    for name in ("Identity", "Sigmoid", "modules.linear.Identity", "modules.activation.Sigmoid")
}
_NOT_APPLIED = (
    "model_args", "model_kwargs", "tokenizer_args", "processor_kwargs", "config_args", "config_kwargs",
    "processing_kwargs", "tokenizer_name_or_path", "query_length", "document_length", "query_expansion",
)  # fmt: skip
_BERT_NORMALIZER = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


@dataclass(frozen=True)
class Pooling:
    length: int  # the most tokens in a text, or in a query and a document together
    modes: tuple[str, ...] = ("mean",)  # each gives a vector, and those are joined
    normalize: bool = False
    dimensions: int | None = None  # only so many are kept, after normalizing
    sigmoid: bool = False  # of a cross-encoder's score
    prompts: tuple[tuple[str, str], ...] = ()  # (name, what goes before the text)
    default_prompt: str = ""
    include_prompt: bool = True  # the prompt's tokens are pooled too
    truncate_left: bool = False


def read_pooling(
    folder: Path, config: Config, model: Architecture, tokenizer: Tokenizer
) -> tuple[Architecture, Pooling | None]:
    """A decoder that has these files comes back as an embedding model. The tokenizer is set as they say."""
    if model.task == "generate":
        # A decoder that is saved as a cross-encoder answers yes or no, and stays a language model.
        if not (folder / MODULES).exists() or _optional(folder / _MODEL).values.get("model_type") == "CrossEncoder":
            return model, None
        model = replace(model, task="embed", tied=False)
    outer, inner, words = (_optional(folder / name) for name in (_MODEL, _TRANSFORMER, "tokenizer_config.json"))
    kind, task = ("CrossEncoder", "sequence-classification")
    if model.task == "embed":
        kind, task = "SentenceTransformer", "feature-extraction"
    outer.choice("model_type", {kind: None}, kind)
    inner.choice("transformer_task", {task: None}, task)
    inner.refuse(*_NOT_APPLIED)
    inner.section("modality_config").refuse("message")
    _set_normalizer(tokenizer, words, inner.flag("do_lower_case"))

    prompts = {"query": "", "document": "", **outer.section("prompts").values}
    if not all(isinstance(prompt, str | None) for prompt in prompts.values()):
        raise outer.error("prompts must map names to texts")
    prompts = {name: prompt or "" for name, prompt in prompts.items()}
    longest = inner.count("max_seq_length", int(words.number("model_max_length", model.context)), most=10**38)
    pooling = Pooling(
        length=min(longest, model.context),
        dimensions=outer.count("truncate_dim") if outer.has("truncate_dim") else None,
        prompts=tuple(prompts.items()),
        default_prompt=outer.choice("default_prompt_name", prompts) if outer.has("default_prompt_name") else "",
        truncate_left=words.choice("truncation_side", {"left": True, "right": False}, "right"),
    )
    if model.task == "rerank":
        _modules(folder, ["Transformer"])
        return model, replace(pooling, modes=("cls",), sigmoid=_ends_in_sigmoid(outer, config))
    modules = _modules(folder, ["Transformer", "Pooling"], "Normalize")
    if "Normalize" in modules:
        for key in ("module_input_name", "module_output_name"):
            _optional(modules["Normalize"]).choice(key, {"sentence_embedding": None}, "sentence_embedding")
    if "Pooling" in modules:
        pooler = read_config(modules["Pooling"])
        pooling = replace(pooling, modes=_modes(pooler), include_prompt=pooler.flag("include_prompt", True))
    return model, replace(pooling, normalize="Normalize" in modules)


def _optional(path: Path) -> Config:
    return read_config(path) if path.exists() else Config({}, str(path))


def _modules(folder: Path, needed: list[str], *optional: str) -> dict[str, Path]:
    """Each module's settings file, by its class. With no list of modules there are none."""
    if not (folder / MODULES).exists():
        return {}
    listing, entries = Config({}, str(folder / MODULES)), read_json(folder / MODULES)
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise listing.error("it must hold a list of modules")
    types, paths = ([str(entry.get(key, "")) for entry in entries] for key in ("type", "path"))
    names = [name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name for name in types]
    if names not in (needed, [*needed, *optional]):
        runs = ", ".join([*needed, *(f"and optionally {name}" for name in optional)])
        raise listing.error(f"the modules are {', '.join(names):.200}; nextoken implements {runs}")
    if paths[0] or any(Path(path).name != path for path in paths):
        raise listing.error("the Transformer's path must be empty, and each other path the name of a folder")
    return {name: folder / path / "config.json" for name, path in zip(names, paths, strict=True)}


def _modes(pooler: Config) -> tuple[str, ...]:
    if not (given := pooler.values.get("pooling_mode")):
        return tuple(mode for flag, mode in _MODES.items() if pooler.flag(flag)) or ("mean",)
    modes, known = given if isinstance(given, list) else [given], {mode: mode for mode in _MODES.values()}
    return tuple(pooler.changed(pooling_mode=modes).choices("pooling_mode", known, len(modes)))


def _ends_in_sigmoid(outer: Config, config: Config) -> bool:
    """Releases have kept the activation in three places. The newest counts."""
    places = (
        (outer, "activation_fn"),
        (config.section("sentence_transformers"), "activation_fn"),
        (config, "sbert_ce_default_activation_function"),
    )
    return next((place.choice(key, _IS_SIGMOID) for place, key in places if place.has(key)), True)


def _set_normalizer(tokenizer: Tokenizer, words: Config, lower: bool) -> None:
    """As in transformers, tokenizer_config.json outranks the settings of a BERT normalizer in tokenizer.json."""
    steps = [] if (normalizer := tokenizer.inner.normalizer) is None else [normalizer]
    if isinstance(normalizer, normalizers.BertNormalizer):
        for key in filter(words.has, _BERT_NORMALIZER):
            setattr(normalizer, _BERT_NORMALIZER[key], words.flag(key))
    if lower:
        tokenizer.inner.normalizer = normalizers.Sequence([normalizers.Lowercase(), *steps])
