"""What a reply yields, in no API's words. Each choice gives one `Start`, any `Delta`s, and one `Finish`."""

from typing import Literal, NamedTuple

from nextoken.chat.reply import Part
from nextoken.engine.sequence import StoppedBy
from nextoken.server.logprobs import Score


class Start(NamedTuple):
    offset: int  # where the first scored token starts, in characters from the start of the prompt's text


class Delta(NamedTuple):
    part: Part  # "" where a token shows nothing but has a log-probability
    scores: list[Score]


class Finish(NamedTuple):
    reason: Literal["stop", "length", "tool_calls"]
    scores: list[Score]  # of an end token, which is in no delta
    stopped_by: StoppedBy
    stop_string: str | None


Event = Start | Delta | Finish


class Usage(NamedTuple):
    """Counts of tokens. A prompt counts once, however many choices it has."""

    prompt: int
    cached: int  # of the prompt's
    generated: int
    reasoning: int  # of those generated
