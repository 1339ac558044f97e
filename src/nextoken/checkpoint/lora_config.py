"""peft's adapter_config.json. A setting that would change the result, and is not implemented, is refused by name."""

import math
import re
from pathlib import Path

from nextoken.checkpoint.files import read_config
from nextoken.families.config import Config

ADAPTER, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
MOST_PATTERNS, MOST_REPEATS = 4096, 3  # in a rank_pattern or alpha_pattern; and the `*`, `+` or `{` in each

_READ = {
    "peft_type", "task_type", "base_model_name_or_path", "revision", "init_lora_weights", "r", "lora_alpha",
    "use_rslora", "rank_pattern", "alpha_pattern", "modules_to_save", "ensure_weight_tying",
}  # fmt: skip
# These bear only on training, or say which modules have tensors and how those lie, which the tensors show too.
_IGNORED = {
    "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out", "bias",
    "lora_dropout", "inference_mode", "auto_mapping", "peft_version", "runtime_config", "megatron_core",
    "qalora_group_size", "eva_config",
}  # fmt: skip
# The other initialisations, such as PiSSA and LoftQ, change the base weights as well.
_PLAIN_INITS = (True, False, None, "gaussian", "eva", "orthogonal")
_MERGE = "Merge the adapter into its base model with peft's merge_and_unload, and save that to a new folder"


class LoraConfig:
    def __init__(self, folder: Path) -> None:
        config = self._config = read_config(folder / ADAPTER)
        config.choice("peft_type", {"LORA": None})
        config.choice("task_type", dict.fromkeys(("CAUSAL_LM", "FEATURE_EXTRACTION")), "CAUSAL_LM")
        refused = [key for key, value in config.values.items() if value and key not in _READ | _IGNORED]
        if config.values.get("init_lora_weights") not in _PLAIN_INITS:
            refused.insert(0, "init_lora_weights")
        for key in refused:
            raise config.error(f"{key:.80} is {config.values[key]!r:.80}, which nextoken does not implement. {_MERGE}")
        self._ranks, self._alphas = _patterns(config, "rank_pattern"), _patterns(config, "alpha_pattern")
        self.keeps_tie = config.flag("ensure_weight_tying")

    @property
    def base(self) -> str | None:
        """The model that it was trained on, as a source."""
        name, revision = (self._config.values.get(key) for key in ("base_model_name_or_path", "revision"))
        if not name or not isinstance(name, str):
            return None
        return f"{name}@{revision}" if revision and not Path(name).is_dir() else name

    def rank(self, module: str) -> int:
        config, key = self._setting(self._ranks, "rank_pattern", "r", module)
        return config.count(key, 8)

    def scale(self, module: str) -> float:
        config, key = self._setting(self._alphas, "alpha_pattern", "lora_alpha", module)
        alpha, rank = 0.0 if config.values.get(key) == 0 else config.number(key, 8), self.rank(module)
        return alpha / (math.sqrt(rank) if self._config.flag("use_rslora") else rank)

    def copies(self, module: str) -> bool:
        """Whether peft trained a copy of the module, which is then no longer tied to another."""
        listed = self._config.values.get("modules_to_save")
        return isinstance(listed, list) and module.endswith(tuple(map(str, listed)))

    def _setting(self, patterns: dict[str, re.Pattern[str]], section: str, key: str, module: str) -> tuple[Config, str]:
        """Where a module's value is: under the first pattern that matches the end of its name, or else at `key`."""
        found = next((text for text, pattern in patterns.items() if pattern.match(module)), None)
        return (self._config, key) if found is None else (self._config.section(section), found)


def _patterns(config: Config, key: str) -> dict[str, re.Pattern[str]]:
    texts, patterns = config.section(key).values, {}
    if len(texts) > MOST_PATTERNS:
        raise config.error(f"{key} has {len(texts):,} patterns, and the limit is {MOST_PATTERNS:,}")
    for text in texts:
        if re.search(r"\)[*+{]", text) or len(re.findall(r"[*+{]", text)) > MOST_REPEATS:
            raise config.error(f"{key} has {text!r:.80}, whose repeats could take hours to match. Name its modules")
        try:
            patterns[text] = re.compile(rf"(.*\.)?({text})$")
        except (re.error, RecursionError, OverflowError) as error:
            raise config.error(f"{key} has {text!r:.80}, which is not a regular expression ({error})") from None
    return patterns
