"""Each numbered stage on a real chat model: what the page shows is what the Python interface computes."""

import numpy as np
import pytest
from playwright.sync_api import expect
from support.explorer import COFFEE, assert_shown, calculated, served, spelled

import nextoken
from nextoken.explorer.opening import EXAMPLES, TOY_EXAMPLES
from nextoken.explorer.questions import REPLY_TOKENS

BEES, CAT = "What do bees make? Answer in one sentence.", "Translate to English: El gato es negro."


@pytest.fixture(scope="module")
def model():
    return nextoken.load(speculate=False)


@pytest.fixture(scope="module")
def url(model):
    with served(model) as address:
        yield address


def spell(model, ids):
    return [spelled(model.tokenizer.token_text(token)) for token in ids]


def test_a_prompt_becomes_tokens_and_ids(visit, url, model):
    reader = visit(url).go("prompt")
    assert reader(".editor textarea").input_value() == COFFEE
    assert reader.texts(".pill") == [COFFEE, BEES, CAT]
    assert reader.texts(".chip .spelling") == spell(model, model.encode(COFFEE))

    def shows(ids):
        expect(reader(".chip .id")).to_have_text(list(map(str, ids)), timeout=60_000)

    shows(model.encode(COFFEE))
    reader.press(BEES)
    shows(model.chat_prompt(BEES))
    reader.press("Raw text")
    shows(model.encode(BEES))
    reader(".editor textarea").fill("¿Qué come\nel 🐕?")
    shows(model.encode("¿Qué come\nel 🐕?"))


def test_every_example_ends_by_itself_and_makes_sense(model):
    for example, phrase in zip(EXAMPLES, ("forgot about it", "honey", "The cat is black."), strict=True):
        reply = (model.chat if example.chat else model.generate)(example.text, max_tokens=REPLY_TOKENS)
        assert (reply.stopped_by, phrase in reply.text) == ("end token", True), reply.text


def test_the_toys_example_ends_by_itself(toy):
    assert toy.generate(TOY_EXAMPLES[0].text, max_tokens=REPLY_TOKENS).stopped_by == "end token"


def test_a_chat_example_plays_to_its_end(visit, url, model, language):
    reader = visit(url, lang=language)
    reader.press(CAT)
    expect(reader(".chip")).to_have_count(len(model.chat_prompt(CAT)), timeout=60_000)
    reader.go("loop").click(".dock .play")
    expect(reader(".stop-reason")).to_contain_text({"en": "end token", "es": "token de fin"}[language], timeout=90_000)
    assert "".join(reader.line()[:-1]) == spelled("The cat is black.")


def test_a_token_becomes_a_vector_with_neighbours(visit, url, model):
    reader = visit(url)
    reader.click(".chip", 2)
    reader.go("vectors")
    token = model.encode(COFFEE)[2]
    assert reader.text(".embedding h3") == "·coffee at position 2"
    reader.shows(".embedded .numbers span:not(.etc)", model.trace(COFFEE, "hook_embed")["hook_embed"][2, :8])
    nearest = model.neighbours(token, 8).nearest
    assert reader.texts(".neighbours .token") == [spelled(one.text) for one in nearest]
    reader.shows(".neighbours .figure", [one.similarity for one in nearest])
    assert "no position table" in reader.text(".embedding")


def test_attention_by_block_and_head_grows_with_the_text(visit, url, model):
    reader = visit(url).go("blocks")
    reader.slide("layer", 11)
    reader.press("Head 4")
    reader.generate()
    ids, name = [*model.encode(COFFEE), model.predict(COFFEE).token], "blocks.11.attn.hook_pattern"
    pattern = model.trace(ids, name)[name][4]
    reader.shows(".weights span:not(:empty)", pattern[np.tri(len(ids), dtype=bool)])
    assert reader(".weights span:empty").count() == 28  # the causal mask
    assert reader.tip(".plot canvas", position={"x": 200, "y": 5}).startswith("Masked")


