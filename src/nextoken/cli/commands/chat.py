"""`nextoken chat`: answer a message, or hold a conversation."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from nextoken.cli.options.flags import Json
from nextoken.cli.options.model import ModelOptions
from nextoken.cli.options.reading import read_lines
from nextoken.cli.options.reply import ShapeOptions, StoppingOptions
from nextoken.cli.options.sampling import SamplingOptions
from nextoken.cli.options.text import Message, MessageOptions
from nextoken.cli.rendering.reply import show_reply
from nextoken.cli.rendering.terminal import note
from nextoken.errors import PromptError


def chat(
    source: MessageOptions,
    loader: ModelOptions,
    stopping: StoppingOptions,
    sampling: SamplingOptions,
    shape: ShapeOptions,
    json: Json = False,
) -> None:
    """Answer one message. With no message, hold a conversation: each line is a turn."""
    options = stopping.keywords() | sampling.keywords() | shape.keywords()
    arguments = source.template_arguments()
    message = None if source.text is None and source.file is None else source.read()
    model = loader.load()

    def answer(text: str, earlier: Sequence[Message] = ()) -> list[Message]:
        """The two turns that this adds to a conversation."""
        stream = model.stream_chat(source.messages(text, earlier), arguments, **options, **source.keywords())
        reply = show_reply(stream, json, source.prefill)
        return [{"role": "user", "content": text}, reply.message | {"content": (source.prefill or "") + reply.text}]

    if message is not None:
        answer(message)
        return
    if model.tokenizer.chat_template is None:
        answer("")  # fail now, before anyone has typed
    model.request([0], **options)  # and likewise for a bad option
    typed = sys.stdin is not None and sys.stdin.isatty()
    if typed:
        end = "Ctrl-Z, Enter" if sys.platform == "win32" else "Ctrl-D"
        note(f"{model.name}. /clear starts afresh, Ctrl-C stops a reply, and /exit or {end} leaves.")
    _converse(_typed_lines() if typed else read_lines(), answer, forgiving=typed)


def _converse(lines: Iterator[str], answer: Callable[[str, list[Message]], list[Message]], forgiving: bool) -> None:
    """Each turn sends the whole conversation; the prefix cache spares the model what it has already read."""
    turns: list[Message] = []
    for line in lines:
        if line.strip() in ("/exit", "/quit"):
            return
        if line.strip() == "/clear":
            turns.clear()
        elif line.strip():
            try:
                turns += answer(line, turns)
            except (KeyboardInterrupt, PromptError) as error:
                if not forgiving:
                    raise
                cause = f"Error: {error}" if isinstance(error, PromptError) else "Stopped."
                note(f"{cause} That turn is forgotten; /clear forgets them all.")


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):  # Windows has no readline, and edits lines itself
        import readline

        if "libedit" not in (readline.__doc__ or ""):
            readline.parse_and_bind("set enable-bracketed-paste on")  # several pasted lines are one message
    while True:
        try:
            if sys.stdout.isatty():
                yield input("> ")
            else:
                print("> ", end="", file=sys.stderr, flush=True)
                yield input()
        except UnicodeDecodeError:
            note("That line is not in the terminal's encoding. Type it again.")
        except EOFError:
            print(file=sys.stderr)
            return
