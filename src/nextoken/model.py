"""`Model`: what users hold. It checks arguments and hands the work to the engine."""

from __future__ import annotations  # so that naming a probe's result does not import the probe

from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, Unpack, overload

import numpy as np

from nextoken import probes
from nextoken.architecture import Task
from nextoken.arrays import Floats
from nextoken.backends import open_backend
from nextoken.checkpoint import Checkpoint
from nextoken.engine import Engine, Reply, Request
from nextoken.engine.builder import Prompt, RequestMaker
from nextoken.engine.checks import switch, token_ids
from nextoken.engine.keywords import ChatKeywords, GenerateKeywords, PredictKeywords, TraceKeywords
from nextoken.engine.stream import Stream, replies
from nextoken.errors import CapacityError, OptionError, PromptError
from nextoken.graph.patches import Patches
from nextoken.probes.prediction import Prediction
from nextoken.probes.prompt_lists import Prompts, Token, Tokens, one_or_many, pairs_of, readings
from nextoken.probes.summary import summarise
from nextoken.retrieval.encoder import Encoder
from nextoken.sampling import Sampler, log_softmax
from nextoken.system import memory
from nextoken.text.tokenizer import Tokenizer

Messages = str | Sequence[Mapping[str, Any]]
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
DEFAULT_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
CHAT_PENALTY = 1.1  # the default repetition penalty of chat models and the toy
IDLE_BYTES = 512 << 20  # what unused prefixes may take, unless the user has sized the cache
_TASKS: dict[Task, tuple[str, str]] = {  # what such a model is, and an example
    "generate": ("a language model", DEFAULT_MODEL),
    "embed": ("an embedding model", DEFAULT_EMBEDDER),
    "rerank": ("a cross-encoder", DEFAULT_RERANKER),
}


def on_reference(checkpoint: Checkpoint, tokenizer: Tokenizer, context: int) -> Model:
    """A model of weights that were made in memory. The reference back end has nothing to compile or pack."""
    runner = open_backend(checkpoint.plan, checkpoint.weights, context, backend="reference")
    engine = Engine(runner, checkpoint.plan, tokenizer, context, False, IDLE_BYTES, checkpoint.network_identity)
    return Model(checkpoint, engine)


def require_task(checkpoint: Checkpoint, task: Task, doing: str) -> None:
    if (own := checkpoint.architecture.task) != task:
        (kind, _), (needed, example) = _TASKS[own], _TASKS[task]
        raise OptionError(
            f"{checkpoint.name} is {kind}, so it can {own} but cannot {doing}. That needs {needed}, such as {example}.",
            "model",
        )


