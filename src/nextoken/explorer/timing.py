"""The same few tokens, with the KV cache and without: each step's time, and the positions that it computed."""

from dataclasses import replace
from time import perf_counter

from nextoken.arrays import Floats
from nextoken.engine.stream import Stream
from nextoken.explorer.lab import Answer, Lab, switched_off
from nextoken.explorer.questions import Timing
from nextoken.sampling import Sampler

_COUNTED = "hook_embed"  # it has one row for each position that is computed


def timing(lab: Lab, question: Timing) -> Answer:
    steps = 8 if len(question.ids) <= 256 else 4
    with lab.alone:
        _measure(lab, question.model_copy(update={"prompt": question.prompt[:8]}), 2, True)  # first uses are not timed
        on, off = (_measure(lab, question, steps, cache) for cache in (True, False))
    same = [step["id"] for step in on] == [step["id"] for step in off]
    return {"on": on, "off": off, "same": same, "turn": question.turn}


def _measure(lab: Lab, question: Timing, count: int, cache: bool) -> list[Answer]:
    """A tapped request gets no draft tokens, and one tapped from the start takes nothing from the prefix cache."""
    steps: list[Answer] = []
    positions, began = 0, 0.0

    def computed(_: int, values: dict[str, Floats]) -> None:
        nonlocal positions
        positions += len(values[_COUNTED])

    def chosen(sampler: Sampler, _: Floats, token: int) -> None:
        nonlocal positions, began
        measured = {"length": sampler.position, "positions": positions, "ms": 1000 * (perf_counter() - began)}
        steps.append({"id": token, "text": lab.text(token), **measured})
        positions, began = 0, perf_counter()

    request = lab.model.request(question.ids, max_tokens=count, cache=cache, patches=switched_off(question.off))
    watched = replace(
        request, sampling=question.sampling.resolve(), taps=(_COUNTED,), on_taps=computed, on_choice=chosen
    )
    began = perf_counter()
    list(Stream(lab.model.engine, watched))
    return steps
