"""The second lesson: one question with a note and without, and what leaving out each word of the note does."""

import math
import re
from contextlib import nullcontext
from functools import cache
from itertools import islice

from nextoken.explorer.lab import Answer, Lab, problem
from nextoken.explorer.questions import ANSWER_TOKENS, NOTE_TOKENS, NOTE_WORDS, Context
from nextoken.explorer.training import descent, toy_with
from nextoken.model import Model

EXAMPLE = Context(question="What is the name of Maria's dog?", note="Maria lives in Lisbon. Her dog is called Biscuit.")
TOY_EXAMPLE = Context(question="Explain RAG", note="RAG is a retrieval method")

# Random weights cannot read a note, so the toy's part is played by a copy that has learned these.
TOY_SENTENCES = (
    "Explain RAG a method <eos>",
    "RAG is a method Explain RAG a method <eos>",
    "RAG is a retrieval Explain RAG a retrieval method <eos>",
    "RAG is a retrieval method Explain RAG a retrieval method <eos>",
)
TOY_STEPS, TOY_RATE = 100, 0.2


@cache
def taught_toy() -> Model:
    steps = descent(toy_with((), NOTE_TOKENS + ANSWER_TOKENS), TOY_SENTENCES, TOY_RATE)
    return next(islice(steps, TOY_STEPS, None))[0]


def context(lab: Lab, asked: Context) -> Answer:
    """Both answers are greedy, with no penalty, which would hold the model back from repeating the note."""
    words = list(re.finditer(r"\S+", asked.note))
    if not words or not asked.question.strip():
        return problem("no-note")
    if len(words) > NOTE_WORDS:
        return problem("note-words", count=len(words), limit=NOTE_WORDS)
    if unknown := lab.unknown_word(f"{asked.note} {asked.question}"):
        return problem("word", **unknown)
    model, turn = (taught_toy(), nullcontext()) if lab.is_toy else (lab.model, lab.alone)
    chats = model.tokenizer.chat_template is not None

    def prompt(note: str) -> list[int]:
        note, question = note.strip(), asked.question.strip()
        if chats:
            return model.chat_prompt(f"{note}\n\n{question}".lstrip(), thinking=False)
        return model.encode(f"{note} {question}" if lab.is_toy else f"{note}\nQ: {question}\nA:".lstrip())

    def answer(ids: list[int]) -> Answer:
        """A base model would go on to write more questions, so its answer ends with its line."""
        with turn:
            stop = None if chats else "\n"
            reply = model.generate(ids, max_tokens=ANSWER_TOKENS, temperature=0, repetition_penalty=1, stop=stop)
        cut = reply.finish_reason == "length"
        return {"prompt": model.decode(ids), "text": reply.text.strip(), "ids": reply.ids, "cut": cut}

    noted, bare = prompt(asked.note), prompt("")
    if len(noted) > (limit := min(NOTE_TOKENS, max(model.context - ANSWER_TOKENS, 0))):
        return problem("note-tokens", count=len(noted), limit=limit)
    answers = {"with": answer(noted), "without": answer(bare)}

    def scored(other: list[int]) -> list[Answer]:
        """Each token of the answer to the whole note: its probability there, and after the other prompt."""
        with turn:
            steps = model.compare(noted, second_prompt=other, reply=answers["with"]["ids"], max_tokens=0).steps
        return [
            {"text": step.text, "with": math.exp(step.first_logprob), "without": math.exp(step.second_logprob)}
            for step in steps
        ]

    def left_out(word: re.Match[str]) -> Answer:
        rest = asked.note[: word.start()] + asked.note[word.end() :].lstrip(" ")
        return {"text": word[0], "probs": [token["without"] for token in scored(prompt(rest))]}

    return answers | {"tokens": scored(bare), "words": list(map(left_out, words))}