class Model:
    """A loaded model; `nextoken.load` makes one. Threads may share it, and their requests then share steps."""

    def __init__(self, checkpoint: Checkpoint, engine: Engine) -> None:
        self.checkpoint, self.engine = checkpoint, engine
        self.name, self.architecture = checkpoint.name, checkpoint.architecture
        self.tokenizer, self.context, self.precision = engine.tokenizer, engine.context, engine.backend.precision
        self.task = self.architecture.task  # "generate", "embed" or "rerank"
        penalised = self.tokenizer.chat_template is not None or self.architecture.family == "toy"
        penalty = CHAT_PENALTY if penalised else 1.0
        self._maker = RequestMaker(engine, self.architecture.vocabulary, penalty, checkpoint.sampling)
        self._encoder = checkpoint.pooling and Encoder(checkpoint, self._maker)

    @property
    def request(self) -> RequestMaker:
        """Makes the requests of everything that needs a next token."""
        require_task(self.checkpoint, "generate", "predict a next token")
        return self._maker

    def encoder(self, task: Literal["embed", "rerank"]) -> Encoder:
        """Makes the requests of `embed` or of `rerank`."""
        require_task(self.checkpoint, task, task)
        assert self._encoder
        return self._encoder

    def __repr__(self) -> str:
        return f"<nextoken.Model {self.name}, {self.precision} on {self.engine.backend.name}>"

    def warm(self) -> None:
        """Prepare now the draft model that speculative decoding would otherwise prepare in the background."""
        for drafter in self.engine.drafters:
            drafter.warm()

    def info(self) -> dict[str, Any]:
        """Shapes, parameters, memory and the kernels in use."""
        return summarise(self.checkpoint, self.engine)

    # Text and tokens

    def encode(self, text: str, prepend_bos: bool = False) -> list[int]:
        """The token ids of a raw text."""
        return self.tokenizer.encode(text, switch("prepend_bos", prepend_bos, False))

    def decode(self, ids: Iterable[int]) -> str:
        """The text of some token ids."""
        return self.tokenizer.decode(token_ids(ids, self.architecture.vocabulary))

    def chat_prompt(
        self,
        messages: Messages,
        tools: Any = None,
        *,
        tool_choice: Any = None,
        thinking: bool | None = None,
        continue_final_message: bool = False,
        **template_arguments: Any,
    ) -> list[int]:
        """The ids that `chat` reads: a conversation in the model's chat template, ready for the reply."""
        return self.request.conversation(
            messages,
            template_arguments,
            tools=tools,
            tool_choice=tool_choice,
            thinking=thinking,
            continue_final_message=continue_final_message,
        ).ids

    # Generating

    def generate(self, prompt: Prompt, **options: Unpack[GenerateKeywords]) -> Reply:
        """Continue the prompt."""
        return self.stream(prompt, **options).reply

    def stream(self, prompt: Prompt, **options: Unpack[GenerateKeywords]) -> Stream:
        """Continue the prompt, piece by piece."""
        return Stream(self.engine, self.request(prompt, **options))

    def generate_many(self, prompts: Iterable[Prompt], **options: Unpack[GenerateKeywords]) -> list[Reply]:
        """Continue each prompt, by continuous batching. Each reply is the one that `generate` would give."""
        if isinstance(prompts, str) or not np.iterable(prompts):
            raise PromptError("generate_many takes a list of prompts; for one, use generate.")
        return list(replies(self.engine, [self.request(prompt, **options) for prompt in prompts]))

    def chat(
        self, messages: Messages, template_arguments: Mapping[str, Any] | None = None, **options: Unpack[ChatKeywords]
    ) -> Reply:
        """Answer a message, or a list of {"role", "content"}."""
        return self.stream_chat(messages, template_arguments, **options).reply

    def stream_chat(
        self, messages: Messages, template_arguments: Mapping[str, Any] | None = None, **options: Unpack[ChatKeywords]
    ) -> Stream:
        """Answer a message or a conversation, piece by piece."""
        chat = self.request.chat(messages, template_arguments, **options)
        return Stream(self.engine, chat.request, chat.reader())

    # Retrieval

    def embed(
        self,
        texts: str | Iterable[Prompt],
        truncate: bool = False,
        *,
        prompt_name: str | None = None,
        patches: Patches | None = None,
    ) -> Floats:
        """float32 [texts, width], or [width] for one string. `prompt_name` picks one of the model's own prompts."""
        listed = [texts] if isinstance(texts, str) else texts
        vectors = self.encoder("embed").embed(listed, truncate, prompt_name, patches).run(self.engine)
        return vectors.reshape(-1) if isinstance(texts, str) else vectors

    def rerank(
        self, query: str, documents: Iterable[str], truncate: bool = False, *, patches: Patches | None = None
    ) -> Floats:
        """float32 [documents]: how well each answers the query, in the order given."""
        return self.encoder("rerank").rerank(query, documents, truncate, patches).run(self.engine)

    # Scoring

    def logits(self, prompt: Prompt, patches: Patches | None = None) -> Floats:
        """float32 [tokens, vocabulary]: at each position, the scores for the token after it."""
        request = self._reading(prompt, patches)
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

    def score(self, prompt: Prompt, patches: Patches | None = None) -> Floats:
        """The log-probability of each token after the first."""
        request = self._reading(prompt, patches)
        scores = np.empty(len(request.prompt) - 1, np.float32)

        def reduce(start: int, rows: Floats) -> None:
            for position, row in zip(range(start, len(scores)), rows, strict=False):
                scores[position] = log_softmax(row)[request.prompt[position + 1]]

        self._read(request, 0, reduce)
        return scores

    def predict(self, prompt: Prompt, **options: Unpack[PredictKeywords]) -> Prediction:
        """One step, laid open: the next token's candidates, and how one of them is chosen."""
        for name in options.keys() & {"max_tokens", "stop", "ignore_end"}:
            raise OptionError(f"predict makes one step, so it has no {name}; use generate.", name)
        request = self.request(prompt, max_tokens=0, **options)
        kept: list[Floats] = []
        self._read(request, len(request.prompt) - 1, lambda _, rows: kept.append(rows[-1].copy()))
        sampler = Sampler(request.sampling, request.prompt, self.tokenizer.size, constraint=request.constraint)
        return Prediction(request.prompt, kept[0], sampler.explain(kept[0]), request.sampling, self.tokenizer)

    # Looking inside: see `probes/`

    @property
    def hooks(self) -> tuple[str, ...]:
        """The name of every value that can be tapped or patched, in running order."""
        return tuple(self.engine.editor.hooks)

    @cached_property
    def weights(self) -> probes.WeightView:
        """Read-only, by TransformerLens's names and in its axis order."""
        return probes.WeightView(self.checkpoint, self.engine.backend)

    def trace(
        self,
        prompt: Prompt,
        taps: str | Iterable[str] | None = None,
        patches: Patches | None = None,
        *,
        max_tokens: int = 0,
        start: int = 0,
        logits: Literal["all", "last"] | None = "all",
        memory_limit: int | str | None = None,
        **options: Unpack[TraceKeywords],
    ) -> probes.Trace:
        """Run the prompt and up to `max_tokens` more, and keep the values that `taps` names, from position `start` on.

        With no `taps` it keeps all that fits in `memory_limit` ("1GB"). `logits="last"` leaves out the logits
        before the prompt's last token. With `logits=None` the run stops after the last tapped layer.
        """
        make = self._encoder.reading if self._encoder else self.request
        request = make(prompt, max_tokens=max_tokens, patches=patches, **options)
        return probes.take_trace(self.checkpoint, self.engine, request, taps, start, logits, memory_limit)

    def trace_many(
        self,
        prompts: Iterable[Prompt],
        taps: str | Iterable[str] | None,
        patches: Patches | None = None,
        *,
        start: int = 0,
        logits: Literal["all", "last"] | None = "last",
        memory_limit: int | str | None = None,
    ) -> Generator[probes.Trace, None, None]:
        """Each prompt's trace, in order. Any number of them stream through shared steps, in bounded memory."""
        requests = readings(self._encoder.reading if self._encoder else self.request, prompts, patches)
        return probes.take_traces(self.checkpoint, self.engine, requests, taps, start, logits, memory_limit)

    def explain(self, trace: probes.Trace, step: int = 0) -> Prediction:
        """A step of a trace, laid open. Step 0 chooses the token after the prompt."""
        if not isinstance(trace, probes.Trace):
            raise OptionError(f"explain takes a trace, not a {type(trace).__name__}; for a prompt, use predict.")
        require_task(self.checkpoint, "generate", "predict a next token")
        trace.require(self.checkpoint)
        return trace.prediction(self.tokenizer, step)

    def lens(self, prompt: Prompt | probes.Trace, position: int = -1, patches: Patches | None = None) -> probes.Lens:
        """The logit lens: what the model would predict after `position` if it stopped at each layer."""
        run = self._finished(prompt, patches) if isinstance(prompt, probes.Trace) else self._reading(prompt, patches)
        return probes.apply_lens(self.checkpoint, self.engine, run, position)

    @overload
    def why(  # type: ignore[overload-overlap]  # a text is also an iterable of texts
        self,
        prompt: Prompt | probes.Trace,
        token: Token | None = ...,
        other: Token | None = ...,
        patches: Patches | None = ...,
    ) -> probes.Attribution: ...
    @overload
    def why(
        self,
        prompt: Iterable[Prompt],
        token: Tokens | None = ...,
        other: Tokens | None = ...,
        patches: Patches | None = ...,
    ) -> probes.MeanAttribution: ...
    def why(
        self,
        prompt: Prompts | probes.Trace,
        token: Tokens | None = None,
        other: Tokens | None = None,
        patches: Patches | None = None,
    ) -> probes.Attribution | probes.MeanAttribution:
        """Logit attribution: the logit of `token` less that of `other`, in parts. They default to the top two.

        A list of prompts gives their mean. `token` and `other` may then be lists too.
        """
        run: probes.Trace | Request | list[Request]
        if isinstance(prompt, probes.Trace):
            run = self._finished(prompt, patches)
        else:
            run = one_or_many(self.request, prompt, patches)
        return probes.attribute(self.checkpoint, self.engine, self.weights, run, token, other)

    def neighbours(self, word: int | str, count: int = 10) -> probes.Neighbours:
        """The tokens whose embeddings point most nearly the way of a word's."""
        return probes.find_neighbours(self.weights, self.tokenizer, word, count)

    def similarity(self, first: int | str, second: int | str) -> probes.Similarity:
        """The cosine between two words' embeddings."""
        return probes.measure_similarity(self.weights, self.tokenizer, first, second)

    def compare(
        self,
        prompt: Prompt,
        first: GenerateKeywords | None = None,
        second: GenerateKeywords | None = None,
        *,
        other: Model | None = None,
        second_prompt: Prompt | None = None,
        reply: Prompt | None = None,
        **options: Unpack[GenerateKeywords],
    ) -> probes.Comparison:
        """Generate twice, and say where the runs part and how far apart they are at each step.

        `first` and `second` are each run's own options, over those that both share. The second runs on `other`, such
        as the same model at another precision, and after `second_prompt`. Both draw with one seed, and `max_tokens`
        is 32 unless given. The steps score `reply`, or else the first run's own, under both.
        """
        if not isinstance(other, Model | None):
            raise OptionError(f"other must be a model from nextoken.load, not {other!r:.60}.", "other")
        makers = self.request, (other or self).request
        return probes.compare_runs(makers, (prompt, second_prompt), (first, second), options, reply)

    def sweep(
        self,
        prompt: Prompts,
        source: Prompts,
        token: Tokens,
        other: Tokens | None = None,
        *,
        hook: str = "hook_resid_pre",
        over: Literal["positions", "heads"] = "positions",
        method: Literal["patch", "gradient"] = "patch",
        memory_limit: int | str | None = None,
    ) -> probes.Sweep:
        """Activation patching: run `prompt` with `hook` copied from the run of `source`, for each layer and position.

        Each run is scored by the logit of `token` less that of `other`, or without `other` by its log-probability.
        Lists of prompts give the mean. `method="gradient"` estimates every run from one backward pass.
        """
        pairs = pairs_of(self.request, prompt, source, token, other)
        return probes.run_sweep(self.checkpoint, self.engine, pairs, hook, over, method, memory_limit)

    def path_patch(
        self,
        prompt: Prompts,
        source: Prompts,
        token: Tokens,
        other: Tokens | None = None,
        *,
        receivers: probes.Receivers | None = None,
        positions: probes.Indices | None = None,
        memory_limit: int | str | None = None,
    ) -> probes.Sweep:
        """Path patching: for each head, a run in which only `receivers` see its output from the run of `source`.

        `receivers` maps inputs to heads, as in {"blocks.9.hook_q_input": [6, 9]}. By default it is the final norm.
        """
        pairs = pairs_of(self.request, prompt, source, token, other)
        return probes.patch_paths(self.checkpoint, self.engine, pairs, receivers, positions, memory_limit)

    def gradients(
        self,
        prompt: Prompt,
        token: int | str,
        other: int | str | None = None,
        taps: str | Iterable[str] | None = None,
        patches: Patches | None = None,
        *,
        memory_limit: int | str | None = None,
    ) -> dict[str, Floats]:
        """The gradient of `sweep`'s score at each value that `taps` names, in that value's shape. By default, all."""
        request = self._reading(prompt, patches)
        return probes.take_gradients(self.checkpoint, self.engine, request, token, other, taps, memory_limit)

    def saliency(
        self,
        prompt: Prompt,
        token: int | str | None = None,
        other: int | str | None = None,
        patches: Patches | None = None,
    ) -> probes.Saliency:
        """Integrated gradients: each prompt token's part in `sweep`'s score. `token` defaults to the likeliest."""
        return probes.integrate_gradients(self.checkpoint, self.engine, self._reading(prompt, patches), token, other)

    def weight_gradients(self, texts: Iterable[Prompt]) -> probes.WeightGradients:
        """The next-token loss over some texts, and its gradient at every weight, by the names in `weights`."""
        if isinstance(texts, str) or not np.iterable(texts):
            raise PromptError("weight_gradients takes a list of texts; put a single one in a list.")
        return probes.take_weight_gradients(self.checkpoint, self.engine, [self._reading(text, None) for text in texts])

    def descend(self, gradients: probes.WeightGradients, learning_rate: float) -> Model:
        """A copy of the model after one step of gradient descent. It runs on the reference back end."""
        if not isinstance(gradients, probes.WeightGradients):
            raise OptionError(f"gradients must come from weight_gradients, not be {gradients!r:.60}.", "gradients")
        copy = gradients.applied_to(self.checkpoint, self.engine.backend, learning_rate)
        return on_reference(copy, self.tokenizer, self.context)

    # Helpers

    def _reading(self, prompt: Prompt, patches: Patches | None) -> Request:
        return self.request(prompt, max_tokens=0, patches=patches)

    def _finished(self, trace: probes.Trace, patches: Patches | None) -> probes.Trace:
        require_task(self.checkpoint, "generate", "predict a next token")
        if patches:
            raise OptionError("A trace has already run, so it takes no patches; give a prompt instead.", "patches")
        return trace

    def _read(self, request: Request, start: int, reader: Callable[[int, Floats], None]) -> None:
        """Run the prompt alone, and show `reader` its logits from position `start` on, a chunk at a time."""
        next(replies(self.engine, [replace(request, max_tokens=0, logits_from=start, on_logits=reader)]))
