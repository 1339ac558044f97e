"""Language, theme, keyboard, small screens, and what happens when something goes wrong."""

import re
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from bench.browser import explorer
from nextoken.explorer.export import files
from nextoken.explorer.questions import PROMPT_CHARACTERS

PATIENT = {"timeout": 60_000}


def test_the_browser_sets_language_and_theme_and_the_reader_changes_them(visit, toy_url):
    reader = visit(toy_url, {"locale": "es-MX", "color_scheme": "dark"})
    assert reader.text("#choice h2") == "5Se elige un token"
    assert reader.text(".candidates tr.chosen .prob") == "46,8\xa0%"
    assert reader("html").get_attribute("data-theme") == "dark"
    reader.press("Cambiar al tema claro")
    reader.press("EN")
    reader.page.wait_for_url("**lang=en&theme=light*")
    reader.page.reload()
    reader.settle()
    assert reader.text("#choice h2") == "5One token is chosen"
    assert [reader("html").get_attribute(name) for name in ("lang", "data-theme")] == ["en", "light"]


def test_both_languages_have_every_message_with_the_same_facts(visit, toy_url):
    page = visit(toy_url).page
    en, es = (page.evaluate("async (code) => (await import(`/words/${code}.js`))[code]", code) for code in ("en", "es"))
    assert en.keys() == es.keys()
    for key in en:
        assert set(re.findall(r"\{(\w+)", en[key])) == set(re.findall(r"\{(\w+)", es[key])), key
    used = {key for source in files().values() for key in re.findall(r'\b(?:t|say)\("([^"]+)"', source)}
    assert len(used) > 80
    assert used <= en.keys()


def test_the_keyboard_is_enough(visit, toy_url):
    reader = visit(toy_url)
    keys = reader.page.keyboard
    for key in ("ArrowRight", "ArrowRight", "ArrowRight", "ArrowLeft"):
        keys.press(key)
    reader.settle()
    assert (len(reader.line()), len(reader.texts(".node small"))) == (2, 3)

    keys.press("3")
    expect(reader("#blocks")).to_be_focused()
    reader.go("blocks")
    for key in ("Tab", "Tab", "Tab", "ArrowRight", "Enter"):
        keys.press(key)
    expect(reader(".head-grid [aria-pressed=true]")).to_have_attribute("aria-label", "Block 1, head 0")
    assert len(reader.line()) == 2

    reader("[name=temperature]").press("ArrowRight")
    expect(reader(".temperature output")).to_have_text("0.85")
    assert len(reader.line()) == 2


@pytest.mark.parametrize("locale", ["en", "es"])
def test_a_phone_needs_no_sideways_scrolling(visit, toy_url, locale):
    reader = visit(toy_url, {"viewport": {"width": 360, "height": 740}, "locale": locale}, set="1_0.8_3_0.9_1.1_1")
    reader.generate(3)
    reader.go("cache").page.wait_for_selector(".timing")
    reader.rest()
    assert reader.page.evaluate("document.documentElement.scrollWidth") == 360
    expect(reader(".primary")).to_be_in_viewport()


def test_a_refused_prompt_is_explained_and_kept(visit, toy_url):
    reader = visit(toy_url)
    reader.generate(2)
    for text, message in (
        ("a " * 2049, "2,049 tokens, and the limit is 2,048"),
        ("a" * (PROMPT_CHARACTERS + 1), "100,001 characters"),
        ("Explain dogs", "“dogs” is not in this model’s vocabulary. Use these words: Explain RAG is"),
        ("", "Type something"),
    ):
        reader(".editor textarea").fill(text)
        expect(reader(".refusal")).to_contain_text(message, **PATIENT)
        assert reader(".editor textarea").input_value() == text
        assert reader(".primary").is_disabled()
    reader(".editor textarea").fill("Explain RAG")
    expect(reader(".refusal")).to_have_count(0)
    assert len(reader.line()) == 2


def test_the_browsers_back_button_restores_a_replaced_tree(visit, toy_url):
    reader = visit(toy_url)
    reader.generate(2)
    reader(".editor textarea").fill("a method is")
    expect(reader(".chip")).to_have_count(3, **PATIENT)
    reader.page.wait_for_url("**text=a+method*")
    reader.page.go_back()
    expect(reader(".node small")).to_have_count(2, **PATIENT)
    assert reader(".editor textarea").input_value() == "Explain RAG"


def test_a_damaged_address_falls_back(visit, toy_url):
    junk = {"set": "1_-1_x", "tree": "-1.3.0_5.1.0", "with": "0_1_1_1_1_1", "at": 7, "layer": 3, "hand": "1_2"}
    reader = visit(toy_url, **junk, token=99, rival=7, lang="xx", chat=1).go("loop")
    assert reader.texts(".node .spelling") == ["·a"]
    assert "cut off or damaged" in reader.text(".notice")


def test_a_stopped_server_is_reported_and_nothing_is_lost(visit):
    with explorer("-m", "toy") as address:
        reader = visit(address)
        reader.generate()
        reader.rest()
    assert not reader.problems
    reader(".editor textarea").fill("Explain RAG is")
    expect(reader(".failure")).to_contain_text("The server does not answer", **PATIENT)
    assert reader(".editor textarea").input_value() == "Explain RAG is"
    assert len(reader.line()) == 1

    with explorer("-m", "toy", port=urlsplit(address).port):
        reader.press("Try again")
        expect(reader(".failure")).to_have_count(0)
        assert reader.texts(".chip .id") == ["0", "1", "2"]
        assert all("net::ERR_" in problem for problem in reader.problems), reader.problems
        reader.page.close()
    reader.problems.clear()
