"""The walk that `nextoken trace` prints: from the tokens to the chosen one, a stage at a time."""

from collections.abc import Iterable

import numpy as np

from nextoken.arrays import Floats
from nextoken.cli.rendering.terminal import bar, quoted, show, table, write
from nextoken.model import Model
from nextoken.probes import Trace
from nextoken.probes.lens import TAPS, late_patches
from nextoken.probes.prediction import Prediction
from nextoken.probes.trace_names import is_grid

POSITIONS = 8  # the most that are shown, at the end of the prompt
_WHOLE = 16  # a row this wide is printed whole; of a wider one, the first `_FIRST` numbers
_FIRST = 6
_TOKENS = 64

_MEANINGS = {
    "hook_embed": "each id's row of the embedding table",
    "hook_pos_embed": "each position's row of the position table",
    "hook_resid_pre": "the residual stream, going in",
    "hook_scale": "the norm's divisor",
    "hook_normalized": "divided by it",
    "hook_q": "queries: what a position asks for",
    "hook_k": "keys: what it offers",
    "hook_v": "values: what it holds",
    "hook_rot_q": "queries, turned by position",
    "hook_rot_k": "keys, turned by position",
    "hook_attn_scores": "query · key, scaled; the future is masked",
    "hook_pattern": "their softmax: where each position looks",
    "hook_z": "the values, weighted by the pattern",
    "hook_result": "each head's output, projected",
    "hook_attn_out": "what the positions' mixing adds to the stream",
    "hook_resid_mid": "the stream, between the two sublayers",
    "hook_pre": "widened",
    "hook_pre_linear": "widened again, for the gate to multiply",
    "hook_post": "after the activation",
    "hook_mlp_out": "what the feed-forward adds to the stream",
    "hook_resid_post": "the stream, going out",
    "conv.hook_z": "each channel's blend of the last few positions, gated",
    "delta.hook_z": "what each head's matrix returns for the query",
    "hook_expert_weights": "the share of each expert that the router chose",
}


def show_walk(model: Model, run: Trace) -> None:
    count, step = run.prompt_tokens, model.explain(run)
    write(f"{run.model} ({run.precision})" + f", patched at {', '.join(run.patched)}" * bool(run.patched) + "\n")
    heading(f"Tokens and ids [{count}]")
    rows = table("position", "token", "id")
    if count > _TOKENS:
        rows.add_row("...")
    for position in range(count)[-_TOKENS:]:
        rows.add_row(str(position), quoted(run.tokens[position]), str(run.ids[position]))
    show(rows)

    heading("Embeddings and positions")
    _values(run, (name for name in run if "." not in name))
    if not model.architecture.positions:
        write("\nNo position is added here: order enters inside the blocks.\n")
    _blocks(model, run)
    _head(model, run, step)
    _choosing(step)


def heading(text: str) -> None:
    write(f"\n== {text}\n")


def show_value(run: Trace, name: str, stop: int) -> None:
    """The rows of a value for the positions before `stop`."""
    value, grid = run[name], is_grid(name)
    rows = value.swapaxes(0, 1)[..., :stop] if grid else value
    write(f"\n{name} {_shape(run, name, stop)}  {_meaning(name)}".rstrip() + "\n")
    labels = [f"{position:>{len(str(stop - 1))}} {quoted(run.tokens[position])}" for position in range(run.start, stop)]
    width = max(map(len, labels))
    by_head = rows.reshape(len(rows), -1, rows.shape[-1])
    for head in range(by_head.shape[1]):
        if by_head.shape[1] > 1:
            write(f"  head {head}\n")
        for label, row in zip(labels, by_head[:, head], strict=False):
            write(f"  {label:<{width}} {_numbers(row)}\n")


def _values(run: Trace, names: Iterable[str]) -> None:
    for name in names:
        show_value(run, name, run.prompt_tokens)


def _blocks(model: Model, run: Trace) -> None:
    layers = range(len(model.architecture.blocks))
    inside = [[name for name in run if name.startswith(f"blocks.{layer}.")] for layer in layers]
    if model.architecture.width <= _WHOLE:
        for layer in layers:
            heading(f"Block {layer}")
            _values(run, inside[layer])
        return
    heading("Inside block 0, at the last position")
    rows = table("value", "shape", "first numbers", "", left=("value", "shape", "first numbers", ""))
    for name in inside[0]:
        shape, numbers = _shape(run, name, run.prompt_tokens), _numbers(_last(run, name).ravel()[:3])
        rows.add_row(name.removeprefix("blocks.0."), shape, numbers, _meaning(name))
    show(rows)

    heading("Each block, at the last position")
    write("The lengths of what it adds and of the stream after it; the token that its heads attend to most, the\n")
    write("first aside; and what the model would predict if it stopped there.\n\n")
    readable = all(name in run for name in model.engine.editor.match(TAPS)) and not late_patches(model.engine, run)
    lens = model.lens(run, run.prompt_tokens - 1) if readable else None
    rows = table("block", "attention", "feed-forward", "stream", "looks at", "lens", left=("looks at", "lens"))
    for layer in layers:
        names = (f"blocks.{layer}.hook_{kind}" for kind in ("attn_out", "mlp_out", "resid_post"))
        lengths = (f"{np.linalg.norm(_last(run, name)):.2f}" if name in run else "" for name in names)
        top = (f"{quoted(best.text)} {best.prob:.2f}" for best in (lens.top(layer + 1, 1) if lens else ()))
        rows.add_row(str(layer), *lengths, _looks_at(run, f"blocks.{layer}.attn.hook_pattern"), *top)
    show(rows)


