"""One request on its way to a reply: its tokens, its text, and when it stops."""

from collections import deque
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from nextoken.arrays import Floats
from nextoken.chat.calls import ToolCall
from nextoken.engine.kv.pages import PageTable
from nextoken.engine.kv.privacy import Guard
from nextoken.engine.request import Caller, Request
from nextoken.errors import NextokenError
from nextoken.graph.edits import Edits
from nextoken.sampling import Sampler
from nextoken.text import TextStream, Tokenizer

StoppedBy = Literal["end token", "stop string", "constraint", "max_tokens", "context"]


@dataclass(frozen=True, slots=True)
class Piece:
    """What one token adds to a reply. The text is whole characters, so it may be empty, or held over from before."""

    text: str
    token: int | None  # None for text that was still held back when the reply ended
    reasoning: str = ""  # more of the thought, which is not in `text`


@dataclass(frozen=True)
class Reply:
    text: str
    ids: list[int]
    finish_reason: Literal["stop", "length"]
    stopped_by: StoppedBy
    seed: int | None  # None when nothing was drawn
    prompt_tokens: int
    cached_tokens: int = field(compare=False)  # prompt tokens that the prefix cache spared
    drafted_tokens: int = field(compare=False)  # reply tokens that were accepted draft tokens
    tool_calls: list[ToolCall] = field(default_factory=list)  # `text` is what the reply says besides these
    reasoning: str = ""  # the thought before the answer
    reasoning_tokens: int = 0  # how many of `ids` it took, with its tags
    stop_string: str | None = None  # the one that ended the reply

    @property
    def message(self) -> dict[str, Any]:
        """The reply as a turn to add to the conversation."""
        calls = [call.as_message_part() for call in self.tool_calls]
        others = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {key: value for key, value in others.items() if value}

    def __str__(self) -> str:
        return self.text


class Sequence:
    def __init__(self, request: Request, edits: Edits, tokenizer: Tokenizer, context: int) -> None:
        self.request, self._edits = request, edits
        self.caller = request.caller or Caller()
        # A backward pass needs only the rest of the prompt in one step; these need the start too.
        self.taps_from = 0 if edits.called or edits.bidirectional else request.taps_from
        self.tokens = list(request.prompt)
        self.guard = Guard(self.tokens, tokenizer, request.turn_end) if request.guarded else None
        self.limit = request.reach(context)
        self.sampler = Sampler(request.sampling, request.prompt, tokenizer.size, request.choice, request.constraint)
        self.table = PageTable()
        self.computed = 0  # positions whose keys and values are in the cache
        self.reached = 0  # the most that had been computed when it was sent back to wait
        self.logits_from = len(self.tokens) - 1  # the first position whose logits are still wanted
        if request.on_logits:
            self.logits_from = min(request.logits_from, self.logits_from)
        self.cached_tokens: int | None = None
        self.drafted_tokens = 0
        self.state: Floats | None = None  # for a draft head: the hidden state from which the latest token was chosen
        # Tapped or patched: it takes no draft tokens, and no position may run twice.
        self.observed = bool(request.taps or request.patches)

        self.pieces: deque[Piece] = deque()  # for the reader to take
        self.reply: Reply | None = None
        self.error: BaseException | None = None
        self.cancelled = False

        self._text = TextStream(tokenizer, request.prompt, request.stop, request.continues, request.thinking)
        self._shown: list[Piece] = []
        self._end_ids = frozenset() if request.ignore_end else tokenizer.end_ids

    @property
    def done(self) -> bool:
        return self.reply is not None or self.error is not None or self.cancelled

    @property
    def edits(self) -> Edits:
        """What the next step needs of the plan."""
        return replace(self._edits, taps=()) if self.computed < self.taps_from else self._edits

    @property
    def skippable(self) -> int:
        """How many positions may come from the prefix cache, since nothing is wanted of them."""
        if self._edits.bidirectional:
            return 0
        skippable = min(self.logits_from, self.taps_from) if self.request.taps else self.logits_from
        return min(skippable, self.request.patches_from) if self.request.patches else skippable

    @property
    def reasoning_tokens(self) -> int:
        return self._text.reasoning_tokens

    @property
    def resting(self) -> bool:
        return bool(self.request.constraint and self.request.constraint.resting)

    @property
    def ends(self) -> tuple[int, ...]:
        """The lengths that a later prompt may hold whole. A template may trim the white space after a reply."""
        prompt = len(self.request.prompt)
        if self.reply is None:
            return (prompt,)
        shown = self._shown[: len(self.reply.ids)]
        said = max((at for at, piece in enumerate(shown, 1) if piece.text.strip() or piece.reasoning), default=0)
        return prompt, prompt + said, len(self.tokens)

    @property
    def decoding(self) -> bool:
        """All that is left to compute is the reply's latest token."""
        return self.computed == len(self.tokens) - 1 >= len(self.request.prompt)

    def choose(self, logits: Floats) -> None:
        """Choose the next token and append it, or complete the reply."""
        request = self.request
        if len(self.tokens) < self.limit:
            token = self.sampler.choose(logits)
            if request.on_choice:
                request.on_choice(self.sampler, logits, token)
            if token in self._end_ids:
                self.finish("end token")
                return
            self.sampler.accept(token)
            self.tokens.append(token)
            self._show(token, *self._text.push(token))
        if self._text.stopped:
            self.finish("stop string")
        elif request.constraint and request.constraint.finished:
            self.finish("constraint")
        elif len(self.tokens) >= self.limit:
            self.finish("max_tokens" if self.limit == len(request.prompt) + request.max_tokens else "context")

    def take_error(self) -> BaseException:
        """Its traceback refers to this sequence and the engine, so keeping it would hold the weights in a cycle."""
        assert self.error
        error, self.error = self.error, NextokenError(f"This reply has failed: {self.error}")
        return error

    def _show(self, token: int | None, text: str, reasoning: str) -> None:
        self._shown.append(piece := Piece(text, token, reasoning))
        self.pieces.append(piece)

    def finish(self, why: StoppedBy) -> None:
        """Complete the reply."""
        if any(rest := self._text.finish()):
            self._show(None, *rest)
        prompt, text = len(self.request.prompt), "".join(piece.text for piece in self._shown)
        if self.request.check:
            self.request.check(text, why in ("end token", "constraint"))
        self.reply = Reply(
            text=text,
            ids=self.tokens[prompt:],
            finish_reason="length" if why in ("max_tokens", "context") else "stop",
            stopped_by=why,
            seed=self.request.sampling.seed,
            prompt_tokens=prompt,
            cached_tokens=self.cached_tokens or 0,
            drafted_tokens=self.drafted_tokens,
            reasoning="".join(piece.reasoning for piece in self._shown),
            reasoning_tokens=self.reasoning_tokens,
            stop_string=self._text.stopped,
        )
