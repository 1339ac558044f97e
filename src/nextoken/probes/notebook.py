"""How results look in a notebook: plain HTML with inline styles, for light and dark themes. All text is escaped."""

from __future__ import annotations

from collections.abc import Iterable
from html import escape
from typing import TYPE_CHECKING

import numpy as np

from nextoken.system.memory import show

if TYPE_CHECKING:
    from nextoken.probes import Attribution, Lens, Sweep, Trace
    from nextoken.probes.prediction import Prediction

_BLUE, _ORANGE = "0,114,178", "213,94,0"  # told apart with any colour vision
_SHOWN_TOKENS = 2000


def prediction_html(step: Prediction) -> str:
    rows = (
        [
            "▶" * (c.id == step.token),
            _token(c.text),
            c.id,
            f"{c.logit:.3f}",
            f"{c.prob:.4f}",
            _bar(c.prob),
            f"{c.final:.4f}",
        ]
        for c in step.shortlist()
    )
    caption = f"Next token: {_token(step.text)}, decided by the {step.decision.by}"
    return _table(caption, ["", "token", "id", "logit", "probability", "", "final"], rows)


def trace_html(trace: Trace) -> str:
    decisions = {decision.position: decision for decision in trace.decisions}
    tokens = []
    for position in range(len(trace.ids))[-_SHOWN_TOKENS:]:
        title, shade = f"position {position}, id {trace.ids[position]}", 0.0
        if decision := decisions.get(position):
            title += f", by the {decision.by}, rank {decision.rank}, probability {decision.prob:.3f}"
            shade = (0.2 + 0.8 * decision.prob) * (1 if decision.by == "model" else -1)
        tokens.append(_token(trace.tokens[position], shade, title))
    summary = f"{len(trace)} values, {show(trace.nbytes)}"
    summary += f"; {len(trace.left_out)} left out" * bool(trace.left_out)
    summary += f"; patched: {', '.join(trace.patched)}" * bool(trace.patched)
    shapes = _table("", ["name", "shape"], ([escape(name), list(value.shape)] for name, value in trace.items()))
    return (
        f"<div><b>Trace of {escape(trace.model)}</b> ({escape(trace.precision)}, {len(trace.ids)} tokens)"
        f"<p>{'… ' * (len(trace.ids) > _SHOWN_TOKENS)}{' '.join(tokens)}</p>"
        + "<p>Blue: the model decided. Orange: the penalty or the draw. Darker is likelier.</p>" * bool(decisions)
        + f"<details><summary>{escape(summary)}</summary>{shapes}</details></div>"
    )


def lens_html(lens: Lens) -> str:
    rows = (
        [label, *(f"{_token(guess.text, guess.prob)} {guess.prob:.2f}" for guess in lens.top(row))]
        for row, label in enumerate(lens.labels)
    )
    return _table(f"What each layer would predict after position {lens.position}", [], rows)


def attribution_html(why: Attribution) -> str:
    parts = why.top(15)
    largest, rest = abs(parts[0].value) or 1, why.difference - sum(part.value for part in parts)
    rows = [[escape(part.label), f"{part.value:+.3f}", _bar(part.value / largest)] for part in parts]
    rows += [["the rest", f"{rest:+.3f}", _bar(rest / largest)]] * (len(why.parts) > len(parts))
    caption = f"{_token(why.text)} over {_token(why.other_text)} by {why.difference:.3f}"
    return _table(caption, ["part", "logits", ""], rows)


def sweep_html(sweep: Sweep) -> str:
    rows = (
        [layer, *(_token(f"{share:.2f}", share) for share in shares)]
        for layer, shares in zip(sweep.layers, sweep.recovered.tolist(), strict=True)
    )
    caption = f"Share recovered by patching {escape(sweep.hook)}"
    return _table(caption, ["layer", *map(_token, sweep.columns)], rows)


def _colour(share: float, strength: float) -> str:
    return f"rgba({_ORANGE if share < 0 else _BLUE},{strength:.2f})"


def _size(share: float) -> float:
    return min(abs(float(np.nan_to_num(share))), 1)


def _token(text: str, shade: float = 0.0, title: str = "") -> str:
    visible = "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
    style = f"white-space:pre;color:inherit;border:1px solid #8884;background:{_colour(shade, 0.6 * _size(shade))}"
    # Notebooks would read a pair of dollar signs as mathematics anywhere but in code.
    return f'<code style="{style}" title="{escape(title)}">{escape(visible)}</code>'


def _bar(share: float) -> str:
    return f'<div style="height:0.8em;width:{10 * _size(share):.2f}em;background:{_colour(share, 1)}"></div>'


def _table(caption: str, headings: list[str], rows: Iterable[Iterable[object]]) -> str:
    """Its arguments are HTML already."""

    def line(tag: str, cells: Iterable[object]) -> str:
        return "<tr>" + "".join(f'<{tag} style="text-align:left">{cell}</{tag}>' for cell in cells) + "</tr>"

    body = "".join(line("td", row) for row in rows)
    return f"<table><caption>{caption}</caption>{line('th', headings) if headings else ''}{body}</table>"
