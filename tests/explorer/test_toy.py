"""The worked example cell by cell, the sums by hand, and how generation ends."""

import numpy as np
import pytest
from playwright.sync_api import expect
from support.explorer import calculated, served

import nextoken
from nextoken.sampling import softmax

HIDDEN = [-0.6471, -0.1905, -0.0413, 0.9344, -1.7325, -0.5531, 1.7769, 0.4532]
LOGITS = [0.6765, -1.7306, -1.0857, 1.3636, -0.2210, -0.6975, -0.4073]


def test_every_cell_of_the_toy_and_its_arithmetic(visit, toy_url, toy):
    reader = visit(toy_url).go("vectors")
    trace = toy.trace("Explain RAG")
    for part, name in (("embedded", "hook_embed"), ("placed", "hook_pos_embed"), ("summed", "blocks.0.hook_resid_pre")):
        reader.shows(f".{part} .numbers span", trace[name][1])

    reader.go("scores")
    reader.shows(".head-cells .input", HIDDEN)
    reader.shows(".head-cells .tinted:not(.input)", toy.weights["W_U"])
    reader.shows(".head-cells tfoot td", LOGITS)
    reader(".head-cells .tinted:not(.input)").nth(4 * 7 + 3).hover()
    term = trace["blocks.2.hook_resid_post"][1, 4] * toy.weights["W_U"][4, 3]
    assert calculated(reader.text(".head-cells .term")) == pytest.approx(term, abs=1e-4)
    assert calculated(reader.text(".head-cells .sum")) == LOGITS[3]
    assert "not tied" in reader.text(".tying")

    reader.press("Block 1")
    for matrix in ("attn.W_Q", "attn.W_K", "attn.W_V", "attn.W_O", "mlp.W_in", "mlp.W_out"):
        reader.press(matrix.partition(".")[2])
        weights = toy.weights[f"blocks.1.{matrix}"].squeeze()
        reader.shows(".inner .tinted:not(.input)", weights)
        vector, results = (
            np.array([float(text.replace("−", "-")) for text in reader.texts(f".inner {cells}")])
            for cells in (".input", "tfoot tr:first-child td")
        )
        np.testing.assert_allclose(vector @ weights, results, atol=5e-3)


def test_the_sums_by_hand_follow_every_edit(visit, toy_url):
    reader = visit(toy_url).go("hand")
    assert "Illustrative" in reader.text(".badge")

    def check():
        values = reader(".by-hand input").evaluate_all("all => all.map((one) => one.value)")
        table = np.array([float(text.replace("−", "-").replace(",", ".")) for text in values]).reshape(4, 9)
        logits = table[:, 0] @ table[:, 1:]
        reader.shows(".by-hand tfoot td", [*logits, *softmax(logits)])
        return table[:, 0].tolist(), reader.text(".by-hand .verdict .token")

    assert check() == ([0.85, -0.42, 0.33, 1.20], "carne")
    reader.page.get_by_label("Weight 3 of pan").fill("2,5")
    reader.page.get_by_label("Hidden state, number 1").fill("-1.125")
    reader.settle()
    assert check() == ([0.85, -1.125, 0.33, 1.20], "pan")

    field = reader.page.get_by_label("Hidden state, number 0")
    field.fill("1e99")
    expect(field).to_have_attribute("aria-invalid", "true")
    field.blur()
    reader.press("Reset the numbers")
    assert check() == ([0.85, -0.42, 0.33, 1.20], "carne")


def test_the_toy_says_a_64_times_and_ends(visit, toy_url):
    sixty = {"tree": "_".join(f"{index - 1}.3.0" for index in range(60)), "with": "0_1_0_1_1.1_1", "at": 59}
    reader = visit(toy_url, **sixty).go("loop")
    reader.generate(8)
    assert {text.split(" · ")[1] for text in reader.texts(".node small")} <= {"model", "penalty"}
    assert reader.line() == ["·a"] * 64 + ["·<eos>"]
    assert "the end token was chosen" in reader.text(".stop-reason")
    assert reader(".primary").is_disabled()
    reader.click(".story .offers .token:not(.chosen)")
    assert len(reader.line()) == 65
    assert reader(".primary").is_enabled()


def test_play_runs_until_the_context_is_full(visit):
    with served(nextoken.load("toy", context=4)) as address:
        reader = visit(address).go("loop")
        reader.click(".dock .play")
        expect(reader(".stop-reason")).to_contain_text("fills the model’s context", timeout=60_000)
        assert len(reader.line()) == 2
        expect(reader(".dock .play")).to_be_disabled()
        reader.go("cache").page.wait_for_selector(".timing")
        reader.page.close()


def test_the_penalty_is_named_when_it_decides(visit, toy_url, toy):
    reader = visit(toy_url, text="RAG a").go("choice")
    reader.slide("repetition_penalty", 2)
    reader.generate(3)
    decisions = toy.trace("RAG a", [], max_tokens=3, repetition_penalty=2).decisions
    assert [text.split(" · ")[1] for text in reader.texts(".node small")] == [one.by for one in decisions]
    assert "penalty" in [one.by for one in decisions]
