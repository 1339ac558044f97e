"""All text can be read and reached: at every width, in both languages, by touch and by keyboard."""

from pathlib import Path

import pytest
from playwright.sync_api import expect
from support.explorer import served

import nextoken

UNREADABLE = Path(__file__).with_name("unreadable.js").read_text().partition("\n")[2]
WIDTHS = (320, 390, 600, 768, 1000, 1280, 1920)
PHONE = {"viewport": {"width": 320, "height": 640}, "has_touch": True, "is_mobile": True}
PATIENT = {"timeout": 60_000}
DUTIES = "I have a lot of responsibilities. I have a lot of"
CROWDED = "\n".join(" ".join(f"{'longest_of_all' * (n % 2)}{n}" for n in range(k, k + 12)) for k in (0, 12))


@pytest.fixture(scope="module")
def gpt2_url():
    """Its logits are near -100, and its tokens are long."""
    with served(nextoken.load("openai-community/gpt2", speculate=False)) as address:
        yield address


def faults(reader):
    reader.go("cache").page.wait_for_selector(".timing")
    reader("details").evaluate_all("all => all.forEach((one) => { one.open = true; })")
    found = {}
    for language in ("ES", "EN"):
        reader.press(language)
        reader.rest()
        for width in WIDTHS:
            reader.page.set_viewport_size({"width": width, "height": 800})
            found |= dict.fromkeys(reader.page.evaluate(UNREADABLE), (language, width))
    return found


def test_no_text_overprints_or_is_cut_on_the_toy(visit, toy_url):
    lessons = {"sentences": CROWDED, "train": "0.3_3", "question": "Explain RAG", "note": "RAG is", "asked": 1}
    reader = visit(toy_url, text="Explain RAG is a retrieval method a", set="1_0.8_3_0.9_1.3_1_1x0", head=0, **lessons)
    reader.generate(3)
    assert faults(reader) == {}
    assert (reader(".name").count(), reader(".clue").count()) == (24, 2)
    reader("h1").evaluate("node => { node.style.marginBottom = '-1em'; }")
    assert reader.page.evaluate(UNREADABLE)


def test_no_text_overprints_or_is_cut_on_gpt2(visit, gpt2_url):
    reader = visit(gpt2_url, text=DUTIES, set="1_0.8_3_0.9_1.1_1", head=0, word="responsibilities")
    assert faults(reader) == {}
    assert "−" in reader.text(".parts .sum")
    reader.page.set_viewport_size({"width": 320, "height": 640})
    assert reader.tip(".map .rows > span", 5) == "·responsibilities"


def test_every_character_shows_as_what_it_is(visit, gpt2_url):
    reader = visit(gpt2_url, text="a\xa0b \u2764\ufe0f 🎉 السلام علي").go("prompt")
    assert {r"\u{a0}", r"\u{fe0f}"} <= set(reader.texts(".chip .spelling"))
    assert reader.text(".sentence .given") == "a\xa0b \u2764\ufe0f 🎉 السلام علي"
    token, share = (reader(f".next {part}").bounding_box() for part in ("bdi", "small"))
    assert token["x"] + token["width"] <= share["x"]


def test_a_base_models_example_plays_to_the_end_of_its_sentence(visit, gpt2_url):
    reader = visit(gpt2_url).go("loop")
    reader.page.keyboard.press("P")
    expect(reader(".stop-reason")).to_contain_text("The sentence is finished", **PATIENT)
    expect(reader(".dock .play")).to_be_enabled()
    assert "".join(reader.line()) == "·forgot·to·take·a·nap."


def test_a_phone_is_used_by_touch(visit, toy_url):
    reader = visit(toy_url, PHONE, lang="es")
    reader.rest()
    for picture, said in ((".plot canvas", "RAG"), (".curve", "la pérdida media es")):
        reader(picture).evaluate("node => node.scrollIntoView({block: 'center'})")
        reader.rest()
        reader(picture).tap(position={"x": 9, "y": reader(picture).bounding_box()["height"] - 9})
        expect(reader("#tip")).to_be_visible()
        assert said in reader.text("#tip")
    sizes = reader("#page :is(button, input, summary):visible").evaluate_all(
        "all => all.map((one) => Math.min(one.offsetWidth, one.offsetHeight))"
    )
    assert min(sizes) >= 36
    reader(".menu").tap()
    for control in (".save", ".station:last-child"):
        expect(reader(control)).to_be_in_viewport(ratio=1)
    reader(".station").nth(4).tap()
    expect(reader("#choice h2")).to_be_in_viewport()
    expect(reader(".save")).not_to_be_in_viewport()


@pytest.mark.parametrize(("width", "key"), [(1280, "Shift+Tab"), (390, "Tab")])
def test_the_focus_is_never_under_the_bar_or_lost(visit, toy_url, width, key):
    reader = visit(toy_url, {"viewport": {"width": width, "height": 500}}, set="0_1_0_1_1_1_1x0")
    reader.rest()
    reader.page.keyboard.press("5")
    on_top = """() => {
      const { left, right, top, bottom } = document.activeElement.getBoundingClientRect();
      return [top + 1, bottom - 1].every((y) => !document.elementFromPoint((left + right) / 2, y).closest(".dock"));
    }"""
    for _ in range(12):
        reader.page.keyboard.press(key)
        assert reader.page.evaluate(on_top)
    reader(".moved button").press("Enter")  # which removes it
    expect(reader(".card.heads")).to_be_focused()
    reader.generate()
    reader(".back").press("Enter")  # which disables it
    expect(reader(".dock")).to_be_focused()


def test_a_click_takes_one_token_pauses_play_and_keeps_it_in_view(visit, toy_url):
    reader = visit(toy_url, {"viewport": {"width": 390, "height": 900}}).go("loop")
    reader(".story .offers .token.chosen").dblclick(delay=100)
    reader.settle()
    assert len(reader.line()) == 1
    reader.generate(6)
    reader.click(".node", 5)
    reader.click(".story .offers .token:not(.chosen):not(:has-text('eos'))")
    reader.generate(2)
    box = reader(".node[aria-current]").bounding_box()
    assert 0 < box["x"] < 390 - box["width"]

    for token in (".node", ".story .offers .token"):
        reader.click(".node", 0)
        reader(".dock .play").click()
        reader(token).first.dispatch_event("click")
        assert reader(".dock .pause").count() == 0
