"""Ask in advance what a saved page will ask. `static/recorded.js` looks the answers up."""

from collections.abc import Iterable, Iterator
from itertools import chain, takewhile
from typing import NamedTuple

from nextoken.errors import OptionError
from nextoken.explorer import by_hand, choosing, context, inside, opening, questions, timing, training
from nextoken.explorer.lab import Answer, Heads, Lab, switched_off
from nextoken.explorer.questions import Run, Settings

ROOT = -1
PROMPT_VECTORS = 64  # the prompt's last tokens, whose embeddings and neighbours are kept
ATTENTION_WEIGHTS = 3_000_000  # past this many, the maps lose rows


def record(lab: Lab, run: Run, prompt: list[int]) -> Answer:
    """Each step is kept with the settings on show, as the live page gives it, and with those that its tokens had."""
    replies, following = _tree(run)

    def asked(index: int, settings: Settings) -> Answer:
        return {"prompt": prompt, "reply": replies[index], "off": settings.off, "sampling": settings.sampling}

    nodes, used = [], {ROOT: [run.settings]}
    for index, node in enumerate(run.nodes):
        step = choosing.step(lab, questions.Step(**asked(node.parent, node.settings), also=node.id))
        facts = next(one for one in step["candidates"] if one["id"] == node.id)
        nodes.append(node.model_dump() | {"facts": facts})
        if node.settings not in used.setdefault(node.parent, [run.settings]):
            used[node.parent].append(node.settings)
        if not facts["end"]:
            used[index] = [run.settings]
    shown = run.at if run.at in used else run.nodes[run.at].parent  # an end token shows the step that chose it

    def answers(index: int, settings: Settings) -> Answer:
        taken = run.nodes[following[index]].id if index in following else None
        question = questions.Why(**asked(index, settings), also=taken)
        rivals = {None, run.view.rival if index == shown else None}
        return {
            "settings": settings.model_dump(),
            "next": taken,
            "step": choosing.step(lab, question),
            "inside": inside.inside(lab, question),
            "hand": by_hand.hand(lab, questions.HandStep(**run.hand.model_dump(), sampling=settings.sampling)),
            "why": [(rival, choosing.why(lab, question.model_copy(update={"rival": rival}))) for rival in rivals],
        }

    read = list(enumerate(prompt))
    places = {*read[-PROMPT_VECTORS:], *(place for place in read if place[0] == run.view.position)}
    places |= {(len(prompt) + len(reply) - 1, reply[-1]) for reply in replies.values() if reply}
    passes = [(settings.off, replies[index]) for index in (shown, *used) for settings in used[index]]
    trainings = [run.training] if run.training else training.EXAMPLES.values()
    return {
        "model": opening.describe(lab),
        "prompt": opening.spelled(lab, prompt),
        "run": run.model_dump() | {"nodes": nodes},
        "steps": {_joined(replies[index]): [answers(index, one) for one in used[index]] for index in used},
        "tokens": {f"{id}@{at}": inside.token(lab, questions.Token(id=id, position=at)) for at, id in sorted(places)},
        "attention": _attention(lab, prompt, passes),
        "timing": timing.timing(lab, questions.Timing(**asked(ROOT, run.settings))),
        "training": {one.text: training.train(lab, one) for one in trainings},
        "context": context.context(lab, run.context) if run.context and run.context.asked else None,
    }


def _joined(numbers: Iterable[int]) -> str:
    return ",".join(map(str, numbers))


def _tree(run: Run) -> tuple[dict[int, list[int]], dict[int, int]]:
    """Each node's tokens since the prompt, and the child that "next" leads to: towards `at`, or else the newest."""
    replies: dict[int, list[int]] = {ROOT: []}
    for index, node in enumerate(run.nodes):
        if node.parent >= index or len(replies[node.parent]) >= questions.REPLY_TOKENS:
            raise OptionError(f"Node {index} comes before its parent, or after {questions.REPLY_TOKENS} tokens.")
        replies[index] = [*replies[node.parent], node.id]
    if run.at not in replies:
        raise OptionError(f"at is {run.at}, and there are {len(run.nodes)} nodes.")
    following = {node.parent: index for index, node in enumerate(run.nodes)}
    index = run.at
    while index != ROOT:
        following[run.nodes[index].parent] = index
        index = run.nodes[index].parent
    return replies, following


class _Row(NamedTuple):
    """One position's attention, which every branch through it shares."""

    off: tuple[tuple[int, int], ...]
    length: int  # of the text up to and with it
    reply: tuple[int, ...]

    @property
    def key(self) -> str:
        return f"{_joined(number for head in self.off for number in head)}|{self.length}|{_joined(self.reply)}"

    def upwards(self) -> Iterator["_Row"]:
        """This row, and each one above it."""
        for back in range(self.length):
            yield _Row(self.off, self.length - back, self.reply[: max(len(self.reply) - back, 0)])


def _affordable(lasts: list[_Row], heads: int) -> set[_Row]:
    """The rows that fit in the file: the last of each pass, and then the rest of each map from the bottom up."""
    rows: set[_Row] = set()
    room = ATTENTION_WEIGHTS
    for row in chain(lasts, *(last.upwards() for last in lasts)):
        if row not in rows:
            if (room := room - heads * row.length) < 0 and rows:
                break
            rows.add(row)
    return rows


def _attention(lab: Lab, prompt: list[int], passes: Iterable[tuple[Heads, list[int]]]) -> Answer:
    """By row and then by layer: every head's weights, end to end."""
    heads = [layer["heads"] for layer in opening.describe(lab)["layers"]]
    names = {layer: f"blocks.{layer}.attn.hook_pattern" for layer, count in enumerate(heads) if count}
    lasts = [_Row(tuple(off), len(prompt) + len(reply), tuple(reply)) for off, reply in passes]
    wanted, kept = _affordable(lasts, sum(heads)), {}
    while wanted:
        last = max(wanted, key=lambda row: (row.length, row))
        rows = list(takewhile(wanted.__contains__, last.upwards()))
        ids, start = [*prompt, *last.reply][: last.length], last.length - len(rows)
        with lab.alone:
            trace = lab.model.trace(ids, names.values(), switched_off(last.off), start=start, logits="last")
        for row in rows:
            weights = {layer: trace[name][:, row.length - 1 - start, : row.length] for layer, name in names.items()}
            kept[row.key] = {layer: inside.packed_weights(values) for layer, values in weights.items()}
        wanted.difference_update(rows)
    return kept
