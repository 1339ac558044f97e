"""Build a `Request` from a prompt or a conversation, and the options that a user gave with it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from nextoken.chat.messages import check_tools
from nextoken.chat.reply import ReplyReader
from nextoken.chat.thinking import start_rule
from nextoken.engine import Engine, Request
from nextoken.engine.checks import salt, switch, token_ids, whole_number
from nextoken.engine.keywords import ChatKeywords, GenerateKeywords
from nextoken.errors import Code, OptionError, PromptError
from nextoken.graph.patches import AffinePatch, Patches, PatchFunction, by_name
from nextoken.sampling import Sampling
from nextoken.sampling.settings import OPTIONS, refuse_unknown
from nextoken.text.detokenizer import check_stops
from nextoken.text.thought import Thinking

if TYPE_CHECKING:
    from nextoken.chat.grammar.compiler import Compiler, Grammar
    from nextoken.chat.prompt import ChatPrompt
    from nextoken.chat.tools.offer import Tools

Prompt = str | Iterable[int]

MAX_TOKENS = 2048


def fitted(engine: Engine, request: Request, name: str, patch: PatchFunction) -> PatchFunction:
    """A built-in patch, checked against the run that it is for. A function stays as it is."""
    if not isinstance(patch, AffinePatch):
        return patch
    return patch.at(engine.editor.site(name, len(request.prompt), request.reach(engine.context)))


@dataclass(frozen=True)
class Chat:
    """A request for a chat reply, and the tools that the reply may call."""

    request: Request
    tools: "Tools | None"

    def reader(self, choice: int = 0) -> ReplyReader:
        salt = self.request.prompt, self.request.sampling.seed, choice
        return ReplyReader(self.tools.parser(salt) if self.tools else None)


class RequestMaker:
    def __init__(self, engine: Engine, vocabulary: int, default_penalty: float, defaults: Mapping[str, float]) -> None:
        """`defaults` are the model's own sampling settings."""
        self.engine, self._vocabulary, self.default_penalty = engine, vocabulary, default_penalty
        self.defaults = defaults

    def prompt(self, prompt: Prompt) -> list[int]:
        tokenizer, context = self.engine.tokenizer, self.engine.context
        given = tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        ids = token_ids(given, self._vocabulary, "text or a list of token ids")
        if not ids:
            if tokenizer.start_id is None:
                raise PromptError("The prompt is empty and this model has no start token; give it some text.")
            return token_ids([tokenizer.start_id], self._vocabulary)
        if len(ids) > context:
            message = f"The prompt has {len(ids)} tokens and the context holds {context}; shorten it."
            raise PromptError(message, code=Code.CONTEXT_LENGTH_EXCEEDED)
        return ids

    def patches(self, patches: Patches | None) -> dict[str, PatchFunction]:
        """By exact name."""
        return {} if patches is None else by_name(patches, lambda glob: self.engine.editor.match([glob], "patches"))

    def __call__(self, prompt: Prompt, /, **options: Any) -> Request:
        return self._request(prompt, None, None, **options)

    def conversation(
        self,
        messages: Any,
        /,
        template_arguments: Mapping[str, Any] | None = None,
        *,
        tools: Any = None,
        tool_choice: Any = None,
        thinking: bool | None = None,
        continue_final_message: bool = False,
    ) -> "ChatPrompt":
        """What `chat` reads."""
        from nextoken.chat.prompt import encode_chat  # only chat pays for importing Jinja

        thinking = None if thinking is None else switch("thinking", thinking, True)
        continuing = switch("continue_final_message", continue_final_message, False)
        return encode_chat(
            self.engine.tokenizer, messages, tools, tool_choice, template_arguments, thinking, continuing
        )

    def chat(
        self,
        messages: Any,
        /,
        template_arguments: Mapping[str, Any] | None = None,
        *,
        tools: Any = None,
        tool_choice: Any = None,
        parallel_tool_calls: bool = True,
        thinking: bool | None = None,
        continue_final_message: bool = False,
        **options: Any,
    ) -> Chat:
        prompt = self.conversation(
            messages,
            template_arguments,
            tools=tools,
            tool_choice=tool_choice,
            thinking=thinking,
            continue_final_message=continue_final_message,
        )
        offer = self._offer(tools, tool_choice, parallel_tool_calls)
        shaped = options.get("json_schema") is not None or options.get("regex") is not None
        if shaped and prompt.continues and not prompt.thinking:
            reason = "A schema or a regex shapes a whole answer, so it cannot go on with one that has begun."
            raise OptionError(f"{reason} Leave one of them out.", "continue_final_message")
        request = self._request(prompt.ids, offer, prompt.thinking, **options)
        # A reply stands alone, and loses a first space, unless a regex has asked for that space.
        return Chat(replace(request, continues=prompt.continues or bool(options.get("regex"))), offer)

    def _offer(self, tools: Any, choice: Any, parallel: bool) -> "Tools | None":
        if not check_tools(tools) and choice not in (None, "auto", "none"):
            raise OptionError("tool_choice asks for a call, but there are no tools. Give some.", "tool_choice")
        if not tools or choice == "none":
            return None
        from nextoken.chat.detection import traits_of
        from nextoken.chat.tools.offer import Tools

        format = traits_of(self.engine.tokenizer, with_tools=True).format
        return Tools(format, tools, choice, switch("parallel_tool_calls", parallel, True))

    def _request(
        self,
        prompt: Prompt,
        offer: "Tools | None",
        thinking: Thinking | None,
        /,
        *,
        max_tokens: int | None = None,
        stop: str | Sequence[str] | None = None,
        cache: bool = True,
        cache_salt: str | None = None,
        ignore_end: bool = False,
        patches: Patches | None = None,
        json_schema: Any = None,
        regex: str | None = None,
        fallback: Mapping[str, float] | None = None,
        **sampling: Any,
    ) -> Request:
        """`fallback` has an API's own values for the sampling settings that neither the caller nor the model gives."""
        for name in sampling.keys() & ChatKeywords.__annotations__.keys() - GenerateKeywords.__annotations__.keys():
            raise OptionError(f"{name} goes through the chat template. Use chat.", name)
        refuse_unknown(sampling, {*OPTIONS, *GenerateKeywords.__annotations__})
        ignore_end = switch("ignore_end", ignore_end, False)
        constrained = offer is not None or json_schema is not None or regex is not None
        if constrained and ignore_end:
            raise OptionError("ignore_end cannot go with a schema, a regex or tools. Leave it out.", "ignore_end")
        fallback = fallback or {}
        penalty = fallback.get("repetition_penalty", 1.0 if constrained else self.default_penalty)
        request = Request(
            sampling=Sampling.resolve(penalty, {**fallback, **self.defaults}, **sampling),
            max_tokens=MAX_TOKENS if max_tokens is None else whole_number("max_tokens", max_tokens, 0),
            stop=check_stops(stop),
            cache=switch("cache", cache, True),
            cache_salt=salt(cache_salt),
            ignore_end=ignore_end,
            patches=self.patches(patches),
            prompt=self.prompt(prompt),
            constraint=self._grammar(json_schema, regex, offer, thinking) if constrained else None,
            thinking=thinking,
        )
        if offer or json_schema is not None:
            from nextoken.engine.validation import schema_check

            request.check = schema_check(request.constraint, json_schema, offer)
        request.patches = {name: fitted(self.engine, request, name, patch) for name, patch in request.patches.items()}
        return request

    @cached_property
    def turn_end(self) -> tuple[int, ...]:
        from nextoken.chat.prompt import turn_end

        return turn_end(self.engine.tokenizer)

    def _grammar(
        self, json_schema: Any, regex: str | None, offer: "Tools | None", thinking: Thinking | None
    ) -> "Grammar":
        from nextoken.chat.grammar.rules import json_rule, regex_rule

        if json_schema is not None and regex is not None:
            raise OptionError("regex and a JSON schema cannot both shape one reply. Give one of them.", "regex")
        rule, start = None, start_rule(thinking)
        if json_schema is not None or regex is not None:
            rule = json_rule(json_schema, "json_schema") if regex is None else regex_rule(regex)
            alone = self._compile(f"{start}\nreply: {rule}", "json_schema" if regex is None else "regex")
        return self._compile(f"{start}\n{offer.grammar(rule)}", "tools") if offer else alone

    @cached_property
    def _compile(self) -> "Compiler":
        from nextoken.chat.grammar.compiler import Compiler
        from nextoken.chat.tools.formats import MARKUP

        return Compiler(self.engine.tokenizer, MARKUP)
