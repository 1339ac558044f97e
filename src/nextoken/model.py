"""What users hold. It checks their arguments and hands the work to the engine."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from nextoken.arrays import Floats
from nextoken.backends import memory
from nextoken.checkpoint import Checkpoint
from nextoken.engine import Engine, Reply, Request
from nextoken.errors import CapacityError, OptionError, PromptError
from nextoken.prediction import Prediction
from nextoken.request import Prompt, RequestMaker, token_ids
from nextoken.sampling import Sampler, log_softmax
from nextoken.streaming import Stream, replies
from nextoken.summary import summarise

Messages = str | Iterable[Mapping[str, Any]]


class Model:
    """A loaded model; `nextoken.load` makes one. Threads may share it, and their requests then share steps.

    `options` are `max_tokens`, `stop`, `cache`, `ignore_end`, `patches` and the sampling settings.
    """

    def __init__(self, checkpoint: Checkpoint, engine: Engine) -> None:
        self.checkpoint, self.engine = checkpoint, engine
        self.name, self.architecture = checkpoint.name, checkpoint.architecture
        self.tokenizer, self.context, self.precision = engine.tokenizer, engine.context, engine.backend.precision
        penalised = self.tokenizer.chat_template is not None or self.architecture.family == "toy"
        self.request = RequestMaker(engine, self.architecture.vocabulary, 1.1 if penalised else 1.0)

    def __repr__(self) -> str:
        return f"<nextoken.Model {self.name}, {self.precision} on {self.engine.backend.name}>"

    def encode(self, text: str, prepend_bos: bool = False) -> list[int]:
        return self.tokenizer.encode(text, prepend_bos)

    def decode(self, ids: Iterable[int]) -> str:
        return self.tokenizer.decode(token_ids(ids, self.architecture.vocabulary))

    def chat_prompt(self, messages: Messages, tools: Any = None, **template_arguments: Any) -> list[int]:
        """The ids of a conversation in the model's chat template, ready for the reply."""
        return self.tokenizer.chat_prompt(messages, tools, **template_arguments)

    def logits(self, prompt: Prompt) -> Floats:
        """float32 [tokens, vocabulary]: at each position, the scores for the token after it."""
        request = self.request(prompt)
        shape = len(request.prompt), self.architecture.vocabulary
        if (size := 4 * shape[0] * shape[1]) > 1 << 28 and size > (free := memory.available()):
            raise CapacityError(
                f"These logits need {memory.show(size)} and {memory.show(free)} is available. Use score or predict."
            )
        logits = np.empty(shape, np.float32)

        def keep(start: int, rows: Floats) -> None:
            logits[start : start + len(rows)] = rows

        self._read(request, 0, keep)
        return logits

    def score(self, prompt: Prompt) -> Floats:
        """The log-probability of each token after the first."""
        request = self.request(prompt)
        scores = np.empty(len(request.prompt) - 1, np.float32)

        def reduce(start: int, rows: Floats) -> None:
            for position, row in zip(range(start, len(scores)), rows, strict=False):
                scores[position] = log_softmax(row)[request.prompt[position + 1]]

        self._read(request, 0, reduce)
        return scores

    def predict(self, prompt: Prompt, **options: Any) -> Prediction:
        """One step, laid open. It takes the sampling settings and `patches`."""
        for name in options.keys() & {"max_tokens", "stop", "ignore_end"}:
            raise OptionError(f"predict makes one step, so it has no {name}; use generate.", name)
        request = self.request(prompt, **options)
        kept: list[Floats] = []
        self._read(request, len(request.prompt) - 1, lambda _, rows: kept.append(rows[-1].copy()))
        sampler = Sampler(request.sampling, request.prompt, self.tokenizer.size, constraint=request.constraint)
        return Prediction(request.prompt, kept[0], sampler.explain(kept[0]), request.sampling, self.tokenizer)

    def stream(self, prompt: Prompt, **options: Any) -> Stream:
        """Continue the prompt, piece by piece."""
        return Stream(self.engine, self.request(prompt, **options))

    def generate(self, prompt: Prompt, **options: Any) -> Reply:
        """Continue the prompt."""
        return self.stream(prompt, **options).reply

    def generate_many(self, prompts: Iterable[Prompt], **options: Any) -> list[Reply]:
        """Continue each prompt, in shared steps. Each reply is the one that `generate` would give."""
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise PromptError("generate_many takes a list of prompts; for one, use generate.")
        return list(replies(self.engine, [self.request(prompt, **options) for prompt in prompts]))

    def stream_chat(
        self, messages: Messages, template_arguments: Mapping[str, Any] | None = None, **options: Any
    ) -> Stream:
        """Answer a message or a conversation, piece by piece."""
        request = self.request(self.chat_prompt(messages, **(template_arguments or {})), **options)
        return Stream(self.engine, replace(request, continues=False))

    def chat(self, messages: Messages, **options: Any) -> Reply:
        """Answer a message, or a list of {"role", "content"}."""
        return self.stream_chat(messages, **options).reply

    def warm(self) -> None:
        """Prepare now the draft model that speculation would otherwise prepare in the background."""
        if self.engine.speculator:
            self.engine.backend.draft(wait=True)

    def info(self) -> dict[str, Any]:
        """Shapes, parameters, memory and the kernels in use."""
        return summarise(self.checkpoint, self.engine)

    def _read(self, request: Request, start: int, reader: Callable[[int, Floats], None]) -> None:
        """Run the prompt alone, and show `reader` its logits from position `start` on, a chunk at a time."""
        next(replies(self.engine, [replace(request, max_tokens=0, logits_from=start, on_logits=reader)]))
