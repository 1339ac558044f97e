import pytest
from support.explorer import Reader, served

import nextoken
from bench.browser import chromium


@pytest.fixture(scope="module")
def browser():
    """Not for the session: while Playwright runs, its event loop is in the way of other tests' own."""
    with chromium() as started:
        yield started


@pytest.fixture
def visit(browser):
    """Opens the page. The test fails on a console error, or on a request to anywhere else."""
    readers = []

    def open_page(address, context=None, **fields):
        options = {"viewport": {"width": 1280, "height": 800}, "locale": "en-US", "reduced_motion": "reduce"}
        tabs = browser.new_context(**options | (context or {}))
        tabs.set_default_timeout(90_000)
        readers.append(Reader(tabs, address, **fields))
        return readers[-1]

    yield open_page
    for tabs in browser.contexts:
        tabs.close()
    assert not [problem for reader in readers for problem in reader.problems]


@pytest.fixture(scope="session")
def toy():
    return nextoken.load("toy")


@pytest.fixture(scope="module")
def toy_url(toy):
    with served(toy) as address:
        yield address


@pytest.fixture(params=["en", "es"])
def language(request):
    return request.param
