"""Ask in advance what a saved page will ask. `static/recorded.js` looks the answers up."""

from nextoken.errors import OptionError
from nextoken.explorer import by_hand, choosing, inside, opening, questions, timing
from nextoken.explorer.lab import Answer, Lab, switched_off
from nextoken.explorer.questions import Run, Settings

ROOT = -1
PROMPT_VECTORS = 64  # the prompt's last tokens, whose embeddings and neighbours are kept
ATTENTION_WEIGHTS = 3_000_000  # past this many, the maps lose their first rows


def record(lab: Lab, run: Run, prompt: list[int]) -> Answer:
    replies, following = _tree(run)

    def asked(index: int, settings: Settings) -> Answer:
        return {"prompt": prompt, "reply": replies[index], "off": settings.off, "sampling": settings.sampling}

    nodes = []
    for node in run.nodes:
        step = choosing.step(lab, questions.Step(**asked(node.parent, node.settings), also=node.id))
        nodes.append(node.model_dump() | {"facts": next(one for one in step["candidates"] if one["id"] == node.id)})

    steps = {}
    for index in [ROOT, *(index for index, node in enumerate(nodes) if not node["facts"]["end"])]:
        child = run.nodes[following[index]] if index in following else None
        settings = child.settings if child else run.settings
        question = questions.Why(**asked(index, settings), also=child.id if child else None)
        steps[",".join(map(str, replies[index]))] = {
            "settings": settings.model_dump(),
            "next": question.also,
            "step": choosing.step(lab, question),
            "inside": inside.inside(lab, question),
            "why": choosing.why(lab, question),
        }

    last = run.at
    while last in following:
        last = following[last]
    places = {*list(enumerate(prompt))[-PROMPT_VECTORS:]}
    places |= {(len(prompt) + len(reply) - 1, reply[-1]) for reply in replies.values() if reply}
    line = replies[last][: lab.model.context - len(prompt)]
    return {
        "model": opening.describe(lab),
        "prompt": opening.spelled(lab, prompt),
        "run": run.model_dump() | {"nodes": nodes},
        "steps": steps,
        "tokens": {f"{id}@{at}": inside.token(lab, questions.Token(id=id, position=at)) for at, id in sorted(places)},
        "attention": _attention(lab, prompt + line, run.settings) | {"line": line},
        "timing": timing.timing(lab, questions.Timing(**asked(ROOT, run.settings))),
        "hand": by_hand.hand(lab, questions.HandStep(**run.hand.model_dump(), sampling=run.settings.sampling)),
    }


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


def _attention(lab: Lab, ids: list[int], settings: Settings) -> Answer:
    heads = [layer["heads"] for layer in opening.describe(lab)["layers"]]
    names = {layer: f"blocks.{layer}.attn.hook_pattern" for layer, count in enumerate(heads) if count}
    start, room = len(ids) - 1, ATTENTION_WEIGHTS // max(sum(heads), 1) - len(ids)
    while start and room >= start:
        start, room = start - 1, room - start
    with lab.alone:
        trace = lab.model.trace(ids, names.values(), switched_off(settings.off), start=start, logits="last")
    layers = {
        layer: [inside.packed_weights(inside.unmasked(rows)) for rows in trace[name]] for layer, name in names.items()
    }
    return {"start": start, "off": settings.off, "layers": layers}