def test_a_long_prompt_has_its_whole_map(visit, url, model):
    text = "The quick brown fox jumps over the lazy dog. " * 27
    reader = visit(url, text=text, layer=3, head=2).go("blocks")
    reader.generate()
    ids, name = [*model.encode(text), model.predict(text).token], "blocks.3.attn.hook_pattern"
    assert len(ids) > 256  # so it is traced in pieces
    row = model.trace(ids, name, start=-1)[name][2, 0]
    assert f"position {row.argmax()}:" in reader.text(".most")
    reader.shows(".most", row.max())


def test_the_lens_and_the_last_positions_guesses(visit, url, model):
    reader = visit(url).go("blocks")
    lens = model.lens(COFFEE)
    guesses = [lens.top(row, 1)[0] for row in range(1, 31)]
    assert reader.texts(".lens .spelling") == [spelled(guess.text) for guess in guesses]
    reader.shows(".lens .figure", [guess.prob for guess in guesses])
    assert reader.texts(".guesses .arrow + .token") == spell(model, model.logits(COFFEE).argmax(1).tolist())


def test_a_head_switched_off_moves_the_prediction(visit, url, model):
    reader = visit(url).go("blocks")
    strongest = next(part for part in model.why(COFFEE).top(300) if part.kind == "head")
    square = f".head-grid [aria-label='Block {strongest.layer}, head {strongest.head}']"
    assert f"{strongest.value:+.2f}".replace("-", "−") in reader.tip(square)

    reader.click(square)
    patches = {f"blocks.{strongest.layer}.attn.hook_z": nextoken.zero_head(strongest.head)}
    before, after = model.predict(COFFEE), model.predict(COFFEE, patches=patches)
    assert abs(before.probs[after.token] - after.probs[after.token]) > 0.005
    reader.shows(".moved li:first-child s", before.probs[after.token])
    reader.shows(".moved li:first-child .figure", after.probs[after.token])
    reader.shows(".candidates tbody tr:first-child .prob", after.probs[after.token])
    reader.click(square)
    reader.shows(".moved .figure", [one.prob for one in before.top(5)])


def test_the_hidden_state_times_the_head_gives_the_logits(visit, url, model):
    reader = visit(url).go("scores")
    best = model.predict(COFFEE).top(7)
    reader.shows(".head-rows li .figure", [one.logit for one in best])
    normed = model.trace(COFFEE, "ln_final.hook_normalized")["ln_final.hook_normalized"][-1]
    products = normed * model.weights["ln_final.w"] * model.weights["W_U"][:, best[0].id]
    assert products.sum() == pytest.approx(best[0].logit, abs=1e-3)
    tip = reader.tip(".head-rows li canvas")
    index, line = tip[1:].split("]")
    assert calculated(line) == pytest.approx(products[int(index)], abs=2e-3)
    assert f"= {model.info()['parameters_saved']:,} parameters" in reader.text(".tying")


def test_the_sliders_show_the_samplers_own_numbers(visit, url, model):
    text = "My dog likes my cat and my cat likes"
    reader = visit(url, text=text).go("choice")
    assert reader.text("#choice .verdict .token") == spelled(model.predict(text).text)

    options = {"temperature": 1.3, "top_k": 8, "top_p": 0.9, "repetition_penalty": 1.15}
    for name, value in options.items():
        reader.slide(name, value)
    reader.press("Draw again")
    step = model.predict(text, seed=2, **options)
    ids = [int(row.get_attribute("data-id")) for row in reader(".candidates tr[data-id]").all()]
    assert set(ids) >= {step.token, *(one.id for one in step.top(9))}
    assert reader.texts(".candidates td.logit .figure s"), "a token of the prompt is penalised"
    reader.shows(".candidates td.logit s", [step.logits[i] for i in ids if step.logits[i] != step.choice.scores[i]])
    scores = reader(".candidates td.logit .figure").evaluate_all("all => all.map((one) => one.lastChild.data)")
    assert_shown(scores, step.choice.scores[ids])
    reader.shows(".candidates td.prob", [*step.probs[ids], 1 - step.probs[ids].sum()])
    reader.shows(".candidates tr[data-id]:not(.removed) .final", [p for p in step.final[ids] if p])

    top_k, top_p = step.choice.cuts
    cut = [f"cut by top-{'p' if token in top_k.kept else 'k'}" for token in ids if token not in top_p.kept]
    assert len(set(cut)) == 2
    assert reader.texts(".candidates .cut") == cut
    reader.shows(".slider:is(.top_k, .top_p) .effect", [top_k.mass, top_p.mass / (1 - top_k.mass)])

    reader.shows(".needle", step.choice.draw)
    assert reader.text("#choice .verdict .token") == spelled(step.text)
    needle, segment = reader(".needle").bounding_box(), reader(".segment.chosen").bounding_box()
    assert segment["x"] - 1 <= needle["x"] + needle["width"] / 2 <= segment["x"] + segment["width"] + 1


