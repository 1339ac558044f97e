"""nextoken bench: prefill and decode rates beside the roofline."""

from dataclasses import asdict
from typing import Annotated

import typer

from nextoken.cli.options.flags import Json
from nextoken.cli.options.model import ModelOptions
from nextoken.cli.rendering.terminal import bar, harmless, print_json, show, table, write
from nextoken.speed import Rate, measure_speed
from nextoken.system import memory


def bench(
    model: ModelOptions,
    prompt_tokens: Annotated[int, typer.Option(help="The length of the prompt that times prefill.", min=1)] = 512,
    new_tokens: Annotated[int, typer.Option(help="The length of the reply that times decode.", min=1)] = 64,
    rounds: Annotated[int, typer.Option(help="How many times to measure; the median is shown.", min=1)] = 3,
    json: Json = False,
) -> None:
    """Time prefill and decode on this machine, beside its roofline: the most that processor and memory allow.

    Speculative decoding is off, so real replies often come faster than the decode figure.
    """
    loaded = model.load(no_speculate=True)
    speed, info = measure_speed(loaded, prompt_tokens, new_tokens, rounds), loaded.info()
    backend = loaded.engine.backend.name
    if json:
        setting = {"model": loaded.name, "precision": loaded.precision, "backend": backend}
        print_json(setting | {"threads": info.get("threads")} | asdict(speed))
        return
    threads = f", threads: {info['threads']}" if "threads" in info else ""
    write(f"{harmless(loaded.name)}, {loaded.precision} on {backend}{threads}\n\n")
    rows = table("", "tokens", "tokens/s", "range", *(["roofline", "reached", ""] if speed.bandwidth else []))
    rows.add_row("prefill", f"{speed.prompt_tokens:,}", *_cells(speed.prefill))
    rows.add_row("decode", f"{speed.new_tokens:,}", *_cells(speed.decode))
    show(rows)
    if speed.bandwidth and speed.arithmetic:
        write(
            f"\nPrefill takes {info['token_operations'] / 1e9:.3g} Gop a token; "
            f"the processor does {speed.arithmetic / 1e9:,.0f} Gop/s.\n"
            f"Decode reads {memory.show(info['step_bytes'])} a token; "
            f"memory delivers {memory.show(speed.bandwidth)}/s.\n"
        )


def _cells(rate: Rate) -> list[str]:
    cells = [_figure(rate.median), f"{_figure(rate.low)}-{_figure(rate.high)}"]
    if rate.ceiling:
        share = rate.median / rate.ceiling
        cells += [_figure(rate.ceiling), f"{share:.0%}", bar(share, 16)]
    return cells


def _figure(rate: float) -> str:
    return f"{rate:,.{1 if rate < 100 else 0}f}"
