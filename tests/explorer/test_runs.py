"""A run is one record: the same on the page, in its link and in its file, whatever happens to the server."""

from urllib.parse import urlsplit

from playwright.sync_api import expect
from support.explorer import served
from support.tiny import write_tiny

import nextoken

PATIENT = {"timeout": 60_000}
OTHER = ".story .offers .token:not(.chosen)"
SHOWN = ".node, .candidates :is(th, .meter), .weights span, .moved ol, .why .verdict, .embedding h3, .attention output"

# Copied from the address bar of the first release, with the tree that it showed.
FIRST_RELEASE = (
    "#text=Explain+RAG&set=1_0.8_50_0.95_1.1_1_1x0&tree=-1.3.0_0.3.0_0.4.0_2.4.1_3.3.1&with=0_0.8_50_0.95_1.1_1&wit"
    "h=1_0.8_50_0.95_1.1_1_1x0&hand=0.85_-0.42_0.33_1.2_1.2_0.9_0.6_0.3_0.2_-0.5_0.1_-0.8_-0.5_-0.3_0.2_-0.6_0.1_0."
    "7_0.9_0.4_0.4_0.8_0.5_-0.2_0.6_0.3_-0.4_-0.1_1.1_0.7_0.123456_0.6_0.4_-0.2_-0.1_-0.6&at=4&layer=1&head=0"
)
ITS_TREE = ["prompt", "·a47% · model", "·a39% · model", "·retrieval25% · you", "·retrieval22% · draw", "·a42% · model"]


def branched(reader):
    """Two tokens, and beside them one of the reader's own with another after it."""
    reader.go("loop").generate(2)
    reader.click(".node", 0)
    reader.click(OTHER)
    reader.generate()
    return reader


def shown(reader):
    reader.rest()
    return reader.texts(SHOWN), reader("html").get_attribute("data-theme")


def test_page_link_and_file_agree_at_every_node(visit, toy_url, tmp_path, language):
    live = branched(visit(toy_url, lang=language))
    intact = live.texts(".node"), live.click(".node", 0), live.texts(".candidates td.prob")
    live.click(".node", 3)
    live.click(".head-grid button", 2)
    live.click(".theme")
    live.click(".chip", 0)
    live.click(".why .offers .token", 3)
    readers = live, visit(live.link()), visit(live.save(tmp_path / "run.html"), {"offline": True})
    for node in (None, 1, 4, 0):
        for reader in readers if node is not None else ():
            reader.click(".node", node)
        page, link, file = map(shown, readers)
        assert page == link == file
        assert live(".weights span").count()
    assert live.texts(".candidates td.prob") != intact[2]
    for reader in readers:  # the settings that the tokens were chosen with are part of the run too
        reader.click(".other-settings button")
        assert (reader.texts(".node"), reader.texts(".candidates td.prob")) == intact[::2]
    assert shown(live) == shown(readers[2])


def test_a_token_keeps_who_chose_it_and_a_text_keeps_its_tree(visit, toy_url, language):
    reader = visit(toy_url, lang=language).go("loop")
    reader.click(OTHER)
    tree, link = reader.texts(".node"), reader.link()
    reader.click(".node", 0)
    reader.click(".head-grid button", 0)
    reader.go("loop").click(f".story .offers .token:has-text('{tree[1].split(maxsplit=1)[0].rstrip('0123456789%')}')")
    assert reader.texts(".node") == tree
    assert reader.link().split("&with=")[1] == link.split("&with=")[1]

    reader(".editor textarea").press("Control+End")
    reader.page.keyboard.insert_text(" a")
    expect(reader(".node")).to_have_count(1, **PATIENT)
    reader(".editor textarea").press("Control+z")
    expect(reader(".node")).to_have_text(tree, **PATIENT)
    assert len(reader.line()) == 1


def test_an_outage_loses_neither_tree_nor_text(visit, toy, language):
    with served(toy) as address:
        reader = branched(visit(address, lang=language))
        tree = reader.texts(".node")
        reader(".editor textarea").fill("a method")
        reader.page.wait_for_url("**text=a+method*")
        reader.page.reload()  # so that no answer is remembered
        reader.settle()
        reader.rest()
    reader.page.go_back()
    expect(reader(".failure")).to_be_visible(**PATIENT)
    with served(toy, urlsplit(address).port):
        reader.click(".failure button")
        expect(reader(".node")).to_have_text(tree, **PATIENT)
        reader.rest()
    reader(".editor textarea").fill("RAG is")
    expect(reader(".failure")).to_be_visible(**PATIENT)
    reader.page.wait_for_url("**draft=RAG+is*")
    with served(toy, urlsplit(address).port):
        reader.page.reload()
        expect(reader(".chip")).to_have_count(2, **PATIENT)
        assert reader(".editor textarea").input_value() == "RAG is"
        reader.page.go_back()
        expect(reader(".node")).to_have_text(tree, **PATIENT)
        reader.page.close()
    reader.problems[:] = [problem for problem in reader.problems if "net::ERR_" not in problem]


def test_another_model_is_named_and_shows_none_of_the_tokens(visit, toy, tmp_path, language):
    other = nextoken.load(write_tiny(tmp_path / "other", "llama"), backend="reference")
    with served(toy) as address:
        reader = branched(visit(address, lang=language))
        link = reader.link()
        reader.rest()
    downloads = []
    reader.page.on("download", downloads.append)
    with served(other, urlsplit(address).port):
        reader(".save").click()
        expect(reader(".failure")).to_contain_text(": other. ", **PATIENT)
        assert " toy. " in reader.text(".failure")
        assert not downloads

        reader.follow(link)
        assert {"toy", "other,"} <= set(reader.text(".notice").split())
        assert (reader(".node").count(), reader(".editor textarea").input_value()) == (1, "Explain RAG")
        assert reader.link() == link  # so a reload on the right model shows it whole
        reader.page.close()


def test_a_link_that_is_cut_off_says_so(visit, toy_url, language):
    reader = branched(visit(toy_url, {"locale": language}))
    link, tree = reader.link(), reader.texts(".node")
    for field, extra, nodes in (("model=", 9, 1), ("&with=", 12, 1), ("&tree=", 16, 2), ("&end=", 0, 5)):
        reader.follow(link[: link.index(field) + extra])
        assert {"en": "cut off", "es": "cortado"}[language] in reader.text(".notice")
        assert reader.texts(".node") == tree[:nodes]


def test_a_link_of_the_first_release_opens_whole(visit, toy_url):
    reader = visit(toy_url + FIRST_RELEASE).go("loop")
    assert reader.texts(".node") == ITS_TREE
    assert reader(".head-grid [aria-pressed=true]").get_attribute("aria-label") == "Block 1, head 0"
    assert "does not name its model" in reader.text(".notice")
    reader.follow(toy_url + FIRST_RELEASE.partition("&hand=")[0])
    assert "cut off" in reader.text(".notice")
