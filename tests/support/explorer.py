"""The explorer in a real browser, as a reader sees it."""

import re
import threading
from contextlib import contextmanager
from decimal import Decimal
from urllib.parse import urlencode

import numpy as np
import uvicorn

from nextoken.explorer.app import create_app
from nextoken.server import listen

COFFEE = "I made coffee this morning and completely"

_FRESH = """(selector) => {
  const first = document.querySelector(selector);
  return first ? !first.closest("[aria-busy=true]") : !document.querySelector("[aria-busy=true]");
}"""


@contextmanager
def served(model, port=0):
    """In this process, so that a test can ask the same model what the page should show."""
    with listen.bind("127.0.0.1", port) as listener:
        server = uvicorn.Server(uvicorn.Config(create_app(model), log_level="warning", ws="none"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield listen.url(listener) + "/"
        finally:
            server.should_exit = True
            thread.join()


def spelled(text):
    """A token as the page writes it."""
    return text.replace(" ", "·").replace("\n", "↵").replace("\t", "⇥")


class Reader:
    """One tab. `problems` collects console errors, exceptions, and requests that leave the page's own address."""

    def __init__(self, context, address, **fields):
        self.page, self.problems = context.new_page(), []
        own = (address.partition("#")[0], "data:", "blob:")
        self.page.on("console", lambda m: m.type in ("error", "warning") and self.problems.append(m.text))
        self.page.on("pageerror", lambda error: self.problems.append(str(error)))
        self.page.on("request", lambda r: r.url.startswith(own) or self.problems.append(f"requested {r.url}"))
        self.page.goto(address + (f"#{urlencode(fields, doseq=True)}" if fields else ""))
        self.stage = "opening"
        self.settle()

    def __call__(self, selector):
        return self.page.locator(selector)

    def settle(self):
        """Until the stage in sight is up to date."""
        self.page.wait_for_selector(f"#page:has(.dock[aria-busy=false]) #{self.stage}[aria-busy=false]")

    def rest(self):
        """Until every stage is."""
        self.page.wait_for_selector("[aria-busy=true]", state="detached")

    def go(self, stage):
        self.stage = stage
        self(f"#{stage}").evaluate("node => node.scrollIntoView()")
        self.settle()
        return self

    def click(self, selector, index=0):
        self(selector).nth(index).click()
        self.settle()

    def press(self, name):
        self.page.get_by_role("button", name=name, exact=True).click()
        self.settle()

    def slide(self, name, value):
        self(f"input[name={name}]").fill(str(value))
        self.settle()

    def generate(self, count=1):
        self(".primary").evaluate("(button, count) => { while (count--) button.click(); }", count)
        self.settle()

    def texts(self, selector):
        """Once they are up to date: a stage that is out of sight is redrawn late."""
        self.page.wait_for_function(_FRESH, arg=selector, polling=20)
        return self(selector).all_text_contents()

    def text(self, selector):
        (only,) = self.texts(selector)
        return only

    def tip(self, selector, index=0, **where):
        self(selector).nth(index).scroll_into_view_if_needed()
        self.page.evaluate("() => new Promise(requestAnimationFrame)")  # scrolling hides a tooltip
        self(selector).nth(index).hover(**where)
        return self.text("#tip")

    def shows(self, selector, expected):
        assert_shown(self.texts(selector), expected)

    def link(self):
        """The address, once the page has had time to write it."""
        self.settle()
        self.page.evaluate("async () => (await import('/url.js')).writeUrl()")
        return self.page.evaluate("location.href")

    def follow(self, link):
        """Open a link in this tab, as if it were pasted into the address bar."""
        self.page.goto("about:blank")
        self.page.goto(link)
        self.settle()

    def save(self, path):
        with self.page.expect_download() as download:
            self(".save").click()
        download.value.save_as(path)
        return path.as_uri()

    def line(self):
        """The generated tokens that lead to the step on show."""
        return self.texts(".node.taken .spelling")


def figure(text):
    """A number as the page writes it in either language, if it has decimals."""
    return Decimal(re.sub(r"[.,](?=.*[.,])", "", text.strip()).replace(",", ".").replace("−", "-"))


def calculated(line):
    """A printed line's result, once a decimal calculator agrees: wholly after =, and to its places after ≈."""
    left, sign, right = re.split(" ([=≈]) ", line.rpartition(": ")[2].strip())
    left = re.sub(r"√(\d+)", r"√(\1)", left)
    left = re.sub(r"\d[\d.,]*", lambda number: f"D('{figure(number[0])}')", left)
    code = left.translate(str.maketrans({"×": "*", "÷": "/", "−": "-", "²": "**2", "√": "D.sqrt"}))
    value, shown = eval(code, {"D": Decimal}), figure(right)
    assert abs(value - shown) <= (0 if sign == "=" else Decimal(5).scaleb(shown.as_tuple().exponent - 1)), line
    return float(shown)


def assert_shown(texts, expected):
    """The last number of each text is its expected value, to the places shown. A percentage is a share."""
    assert len(texts) == np.size(expected), texts
    for text, value in zip(texts, np.ravel(expected), strict=True):
        bound, digits, places, percent = re.findall(r"([<>]?)([−+]?\d[\d,]*(\.\d+)?)(%?)", text)[-1]
        shown = float(digits.replace("−", "-").replace(",", ""))
        unit, value = 10.0 ** -max(len(places) - 1, 0), float(value) * (100 if percent else 1)
        assert abs(shown - value) <= unit * (1 if bound else 0.53), f"the page shows {text!r} for {value}"
