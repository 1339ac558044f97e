"""One self-contained HTML file: the page's own code, and the answers that it needs to step through a run."""

import base64
import hashlib
import json
import os
import posixpath
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Unpack

from nextoken.engine.builder import Prompt
from nextoken.errors import OptionError, PromptError
from nextoken.explorer import by_hand, opening, questions
from nextoken.explorer.lab import Answer, Lab, switched_off
from nextoken.explorer.record import record
from nextoken.model import Model
from nextoken.sampling.settings import SamplingKeywords
from nextoken.system.atomic import replacing

STATIC = Path(__file__).with_name("static")
TOKENS = 16  # generated for a saved page, unless another number is asked for


def files() -> dict[str, str]:
    found = (path for suffix in ("html", "css", "js") for path in sorted(STATIC.rglob(f"*.{suffix}")))
    return {path.relative_to(STATIC).as_posix(): path.read_text(encoding="utf-8") for path in found}


def save_page(
    model: Model,
    prompt: Prompt,
    path: str | os.PathLike[str],
    max_tokens: int = TOKENS,
    off: Iterable[tuple[int, int]] = (),
    **sampling: Unpack[SamplingKeywords],
) -> None:
    """Generate from a prompt, and save the run as a page. `off` has the (layer, head) of heads to ablate."""
    ids, off = model.request.prompt(prompt), list(off)
    if len(ids) > questions.PROMPT_TOKENS:
        raise PromptError(f"The prompt has {len(ids)} tokens and a page holds {questions.PROMPT_TOKENS}; shorten it.")
    if max_tokens > questions.REPLY_TOKENS:
        raise OptionError(f"max_tokens is {max_tokens}, and a page holds {questions.REPLY_TOKENS}.", "max_tokens")
    with replacing(path) as partial:
        trace = model.trace(ids, [], switched_off(off), max_tokens=max_tokens, start=-1, **sampling)
        settings = questions.Settings(sampling=questions.Choosing.showing(trace.sampling), off=off)
        chosen = enumerate(decision.token for decision in trace.decisions)
        nodes = [questions.Node(parent=index - 1, id=token, settings=settings) for index, token in chosen]
        text = model.decode(ids)[: questions.PROMPT_CHARACTERS]
        run = questions.Run(text=text, chat=False, nodes=nodes, at=-1, settings=settings, hand=by_hand.START)
        recording = record(Lab(model), run, ids) | {"stopped_by": trace.reply and trace.reply.stopped_by}
        partial.write_text(_bundle(recording), encoding="utf-8", newline="\n")


def page(lab: Lab, run: questions.Run) -> Answer:
    """What the Save button downloads."""
    found = opening.tokens(lab, run)
    if "refused" in found:
        raise PromptError("This prompt cannot be run, so there is nothing to save.")
    return {"page": _bundle(record(lab, run, [token["id"] for token in found["tokens"]]))}


def _bundle(recording: Answer) -> str:
    """The modules go into an import map, so they are the same files that the server sends."""
    sources = files()
    modules = {name: _data_url(name, text) for name, text in sources.items() if name.endswith(".js")}
    imports = json.dumps({"imports": modules})
    digest = base64.b64encode(hashlib.sha256(imports.encode()).digest()).decode()
    policy = f"default-src 'none'; script-src data: 'sha256-{digest}'; style-src 'unsafe-inline'; img-src data:"
    data = json.dumps(recording, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")  # no </script>
    scripts = (
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        f'<script type="application/json" id="recording">{data}</script>\n'
        f'<script type="importmap">{imports}</script>\n'
        '<script type="module" src="data:text/javascript,import%22main.js%22"></script>'
    )
    styled = re.sub(
        r'<link rel="stylesheet" href="(.+?)">',
        lambda link: f"<style>{sources[link[1]]}</style>",
        sources["index.html"],
    )
    return styled.replace('<script type="module" src="main.js"></script>', scripts)


def _data_url(name: str, source: str) -> str:
    """A data URL has no folder, so its imports are renamed to the import map's keys."""

    def renamed(match: re.Match[str]) -> str:
        return f'from "{posixpath.normpath(posixpath.join(posixpath.dirname(name), match[1]))}"'

    source = re.sub(r'from "(\.[^"]+\.js)"', renamed, source)
    return f"data:text/javascript;charset=utf-8;base64,{base64.b64encode(source.encode()).decode()}"
