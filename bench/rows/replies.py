"""Decode of real replies with default settings, task by task. No engine sees a prompt twice."""

from collections import defaultdict
from collections.abc import Sequence

from bench.field import PLAIN, Contender, Field
from bench.samples import OURS, undrafted
from bench.subject import read_tasks

PENALTY = 1.1  # nextoken's default on chat models; the peers get it too, so that all write much the same replies
LOOP_TOKENS = 8


def replies(field: Field) -> None:
    _compare(field, with_peers=True)


def speculation(field: Field) -> None:
    """nextoken alone, with speculative decoding on and off: cheap enough for many prompts."""
    _compare(field, with_peers=False)


def _compare(field: Field, with_peers: bool) -> None:
    options, subject = field.options, field.subject
    tasks = read_tasks(options.prompts).items()
    prompts = [(task, subject.chat_prompt(text)) for task, texts in tasks for text in texts[: options.per_task]]
    context = max(len(ids) for _, ids in prompts) + options.reply_tokens + 64
    contenders = field.ours(speculate=True) + field.ours(speculate=False, variant=PLAIN)
    contenders += field.ours(draft=field.draft.source) if field.draft else []
    contenders = field.ready(contenders + (field.peers("replies", context=context) if with_peers else []))
    written = defaultdict(list)
    for task, ids in prompts:
        answers = {}
        for contender in field.turns(contenders, 1):
            with field.attempt(contender):
                answers[str(contender)] = reply = contender.adapter.reply(ids, options.reply_tokens, PENALTY, True)
                written[str(contender)].append(subject.encode(reply["text"]))
                if with_peers:
                    field.record(contender, {f"task {task}": reply["rate"]})
        _record_speed_ups(field, contenders, task, answers)
        contenders = contenders[1:] + contenders[:1]
    for contender in field.turns(contenders, 1):
        texts = written[str(contender)]
        looping = 100 * sum(map(looping_tokens, texts)) / max(1, sum(map(len, texts)))
        field.record(contender, {"looping, % of tokens": looping})
        if plain := written.get(_plain(contender)):
            same = [a == b for a, b in zip(texts, plain, strict=False)]
            field.record(contender, {"same reply without speculation, %": 100 * sum(same) / len(same)})


def _plain(contender: Contender) -> str | None:
    """Which contender is this one with speculative decoding off."""
    drafts = contender.engine == OURS and not contender.variant
    return str(Contender(OURS, PLAIN, undrafted(contender.precision))) if drafts else None


def _record_speed_ups(field: Field, contenders: list[Contender], task: str, answers: dict[str, dict]) -> None:
    for ours in contenders:
        on, off = (answers.get(name, {}).get("rate") for name in (str(ours), _plain(ours)))
        if on and off:
            field.record(ours, {f"speed-up on {task}": on / off})


def looping_tokens(ids: Sequence[int]) -> int:
    """How many tokens lie in a run of LOOP_TOKENS that the same reply has written before."""
    seen, looping = set(), set()
    for start in range(len(ids) - LOOP_TOKENS + 1):
        run = tuple(ids[start : start + LOOP_TOKENS])
        if run in seen:
            looping.update(range(start, start + LOOP_TOKENS))
        seen.add(run)
    return len(looping)
