"""The HTML that results show in a notebook: tokens, bars and tables, styled inline for light and dark themes."""

from collections.abc import Iterable
from html import escape

import numpy as np

_BLUE, _ORANGE = "0,114,178", "213,94,0"  # told apart with any colour vision


def _colour(share: float, strength: float) -> str:
    return f"rgba({_ORANGE if share < 0 else _BLUE},{strength:.2f})"


def _size(share: float) -> float:
    return min(abs(float(np.nan_to_num(share))), 1)


def token(text: str, shade: float = 0.0, title: str = "") -> str:
    """It escapes `text` and `title`."""
    visible = "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
    style = f"white-space:pre;color:inherit;border:1px solid #8884;background:{_colour(shade, 0.6 * _size(shade))}"
    # Notebooks would read a pair of dollar signs as mathematics anywhere but in code.
    return f'<code style="{style}" title="{escape(title)}">{escape(visible)}</code>'


def bar(share: float) -> str:
    return f'<div style="height:0.8em;width:{10 * _size(share):.2f}em;background:{_colour(share, 1)}"></div>'


def table(caption: str, headings: list[str], rows: Iterable[Iterable[object]]) -> str:
    """Its arguments are HTML already."""

    def line(tag: str, cells: Iterable[object]) -> str:
        return "<tr>" + "".join(f'<{tag} style="text-align:left">{cell}</{tag}>' for cell in cells) + "</tr>"

    body = "".join(line("td", row) for row in rows)
    return f"<table><caption>{caption}</caption>{line('th', headings) if headings else ''}{body}</table>"
