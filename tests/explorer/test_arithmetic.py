"""What is printed is true on a calculator, and never contradicts the choice."""

import numpy as np
import pytest
from playwright.sync_api import expect
from support.explorer import calculated, figure

from nextoken.explorer.toy_steps import KEYS
from nextoken.sampling import softmax

# For each step of the toy's block: its rows of numbers, and the arithmetic that each cell shows when pointed at.
WALK = """async () => {
  const all = (selector, root = document) => [...root.querySelectorAll(selector)];
  const texts = (...where) => all(...where).map((node) => node.textContent);
  const steps = [];
  for (const button of all(".inner .segmented:last-child button")) {
    await button.click();
    const lines = new Set(texts(".inner .sum"));
    for (const cell of all(".inner td[tabindex]")) {
      await cell.onpointerenter();
      for (const line of texts(".inner :is(.sum, .term)")) lines.add(line);
    }
    const rows = (part) => all(`.inner ${part} tr`).map((row) => texts("td:not(.times)", row));
    steps.push({ lines: [...lines], body: rows("tbody"), foot: rows("tfoot") });
  }
  return steps;
}"""


def numbers(rows):
    return np.vectorize(lambda text: float(figure(text)))(rows)


@pytest.mark.parametrize(("language", "text"), [("en", "Explain RAG"), ("es", "RAG is a retrieval method " * 3)])
def test_each_step_of_the_toy_is_true_and_gives_the_next_its_input(visit, toy_url, toy, language, text):
    reader = visit(toy_url, text=text, lang=language).go("scores")
    reader.click(".inner .segmented button", 2)
    q, k, v, scores, blend, o, norm1, up, down, norm2 = steps = reader.page.evaluate(WALK)
    for step in steps:
        results = {calculated(line) for line in step["lines"]}
        assert results >= set(numbers(step["foot"][0]) if step["foot"] else ())

    for norm in (norm1, norm2):
        stream, added, sums, centred, divided = np.vectorize(figure)(norm["body"])
        mean, spread = (figure(line.rpartition("≈")[2]) for line in norm["lines"])
        assert (list(stream + added), list(sums - mean)) == (list(sums), list(centred))
        assert [round(value / spread, 3) for value in centred] == list(divided)

    def same(finer, coarser):
        np.testing.assert_allclose(numbers(finer), numbers(coarser), atol=5.1e-4)

    def taken(step):
        return [row[0] for row in step["body"]]

    assert taken(q) == taken(k) == taken(v)
    same(norm1["body"][0], taken(q))
    assert (taken(scores), [row[-1] for row in scores["body"]]) == (q["foot"][0], k["foot"][0])
    assert (taken(blend)[-KEYS:], blend["body"][-1][1:]) == (scores["foot"][1], v["foot"][0])
    assert (taken(o), taken(up), taken(down)) == (blend["foot"][0], norm1["body"][-1], up["foot"][1])
    same([norm1["body"][1], *norm2["body"][:2]], [o["foot"][0], taken(up), down["foot"][0]])
    trace = toy.trace(text)
    np.testing.assert_allclose(numbers(norm2["body"][-1]), trace["blocks.2.hook_resid_post"][-1], atol=5.1e-4)
    np.testing.assert_allclose(numbers(scores["body"])[:, 1:].T, trace["blocks.2.attn.hook_k"][-KEYS:, 0], atol=5.1e-4)

    *parts, gap = map(figure, reader.go("loop").texts(".parts .figure"))
    assert sum(parts) == gap
    calculated(f"{reader.text('.parts .sum')} ≈ {gap}")


def test_numbers_typed_by_hand_are_used_whole_or_refused_aloud(visit, toy_url, language):
    reader = visit(toy_url, lang=language, set="1_1.5_3_1_1_4").go("hand")
    mark, thousand, kept = {"en": (".", "1,000", "still use"), "es": (",", "1.000", "siguen usando")}[language]
    cell = reader(".by-hand input").nth(28)
    cell.fill(f"0{mark}125")
    reader.settle()
    assert reader.text(".by-hand .term") == "1.20 × 0.125 = 0.1500".replace(".", mark)
    for text in ("999.9999", "-0.0001", "0.125"):
        cell.fill(text)
        reader.settle()
        for line in reader.texts(".by-hand .arithmetic p"):
            assert " = " in line
            calculated(line)
    for text in ("5000", "1/2", thousand, "0.12345"):
        cell.blur()
        cell.select_text()
        cell.press_sequentially(text)
        cell.blur()
        expect(cell).to_have_value(f"0{mark}125")
        assert text in reader.text(".by-hand .alert")
        assert f"{kept} 0{mark}125" in reader.text(".by-hand .alert")

    reader.settle()
    logits, _, final, stretches = np.reshape(reader.texts(".by-hand tfoot td"), (4, 8))
    kept = np.sort(np.argsort(-numbers(logits))[:3])
    chances = numbers([text.rstrip("%") for text in final]) / 100
    np.testing.assert_allclose(chances[kept], softmax(numbers(logits)[kept] / 1.5), atol=6e-4)
    draw = figure(next(word for word in reader.text(".by-hand .verdict").split() if word.startswith(f"0{mark}")))
    start, end = map(figure, reader.texts(".by-hand tfoot td.chosen")[-1].split("–"))
    assert start < draw < end
    assert [index for index, text in enumerate(stretches) if text != "–"] == kept.tolist()


def test_no_stage_contradicts_a_choice_that_the_penalty_made(visit, toy_url, toy, language):
    text, options = "Explain RAG a", {"repetition_penalty": 2, "top_k": 1, "temperature": 1}
    decision = toy.predict(text, **options).decision
    assert decision.by == "penalty"
    reader = visit(toy_url, text=text, lang=language, set="1_1_1_1_2_1", rival=decision.favourite).go("loop")
    reader.rest()
    assert {one.strip("· ") for one in reader.texts("section:not(#hand, #training) .token.chosen:not(button)")} == {
        decision.text.strip()
    }
    assert reader.text(".head-cells th.chosen") == decision.text.strip()
    for selector in (".guesses .verdict", ".why .verdict"):
        assert {"en": "penalty", "es": "penalización"}[language] in reader.text(selector)


def test_nothing_on_show_is_older_than_the_settings(visit, toy_url, toy, language):
    reader = visit(toy_url, {"viewport": {"width": 360, "height": 740}}, lang=language)
    reader.rest()
    reader.go("cache").page.wait_for_selector(".timing")
    assert reader.texts(".timing.on .token") == ["·a"] * 8
    reader.go("choice").slide("repetition_penalty", 2)
    ids = toy.generate("Explain RAG", max_tokens=8, repetition_penalty=2).ids
    expected = [toy.tokenizer.token_text(token).replace(" ", "·") for token in ids]
    assert expected != ["·a"] * 8
    reader.rest()
    reader.go("cache").page.wait_for_selector(".timing")
    assert reader.texts(".timing.on .token")[: len(ids)] == expected
    *times, total = map(figure, reader.texts(".timing.on :is(.time, tfoot td:last-child)"))
    assert sum(times) == total

    reader.go("blocks").click(".head-grid button")
    expect(reader(".dock .heads-off")).to_be_in_viewport()
    expect(reader(".attention .aside.off")).to_be_visible()
    expect(reader(".overview .heads-off")).to_be_visible(timeout=60_000)

    reader(".editor textarea").fill("Explain dogs")
    expect(reader(".refusal")).to_be_visible(timeout=60_000)
    assert reader(".chip").count() == 0
