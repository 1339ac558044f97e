"""A LoRA adapter as peft saves it, applied to an opened base model."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from nextoken import families
from nextoken.architecture import Architecture
from nextoken.checkpoint import digests, fine_tunes
from nextoken.checkpoint.binding import sources, stored_name, views
from nextoken.checkpoint.files import File
from nextoken.checkpoint.folder import read_entries, without_prefix
from nextoken.checkpoint.lora_config import ADAPTER, ADAPTER_WEIGHTS, LoraConfig
from nextoken.checkpoint.opened import Checkpoint
from nextoken.checkpoint.stored import Entry
from nextoken.errors import CheckpointError
from nextoken.families.family import Family, Stored
from nextoken.graph.ops import Linear
from nextoken.graph.weights import Adapter, LowRank, Weights
from nextoken.text import files as text_files
from nextoken.text.tokenizer import Tokenizer
from nextoken.transformer import forward

_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?:(?P<side>[AB])\.weight|embedding_(?P<table_side>[AB]))")
_SAVED = re.compile(r"(?P<module>.+?)(?:\.(?P<holder>base_layer|original_module|modules_to_save))?\.(?P<leaf>[^.]+)")
_NOT_TEXT = re.compile(r"\b(vision_tower|visual|multi_modal_projector)\.")  # passed over, as in the base model
_TEMPLATE = "chat_template.jinja"


@dataclass
class _Contents:
    """An adapter's tensors, by the base model's stored names without a prefix."""

    # The module's full name, and its A and B.
    factors: dict[str, tuple[str, dict[str, Entry]]] = field(default_factory=dict)
    overwritten: dict[str, Entry] = field(default_factory=dict)  # in place, so what is tied to one changes too
    copied: dict[str, Entry] = field(default_factory=dict)  # `modules_to_save`


class AdapterFolder:
    """Making one refuses all that can be refused without the base model."""

    def __init__(self, folder: Path, name: str) -> None:
        if not (folder / ADAPTER).exists():
            raise CheckpointError(f"{name} has no {ADAPTER}. {fine_tunes.why_no_adapter(folder)}")
        self.folder, self.name, self.config = folder, name, LoraConfig(folder)
        path = folder / ADAPTER_WEIGHTS
        self._entries = {entry.name: entry for entry in read_entries(File(path))} if path.exists() else {}
        if not self._entries:
            cause = fine_tunes.why_no_weights(folder, ADAPTER_WEIGHTS)
            raise CheckpointError(f"{name} has an {ADAPTER}, but no weights in {ADAPTER_WEIGHTS}. {cause}")

    def apply(self, base: Checkpoint, name: str, converted: bool) -> Checkpoint:
        """`converted` says that the base is a GGUF file."""
        if not (family := families.FAMILIES.get(base.architecture.family)):
            raise CheckpointError(f"{base.name} takes no adapter. Give the model that {self.name} was trained on.")
        contents = self._contents(family)
        model, saved = self._resolved(base, family, contents)
        plan = base.plan if model == base.architecture else forward(model)
        linears = {op.weight: op for op in plan.ops if isinstance(op, Linear)}
        heads = {weight: op.shape[0] for op in linears.values() for weight in (op.weight, op.bias) if weight}
        places = sources(plan, family.tensors)
        for key, entry in [
            *saved.items(),
            *((key, _either(pair)) for key, (_, pair) in contents.factors.items()),
        ]:
            if key not in places:
                raise self._refusal(entry, f"which {base.name} has no place for. {self._origin}")

        kept = base.weights.tensors
        tensors = {weight: kept.get(weight) or kept["embed"] for weight in plan.weights}  # a head may have been tied
        for key, entry in saved.items():
            layout, members = places[key]
            if converted and not (members[0].endswith((".bias", "embed")) or members[0] in linears):
                raise self._refusal(entry, "which GGUF files may keep in another form. Use the base's safetensors")
            shapes = [plan.weights[member] for member in members]
            tensors.update(zip(members, views(entry, layout, shapes, heads.get(members[0], 1)), strict=True))
        for weight in (weight for weight, shape in plan.weights.items() if tensors[weight].shape != shape):
            raise CheckpointError(
                f"{self.name} changes the vocabulary to {model.vocabulary:,} tokens, but has no {weight} of that "
                "size. Save it again with save_embedding_layers=True."
            )

        updates: dict[str, LowRank] = {}
        for key, (module, pair) in contents.factors.items():
            layout, members = places[key]
            shapes, table = [plan.weights[member] for member in members], members[0] in ("embed", "pos_embed")
            if not table and members[0] not in linears:
                raise self._refusal(_either(pair), "but nextoken adapts only dense linear layers and embeddings")
            found = self._updates(module, pair, layout, shapes, heads.get(members[0], 1), table)
            if table:  # a lookup has no matmul to add to
                tensors[members[0]] = found[0].added_to(tensors[members[0]])
            else:
                updates.update(zip(members, found, strict=True))

        def digest() -> str:
            scales = tuple(sorted((key, self.config.scale(module)) for key, (module, _) in contents.factors.items()))
            own = digests.of_tensors(self._entries)
            return digests.digest(base.weights.digest, own, scales, sorted(saved))

        merged = tensors | {weight: update.added_to(tensors[weight]) for weight, update in updates.items()}
        weights = Weights(merged, digest, Adapter(self.name, base.plan, base.weights, tensors, updates))
        tokenizer = self._tokenizer(base.tokenizer)
        return replace(base, name=name, architecture=model, plan=plan, weights=weights, tokenizer=tokenizer)

    def _contents(self, family: Family) -> _Contents:
        contents = _Contents()
        for entry in self._entries.values():
            name = fine_tunes.unwrapped(entry.name).removeprefix("base_model.model.")
            if _NOT_TEXT.search(name):
                continue
            if factor := _FACTOR.fullmatch(name):
                key = without_prefix(f"{factor['module']}.weight", family.prefixes)
                _, pair = contents.factors.setdefault(key, (factor["module"], {}))
                first = pair.setdefault(factor["side"] or factor["table_side"], entry)
            elif ".lora_" not in name and (whole := _SAVED.fullmatch(name)):
                module, holder = whole["module"], whole["holder"]
                copied = holder == "modules_to_save" if holder else self.config.copies(module)
                key = without_prefix(f"{module}.{whole['leaf']}", family.prefixes)
                first = (contents.copied if copied else contents.overwritten).setdefault(key, entry)
            else:
                raise self._refusal(entry, "which is no part of a plain LoRA adapter")
            if not first.equals(entry):
                raise self._refusal(entry, f"and {first.name!r:.120}: one weight with two different values")
        return contents

    def _resolved(self, base: Checkpoint, family: Family, contents: _Contents) -> tuple[Architecture, dict[str, Entry]]:
        """The architecture, with the vocabulary and the tie that the adapter leaves; and the weights it replaces."""
        model, overwritten, copied = base.architecture, dict(contents.overwritten), dict(contents.copied)
        embed, head = stored_name(family.tensors, "embed"), stored_name(family.tensors, "unembed")
        for tier in (overwritten, copied) if self.config.keeps_tie else (overwritten,):
            if model.tied and (shared := tier.get(embed) or tier.get(head)):
                tier.update({embed: shared, head: tier.get(head, shared)})
        saved = overwritten | copied
        first, last = saved.get(embed), saved.get(head)
        alike = first.equals(last) if first and last else first is last
        tied = model.tied and alike and not contents.factors.keys() & {embed, head}
        if tied:
            saved.pop(head, None)
        table = first or last
        return replace(
            model, tied=tied, vocabulary=table.shape[0] if table and table.shape else model.vocabulary
        ), saved

    def _updates(
        self,
        module: str,
        pair: Mapping[str, Entry],
        layout: Stored,
        shapes: list[tuple[int, ...]],
        heads: int,
        table: bool,
    ) -> list[LowRank]:
        """One for each of the weights that are stacked in a module. They share its A."""
        if len(pair) < 2:
            raise self._refusal(_either(pair), "but not the other half of that pair. Save the adapter again")
        rank, rows, width = self.config.rank(module), sum(shape[0] for shape in shapes), shapes[0][1]
        inputs, outputs = (rows, width) if table else (width, rows)
        for entry, shape in ((pair["A"], (rank, inputs)), (pair["B"], (outputs, rank))):
            if entry.shape != shape:
                problem = f"of shape {list(entry.shape)}, where rank {rank} on this model calls for {list(shape)}"
                raise self._refusal(entry, f"{problem}. {self._origin}")
        # A factor is [outputs, inputs] however its base is stored. A table is [inputs, outputs], so its two swap.
        right, left = (pair["B"], pair["A"]) if table else (pair["A"], pair["B"])
        (down,) = views(right, Stored(module, transposed=table), [(rank, width)], 1)
        ups = views(left, replace(layout, transposed=table), [(each[0], rank) for each in shapes], heads)
        return [LowRank(down, up, self.config.scale(module)) for up in ups]

    def _tokenizer(self, base: Tokenizer) -> Tokenizer:
        """The adapter's own tokenizer and template, where it has them."""
        folder, tokenizer = fine_tunes.tokenizer_folder(self.folder), base
        if any((folder / name).exists() for name in text_files.FILES if name.startswith("tokenizer")):
            ends = sorted(base.end_ids)
            tokenizer = Tokenizer.from_folder(folder, start_id=base.start_id, end_ids=ends)
            if not tokenizer.chat_template:
                tokenizer.chat_template, tokenizer.tool_template = base.chat_template, base.tool_template
        elif (folder / _TEMPLATE).exists():
            file = File(folder / _TEMPLATE)
            try:
                tokenizer = base.with_template(file.head(text_files.LARGEST_FILE).decode("utf-8-sig"))
            except UnicodeDecodeError as error:
                raise file.damaged("it is not UTF-8") from error
        return tokenizer

    @property
    def _origin(self) -> str:
        return f"An adapter fits only the model that it was trained on ({self.config.base or 'unnamed'!r:.120})"

    def _refusal(self, entry: Entry, problem: str) -> CheckpointError:
        return CheckpointError(f"The adapter {self.name} holds the tensor {entry.name!r:.120}, {problem}.")


def _either(pair: Mapping[str, Entry]) -> Entry:
    return next(iter(pair.values()))