def _looks_at(run: Trace, pattern: str) -> str:
    """Heads that have nothing to find rest on the first token, so it is passed over."""
    if pattern not in run or run.prompt_tokens < 2:
        return ""
    weights = _last(run, pattern).mean(0)
    position = 1 + int(weights[1:].argmax())
    return f"{position} {quoted(run.tokens[position])} {weights[position]:.2f}"


def _head(model: Model, run: Trace, step: Prediction) -> None:
    shape = model.architecture
    heading("The last position's hidden state")
    write("Only the last position predicts the next token: it alone has seen them all.\n\n")
    for name in run:
        if name == f"blocks.{len(shape.blocks) - 1}.hook_resid_post" or name.startswith("ln_final."):
            write(f"  {name:<26} {_numbers(_last(run, name))}\n")
    heading(f"Head [{shape.vocabulary}, {shape.width}]")
    tied = " The head is the embedding table itself." * shape.tied
    gain = " (after the final norm's gain)" * ("ln_final.w" in model.weights)
    scale = f", times {shape.logit_scale:g}" * (shape.logit_scale != 1)
    cap = f", then squeezed to within ±{shape.logit_cap:g} by a tanh" if shape.logit_cap else ""
    write(f"A token's logit is its row · the hidden state{gain}{scale}{cap}.{tied}\n\n")
    shown = _shown(step)
    width = max(len(quoted(model.tokenizer.token_text(token))) for token in shown)
    for token in shown:
        row = model.weights.head_row(token)
        label = quoted(model.tokenizer.token_text(token))
        write(f"  {label:<{width}} {_numbers(row)}  -> {step.logits[token]:8.4f}\n")


def _choosing(step: Prediction) -> None:
    settings, choice = step.sampling, step.choice
    heading(f"Logits [{len(step.logits)}], penalty, softmax and filters")
    drawn = choice.draw is not None
    stages = ["tempered", "final"] * drawn
    rows = table("", "token", "id", "logit", "probability", "", "penalised", *stages)
    for token in _shown(step):
        one = step.candidate(token)
        after = [f"{choice.tempered[token]:.4f}", f"{one.final:.4f}" if one.final else "cut"] * drawn
        before = str(token), f"{one.logit:.4f}", f"{one.prob:.4f}", bar(one.prob, 12), f"{choice.scores[token]:.4f}"
        rows.add_row(">" * (token == step.token), quoted(one.text), *before, *after)
    show(rows)
    size = step.tokenizer.size
    changed = int(np.count_nonzero(choice.scores[:size] != step.logits[:size]))
    write("\nprobability  the softmax of the logits: the model's own opinion\n")
    write(f"penalised    repetition penalty {settings.repetition_penalty:g}")
    write(" and logit bias" * bool(settings.logit_bias) + f": {changed} of {size} logits changed\n")
    if drawn:
        write(f"tempered     the softmax of penalised / temperature {settings.temperature:g}\n")
    for cut in choice.cuts:
        write(f"{cut.name.replace('_', '-'):<12} {cut.value:g} keeps {len(cut.kept)} and cuts {cut.mass:.4f}\n")
    if not drawn:
        write("filters      none: they only apply to a draw\n")

    heading("The draw")
    if choice.draw is None:
        write("None: the highest penalised logit wins. Add --sample or --temperature to draw.\n")
    else:
        low = float(choice.final[: step.token].sum(dtype=np.float64))
        write(
            f"The tokens that are left lie on [0, 1) in order of id, each as wide as its final. Seed {settings.seed} "
        )
        write(f"gives {choice.draw:.4f},\nand {quoted(step.text)} covers {low:.4f} to ")
        write(f"{low + choice.final.item(step.token):.4f}.\n")
    heading("The chosen token")
    write(f"{quoted(step.text)} (id {step.token}), decided by the {step.decision.by}.\n")


def _shown(step: Prediction) -> list[int]:
    size = step.tokenizer.size
    return list(range(size)) if size <= _WHOLE else [candidate.id for candidate in step.shortlist(8)]


def _last(run: Trace, name: str) -> Floats:
    row = run.prompt_tokens - 1 - run.start
    value: Floats = run[name][:, row, : run.prompt_tokens] if is_grid(name) else run[name][row]
    return value


def _shape(run: Trace, name: str, positions: int) -> str:
    """Of the whole value, of which the trace may hold only the last rows."""
    shape = run[name].shape
    return str([shape[0], positions, positions] if is_grid(name) else [positions, *shape[1:]])


def _meaning(name: str) -> str:
    parts = name.split(".")
    return _MEANINGS.get(".".join(parts[-2:])) or _MEANINGS.get(parts[-1], "")


def _numbers(row: Floats) -> str:
    whole = len(row) <= _WHOLE
    return " ".join(f"{number:8.4f}" for number in row[: None if whole else _FIRST].tolist()) + " ..." * (not whole)
