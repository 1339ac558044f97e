"""The lessons on training and on context: the page's numbers are Python's."""

import math
import re
from urllib.parse import urlsplit

import numpy as np
import pytest
from playwright.sync_api import expect
from support.explorer import calculated, served, spelled

import nextoken
from nextoken.explorer import context, training
from nextoken.explorer.lab import Lab
from nextoken.explorer.questions import Context, Training

PATIENT = {"timeout": 60_000}
SENTENCE = "Explain RAG RAG is a retrieval method"
SHOWN = ".loss h3, .prediction li, .moves li, .alike li, .name, .said, .gains li, .clue"


def test_a_step_is_the_examples_own(visit, toy_url):
    reader = visit(toy_url, sentences=SENTENCE, train="0.1_0").go("training")
    model = nextoken.load("toy", backend="reference")
    for _ in range(3):
        gradients = model.weight_gradients([f"{SENTENCE} <eos>"])
        probs = model.predict("Explain RAG").probs
        reader.shows(".loss h3", gradients.loss)
        reader.shows(".prediction li:has(.chosen) .figure", probs[1])
        reader.shows(".moves .tinted", gradients["W_U"][:, 1])
        prob, loss = map(float, re.findall(r"[\d.]+", reader.text(".prediction .sum")))
        assert loss == round(-math.log(prob), 2) == round(-float(gradients.scores[0][1]), 2)
        model = model.descend(gradients, 0.1)
        moved = list(map(calculated, reader.texts(".moves li")))
        np.testing.assert_allclose(moved, model.weights["W_U"][:, 1], atol=6e-5)
        reader.press("Train one step")


def test_the_examples_loss_falls_and_words_used_alike_meet(language):
    first, last = (training.train(None, training.EXAMPLES[language].model_copy(update={"steps": n})) for n in (0, 120))
    assert last["losses"][-1] < first["losses"][0] / 3
    verb = first["sentences"][0]["ids"][2]
    assert last["sentences"][0]["probs"][1][verb] > 3 * first["sentences"][0]["probs"][1][verb]
    before, after = (np.array(found["map"]["cosines"]) for found in (first, last))
    for word, alike in ((1, 4), (3, 5)):  # the two animals, and the two foods
        assert after[word, alike] > 0.8 > before[word, alike]


def test_lessons_play_and_are_kept_in_the_link_and_the_file(visit, toy_url, tmp_path):
    live = visit(toy_url, {"locale": "es"}).go("context")
    live.click("#context .train")
    assert live.texts(".said") == ["a method", "a retrieval method"]
    assert live.text(".clues .verdict") == "Lo que más cuesta es quitar retrieval."
    live.click(".gains button", 2)
    live.go("training")(".trainer .play").click()
    expect(live(".loss h3")).to_contain_text(re.compile(r"Tras ([3-9]|\d\d+) pasos"), **PATIENT)
    live.click(".trainer .pause")
    live.click(".questions button", 6)
    live.press("EN")
    live.rest()
    text, shown = live("[name=sentences]").input_value(), live.texts(SHOWN)
    assert text == training.EXAMPLES["es"].text

    live("[name=sentences]").fill(text + "\nx" * 3)
    expect(live("#training .alert")).to_contain_text("7 sentences, and the limit is 6", **PATIENT)
    live("[name=sentences]").fill(text)
    live.go("training")
    for reader in (live, visit(live.link()), visit(live.save(tmp_path / "run.html"), {"offline": True})):
        reader.rest()
        assert reader.texts(SHOWN) == shown
    assert "needs the live explorer" in reader.text("#training .lesson")
    assert reader(".train").count() == 0


def test_training_goes_on_after_an_outage(visit, toy):
    with served(toy) as address:
        reader = visit(address).go("training")
        reader.press("Train one step")
        reader.rest()
    reader(".trainer .play").click()
    expect(reader(".failure")).to_be_visible(**PATIENT)
    with served(toy, urlsplit(address).port):
        reader.press("Try again")
        reader.press("Train one step")
        assert reader.text(".loss h3").startswith("After 2 steps")
        reader.page.close()
    reader.problems[:] = [problem for problem in reader.problems if "net::ERR_" not in problem]


def test_a_note_changes_a_chat_models_answer(visit):
    model = nextoken.load(speculate=False)
    question, note = "What is the name of Maria's dog?", "Her dog is called Biscuit."
    prompts = [model.chat_prompt(start + question) for start in ("", f"{note}\n\n", "Her dog is called\n\n")]
    bare, noted = (model.generate(ids, max_tokens=32, repetition_penalty=1) for ids in prompts[:2])
    assert ("Biscuit" in bare.text, "Biscuit" in noted.text) == (False, True)
    index = next(at for at, token in enumerate(noted.ids) if model.decode([token]).strip(' "').startswith("B"))
    probs = [model.predict(ids + noted.ids[:index]).probs[noted.ids[index]] for ids in prompts]
    with served(model) as address:
        reader = visit(address, question=question, note=note, asked=1, answer=index).go("context")
        assert reader.texts(".said") == [bare.text, noted.text]
        assert "".join(reader.texts(".gains button")).startswith(spelled(noted.text))
        reader.shows(".gains .figure", probs[:2])
        reader.shows(".clue:last-child small", probs[2])
        assert reader.text(".clues .verdict .token") == "Biscuit."
        reader.page.close()


@pytest.mark.parametrize(
    ("question", "code"),
    [
        (Training(text=" \n<eos>"), "no-sentence"),
        (Training(text="a " * 13), "sentence-words"),
        (Training(text="a" * 17), "word-characters"),
        (Training(text="\n".join(" ".join(f"{a}{b}" for b in "12345") for a in "abcde")), "vocabulary"),
        (Context(question="RAG", note=" "), "no-note"),
        (Context(question="RAG", note="a " * 61), "note-words"),
        (Context(question="a " * 400, note="a"), "note-tokens"),
        (Context(question="RAG", note="dog"), "word"),
    ],
)
def test_what_a_lesson_cannot_use_is_named(toy, question, code):
    lesson = training.train if isinstance(question, Training) else context.context
    assert lesson(Lab(toy), question)["problem"]["code"] == code
