"""A table of who decided each generated token: the model, the penalty or the draw."""

from collections import Counter

from nextoken.cli.rendering.terminal import quoted, show, table, write
from nextoken.probes import Trace


def show_decisions(run: Trace) -> None:
    words = ("token", "by", "instead of")
    rows = table("token", "by", "rank", "probability", "entropy", "cut", "instead of", left=words)
    for one in run.decisions:
        numbers = str(one.rank), f"{one.prob:.4f}", f"{one.entropy:.2f}", f"{one.cut:.4f}"
        rows.add_row(quoted(one.text), one.by, *numbers, quoted(one.favourite_text) * (one.rank > 1))
    show(rows)
    counts = Counter(one.by for one in run.decisions)
    seed = "" if run.sampling.seed is None else f" Seed {run.sampling.seed}."
    write(f"\nThe model decided {counts['model']}, the penalty {counts['penalty']}, the draw {counts['draw']}.{seed}\n")
    if run.reply:
        write(f"Reply: {quoted(run.reply.text)} (stopped by {run.reply.stopped_by})\n")
