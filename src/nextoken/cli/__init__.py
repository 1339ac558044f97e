"""The `nextoken` command: find the subcommand, run it, and turn an error into a message and an exit status.

To add a command, add a line to `COMMANDS` and write `cli/commands/<name>.py` with a function `<name>`. The module is
imported only when that command is used. What commands share is in `options/` and `rendering/`.
"""

import errno
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated, NoReturn

import typer

from nextoken import __version__
from nextoken.cli.registration import NO_VALUE, Commands, register
from nextoken.cli.rendering.terminal import note
from nextoken.errors import NextokenError

COMMANDS = {
    "generate": "Continue a text.",
    "chat": "Answer a message, or hold a conversation.",
    "embed": "Turn texts into vectors.",
    "rerank": "Order documents by how well they answer a query.",
    "predict": "Show the candidates for the next token.",
    "score": "Show how much each token of a text surprises the model.",
    "trace": "Walk from the text to the chosen token, with the real numbers.",
    "lens": "Logit lens: show what each layer would predict.",
    "why": "Logit attribution: split a token's lead among heads and layers.",
    "saliency": "Integrated gradients: show which prompt tokens mattered.",
    "decisions": "Generate, and say who decided each token: model, penalty or draw.",
    "neighbours": "List the tokens nearest to a word in embedding space.",
    "similarity": "Measure how alike words' embeddings are.",
    "compare": "Generate twice, and show where and how far the runs part.",
    "sweep": "Activation patching: find where two prompts' difference matters.",
    "explore": "Watch a model choose each token, in the browser.",
    "serve": "Serve the OpenAI API.",
    "batch": "Answer each line of a JSON Lines file.",
    "info": "Show a model's shapes, parameters, memory and kernels.",
    "bench": "Time this machine, beside its roofline.",
    "cache": "Show or clear the disk cache.",
}


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run a command and exit."""
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # Pipes and files get UTF-8 whatever the locale. A terminal has its own encoding, which may lack a token.
            stream.reconfigure(encoding=stream.encoding if stream.isatty() else "utf-8", errors="backslashreplace")
    try:
        _application(arguments[0] if arguments else "")(arguments or ["--help"], prog_name="nextoken")
    except NextokenError as error:
        _fail(error.worded(lambda option: f"--{option.replace('_', '-')}"))
    except MemoryError:
        _fail("Out of memory. Try a smaller model, --precision q8 or a lower --context.")
    except OSError as error:
        _fail(_explain(error))
    except KeyboardInterrupt:  # while importing; once a command runs, typer sees to this and to a closed pipe
        sys.exit(130)
    sys.exit(0)


def _application(chosen: str) -> typer.Typer:
    app = typer.Typer(
        cls=Commands,
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_nextoken)
    for name, summary in COMMANDS.items():
        function = getattr(import_module(f"nextoken.cli.commands.{name}"), name) if name == chosen else _not_first
        register(app, name, summary, function)
    return app


def _not_first() -> None:
    _fail("Put the command first, as in: nextoken generate TEXT")


def _print_version(asked: bool) -> None:
    if asked:
        print("nextoken", __version__)
        raise typer.Exit


def _nextoken(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, metavar=NO_VALUE, help="Show the version.")
    ] = False,
) -> None:
    """Run a small language model, and see what it does.

    Try: nextoken chat "What is a language model? Answer in one sentence."
    """


def _explain(error: OSError) -> str | None:
    """Whatever writes a file names it in its own error, so a failed write that gets here was to standard output."""
    if error.filename is None:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return f"Standard output cannot be written: {error.strerror}."
        if error.errno == errno.EINVAL and sys.platform == "win32":  # how Windows reports a closed pipe
            return None
    return str(error)


def _fail(message: str | None) -> NoReturn:
    if message is not None:
        note(f"Error: {message}", style="red")
    try:
        sys.stdout.flush()
    except OSError:  # a full disk or a closed pipe: without this, Python reports it again on the way out
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(1)
