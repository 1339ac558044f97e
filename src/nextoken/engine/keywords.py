"""The options that `Model`'s methods take, typed so that an editor completes them and a type checker checks them."""

from collections.abc import Mapping, Sequence
from typing import Any

from nextoken.graph.patches import Patches
from nextoken.sampling.settings import SamplingKeywords


class StepKeywords(SamplingKeywords, total=False):
    """What bears on each step: the sampling options, structured output and the cache."""

    json_schema: Mapping[str, Any] | None
    regex: str | None
    cache: bool
    cache_salt: str | None


class PredictKeywords(StepKeywords, total=False):
    patches: Patches | None


class TraceKeywords(StepKeywords, total=False):
    stop: str | Sequence[str] | None
    ignore_end: bool


class GenerateKeywords(PredictKeywords, TraceKeywords, total=False):
    max_tokens: int | None


class ChatKeywords(GenerateKeywords, total=False):
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None  # "auto", "none", "required", or one of the tools
    parallel_tool_calls: bool
    thinking: bool | None  # None leaves it to the chat template
    continue_final_message: bool
