"""What the page may ask, and its limits."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, create_model

from nextoken.sampling import Sampling
from nextoken.sampling.settings import number_fields

PROMPT_TOKENS = 2048
PROMPT_CHARACTERS = 100_000
REPLY_TOKENS = 256
TREE_NODES = 512
ALL_HEADS_TOKENS = 96  # past this, attention is given one head at a time

# The training lesson
SENTENCES, SENTENCE_WORDS, WORD_CHARACTERS, VOCABULARY = 6, 12, 16, 24
TRAINING_STEPS = 500
RATES = (0.03, 0.1, 0.3, 1)

# The context lesson, which runs the model once more for each word of the note
NOTE_WORDS, NOTE_TOKENS, ANSWER_TOKENS = 60, 400, 32

Index = Annotated[int, Field(ge=0, lt=2**31)]
Off = Annotated[list[tuple[Index, Index]], Field(max_length=8192)]  # the (layer, head) of each head that is off
Text = Annotated[str, Field(max_length=2 * PROMPT_CHARACTERS)]
Rival = Index | Annotated[str, Field(max_length=200)] | None  # a token, or a typed word
Entry = Annotated[float, Field(ge=-1000, le=1000)]


class Question(BaseModel):
    model_config = ConfigDict(extra="forbid")


_SamplingFields: Any = create_model("SamplingFields", sample=(bool, ...), **number_fields())


class Choosing(Question, _SamplingFields):  # type: ignore[misc]
    """The sliders. They keep their values while the choice is greedy."""

    # The page always sends these. Any other sampling option may be left out, and then has no effect.
    temperature: float
    top_k: int
    top_p: float
    seed: int
    repetition_penalty: float
    logit_bias: dict[int, float] = Field(default_factory=dict)

    @classmethod
    def showing(cls, sampling: Sampling) -> "Choosing":
        """For a greedy choice, the sliders rest where sampling would start."""
        drawing = (Sampling.resolve(1.0, seed=1) if sampling.greedy else sampling).drawing
        biases = {token: max(bias, -1e38) for token, bias in sampling.logit_bias.items()}  # JSON has no infinity
        return cls.model_validate(vars(sampling) | drawing | {"logit_bias": biases, "sample": not sampling.greedy})

    def resolve(self) -> Sampling:
        return Sampling.resolve(1.0, **(self.model_dump() | ({} if self.sample else {"temperature": 0})))


class Typed(Question):
    text: Text
    chat: bool


class Pass(Question):
    """One forward pass."""

    prompt: Annotated[list[Index], Field(min_length=1, max_length=PROMPT_TOKENS)]
    reply: Annotated[list[Index], Field(max_length=REPLY_TOKENS)]
    off: Off

    @property
    def ids(self) -> list[int]:
        return self.prompt + self.reply


class Step(Pass):
    sampling: Choosing
    also: Index | None = None  # a token to list however unlikely it is


class Why(Step):
    rival: Rival = None


class Timing(Step):
    turn: int = 0  # tells one measurement from the next


class Maps(Pass):
    layer: Index
    heads: Annotated[list[Index], Field(min_length=1, max_length=256)]
    start: Index  # the first row wanted


class Token(Question):
    id: Index
    position: Index


class Hand(Question):
    vector: Annotated[list[Entry], Field(min_length=4, max_length=4)]
    matrix: Annotated[
        list[Annotated[list[Entry], Field(min_length=8, max_length=8)]], Field(min_length=4, max_length=4)
    ]


class HandStep(Hand):
    sampling: Choosing


class Training(Question):
    """Training is deterministic, so these stand for the weights."""

    text: Text  # a sentence on each line
    rate: Annotated[float, Field(ge=min(RATES), le=max(RATES))] = 0.1
    steps: Annotated[int, Field(ge=0, le=TRAINING_STEPS)] = 0


class Context(Question):
    question: Text
    note: Text
    asked: bool = False


class Settings(Question):
    sampling: Choosing
    off: Off


class Node(Question):
    parent: Annotated[int, Field(ge=-1)]  # -1 is the prompt
    id: Index
    settings: Settings


class View(Question):
    """What the reader is looking at. None leaves it to the page or the browser."""

    layer: Index | None = None
    head: Index | None = None
    position: Index | None = None
    rival: Rival = None
    guess: Index | None = None
    answer: Index | None = None
    language: Literal["en", "es"] | None = None
    theme: Literal["light", "dark"] | None = None


class Run(Typed):
    """The page's state: a prompt, and the tree of tokens generated from it."""

    nodes: Annotated[list[Node], Field(max_length=TREE_NODES)]
    at: Annotated[int, Field(ge=-1)]
    settings: Settings
    hand: Hand
    training: Training | None = None  # None while a lesson still shows its example
    context: Context | None = None
    view: View = View()