def test_generating_branching_and_the_address(visit, url, model):
    reader = visit(url).go("loop")
    reader.press("Sampled")
    reader.generate(6)
    trace = model.trace(COFFEE, [], max_tokens=6, seed=1)
    assert reader.line() == spell(model, trace.reply.ids)
    labels = [text.split(" · ") for text in reader.texts(".node small")]
    assert_shown([prob for prob, _ in labels], [decision.prob for decision in trace.decisions])
    assert [who for _, who in labels] == [decision.by for decision in trace.decisions]
    assert "draw" in [who for _, who in labels]

    reader.press("Step back")
    reader.press("Step back")
    step = model.explain(trace, 4)
    other = next(one for one in step.top(3) if one.id != step.token)
    reader.click(f".candidates tr[data-id='{other.id}'] .token")
    reader.generate()
    following = model.predict([*step.ids, other.id], seed=1).token
    assert reader.line() == spell(model, [*trace.reply.ids[:4], other.id, following])
    assert reader(".forks > .branch").count() == 2
    assert reader.texts(".node.taken small")[4].endswith("you")

    reader.page.wait_for_url("**at=7*")
    copy = visit(reader.page.url).go("loop")
    assert (copy.line(), copy.texts(".node")) == (reader.line(), reader.texts(".node"))
    copy.click(".node:not(.taken)", 1)
    assert copy.line() == spell(model, trace.reply.ids)


def test_why_not_this_one(visit, url, model):
    reader = visit(url).go("loop")
    reader.page.get_by_label("Any other word").fill("spilled")
    reader.press("Ask")
    step, (rival,) = model.predict(COFFEE), model.encode(" spilled")
    assert f"ranks ·spilled number {1 + (step.logits > step.logits[rival]).sum()}," in reader.text(".why .verdict")
    why = model.why(COFFEE, step.token, rival)
    largest = [part.value for part in why.top(7)]
    reader.shows(".parts li:not(.rounding) .figure", [*largest, why.difference - sum(largest), why.difference])

    reader.page.get_by_label("Any other word").fill("discombobulated")
    reader.press("Ask")
    assert f"That is {len(model.encode(' discombobulated'))} tokens" in reader.text(".why")
    reader.click(".candidates .ask button", 2)
    assert f"ranks {spelled(step.top(4)[3].text)} number 4" in reader.text(".why .verdict")


def test_the_cache_changes_the_work_and_not_the_tokens(visit, url, model):
    reader = visit(url).go("cache")
    reader.page.wait_for_selector(".timing")
    tokens = spell(model, model.generate(COFFEE, max_tokens=8).ids)
    assert reader.texts(".timing.on .token") == reader.texts(".timing.off .token") == tokens
    reader.shows(".timing.on .positions", [7] + [1] * 7)
    reader.shows(".timing.off .positions", range(7, 15))
    assert all(float(text.replace(",", "")) > 0 for text in reader.texts(".timing .time"))
    assert "The tokens are the same either way." in reader.text(".timings .verdict")
