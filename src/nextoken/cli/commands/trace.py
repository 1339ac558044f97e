"""`nextoken trace`: show, save or load the activations of a run."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from nextoken.cli.options.flags import Json, option, size_option
from nextoken.cli.options.model import ModelOptions
from nextoken.cli.options.patching import PatchOptions
from nextoken.cli.options.sampling import SamplingOptions
from nextoken.cli.options.text import TextOptions
from nextoken.cli.rendering import walk
from nextoken.cli.rendering.decisions import show_decisions
from nextoken.cli.rendering.terminal import note, print_json, quoted, show, table, write
from nextoken.errors import OptionError
from nextoken.graph.edits import matching
from nextoken.probes import Trace, load_trace
from nextoken.system import memory


def trace(
    source: TextOptions,
    loader: ModelOptions,
    sampling: SamplingOptions,
    patching: PatchOptions,
    max_tokens: Annotated[
        int, typer.Option(min=0, help="Also generate and trace this many tokens. With --html, 0 means 16.")
    ] = 0,
    tap: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Show or save these values: a name or a glob. Repeatable.")
    ] = None,
    save: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save the trace as safetensors. With --prompts, a folder.")
    ] = None,
    load: Annotated[Path | None, typer.Option(metavar="FILE", help="Show a saved trace; no model runs.")] = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save the explorer's page with this run, to open offline.")
    ] = None,
    memory_limit: Annotated[int | None, size_option(None, "The most memory to keep values in. Default: 1GB.")] = None,
    prompts: Annotated[
        Path | None, option("Data set", 'Trace each line of a JSON Lines file, such as {"text": ...}.', metavar="FILE")
    ] = None,
    last: Annotated[bool, option("Data set", "Keep only each prompt's last position.", "--last")] = False,
    logits: Annotated[
        Literal["last", "all"] | None, option("Data set", "Keep logits too. Without, it stops after the last tap.")
    ] = None,
    json: Json = False,
) -> None:
    """Walk from the text to the chosen token, with the shapes and numbers of each stage.

    With -m toy, whose weights are random, every number is printed.
    """
    options: dict[str, Any] = sampling.keywords() | {"patches": patching.patches(), "max_tokens": max_tokens}
    if prompts:
        from nextoken.cli.commands.trace_prompts import trace_prompts

        patches = options.pop("patches")
        if not (save and (tap or logits)):
            raise OptionError("--prompts needs --save FOLDER, and something to keep: --tap or --logits.")
        if load or html or json or source.text is not None or source.file or any(options.values()):
            raise OptionError("--prompts only reads its file's prompts: no text, sampling, --load, --html or --json.")
        options = {"patches": patches, "start": -last, "logits": logits, "memory_limit": memory_limit}
        trace_prompts(prompts, save, source, loader, tap or [], **options)
        return
    if last or logits:
        raise OptionError("--last and --logits are for a data set. Add --prompts FILE.")
    if html and (load or save or tap or json or patching.steer):
        raise OptionError("--html saves a page, so it takes none of --load, --save, --tap, --json and --steer.")
    if load:
        if save or source != TextOptions() or loader != ModelOptions() or any(options.values()):
            raise OptionError("--load shows a run that is over, so it takes only --tap and --json.")
        run = load_trace(load)
        _report(run, matching(run, tap or ()), json)
        return
    text = source.read()
    model = loader.load()
    ids = model.request.prompt(source.prompt(model, text))
    options["memory_limit"] = memory_limit
    if html:
        from nextoken.explorer.export import TOKENS, save_page

        save_page(model, ids, html, max_tokens or TOKENS, patching.heads(), **sampling.keywords())
        note(f"Saved the page, {memory.show(html.stat().st_size)}, to {html}.")
    elif tap or save:
        run = model.trace(ids, tap or None, logits="all" if save else "last", **options)
        if save:
            run.save(save)
            note(f"Saved {len(run)} values and the logits, {memory.show(run.nbytes)}, to {save}.")
        _report(run, () if save else tuple(run), json)
    elif json:
        run = model.trace(ids, None, start=-1, **options)
        _report(run, tuple(run), json)
    else:
        run = model.trace(ids, None, start=max(len(ids) - walk.POSITIONS, 0), logits="last", **options)
        walk.show_walk(model, run)
        if run.decisions:
            walk.heading("Each generated token")
            show_decisions(run)


def _report(run: Trace, names: tuple[str, ...], json: bool) -> None:
    """The named values, or with none, what the trace holds."""
    if json:
        plain = ("model", "precision", "ids", "tokens", "prompt_tokens", "start", "patched", "left_out")
        records = {"reply": run.reply and asdict(run.reply), "decisions": list(map(asdict, run.decisions))}
        shapes = {name: value.shape for name, value in run.items()}
        arrays = {"shapes": shapes, "taps": {name: run[name] for name in names}, "logits": run.logits[-1:]}
        print_json({name: getattr(run, name) for name in plain} | {"seed": run.sampling.seed} | records | arrays)
        return
    write(f"{run.model} ({run.precision}), {len(run.ids)} tokens: {' '.join(map(quoted, run.tokens))}\n")
    if run.patched:
        write(f"Patched: {', '.join(run.patched)}\n")
    if run.left_out:
        write(f"{len(run.left_out)} values did not fit in the memory limit.\n")
    for name in names:
        walk.show_value(run, name, len(run.ids))
    if not names:
        _show_contents(run)
    if run.decisions:
        write("\n")
        show_decisions(run)


def _show_contents(run: Trace) -> None:
    """One line for all the layers of each kind of value."""
    kinds: dict[tuple[str, tuple[int, ...]], list[str]] = {}
    for name, value in {**run, "logits": run.logits}.items():
        kind = "blocks.*." + name.split(".", 2)[-1] if name.startswith("blocks.") else name
        kinds.setdefault((kind, value.shape), []).append(name)
    rows = table("name", "count", "shape", left=("name", "shape"))
    for (kind, shape), names in kinds.items():
        rows.add_row(quoted(kind if names[1:] else names[0])[1:-1], str(len(names)), str(list(shape)))
    write("\n")
    show(rows)
