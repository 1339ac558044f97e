"""Time the explorer as its reader meets it, in Chromium: opening, a slider, a step, training, and its size."""

import argparse
import time
from statistics import median
from urllib.parse import urlencode

from playwright.sync_api import Browser, Page

from bench.browser import chromium, explorer
from bench.stats import figure, markdown_table
from nextoken.checkpoint import open_checkpoint
from nextoken.model import DEFAULT_MODEL

TEXT = (
    "The lighthouse keeper climbed the stairs each evening, trimmed the wick, and wrote the weather in his log. "
    "Ships passed far out in the dark, and none of their crews knew his name. In the winter of the great storm "
)
STAGES = {"opening": "the overview", "blocks": "attention and heads", "choice": "the bars", "loop": "the tree"}

# From an action to the frame that shows it: until nothing in sight is out of date, and then until that is painted.
TIMED = """async ([selector, value]) => {
  const seen = (node) => node.getBoundingClientRect().bottom > 100 && node.getBoundingClientRect().top < innerHeight;
  const parts = [document.querySelector(".dock"), ...[...document.querySelectorAll("section")].filter(seen)];
  const control = document.querySelector(selector);
  const began = performance.now();
  const done = new Promise((resolve) => {
    const watcher = new MutationObserver(() => {
      if (parts.every((part) => part.ariaBusy === "false")) resolve(watcher.disconnect());
    });
    for (const part of parts) watcher.observe(part, { attributeFilter: ["aria-busy"] });
  });
  if (value === null) control.click();
  else Object.assign(control, { value }).dispatchEvent(new Event("input"));
  await done;
  await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
  return performance.now() - began;
}"""
USABLE = "document.querySelector('.candidates') && document.querySelector('.overview .lane')"
ASSETS = """[...performance.getEntriesByType("navigation"), ...performance.getEntriesByType("resource")]
  .filter((entry) => !entry.name.includes("/api/")).reduce((sum, entry) => sum + entry.decodedBodySize, 0)"""


def new_page(browser: Browser) -> Page:
    return browser.new_page(viewport={"width": 1440, "height": 900})


def opening(browser: Browser, arguments: list[str]) -> tuple[float, int]:
    """Milliseconds from the command to the first prediction on the page, in an open browser; and the files' bytes."""
    with new_page(browser) as page:
        began = time.perf_counter()
        with explorer(*arguments) as address:
            page.goto(address, wait_until="commit")
            page.wait_for_function(f"() => {USABLE}")
            return 1000 * (time.perf_counter() - began), page.evaluate(ASSETS)


def settle(page: Page, stage: str) -> None:
    page.locator(f"#{stage}").evaluate("node => node.scrollIntoView()")
    page.wait_for_selector(".candidates")
    page.wait_for_selector("[aria-busy=true]", state="detached")


def interactions(page: Page, rounds: int) -> dict[str, list[float]]:
    settle(page, "choice")
    moves = [("temperature", 0.5 + 0.05 * n) for n in range(rounds)] + [("top_k", 10 + n) for n in range(rounds)]
    moves += [("top_p", 0.6 + 0.01 * n) for n in range(rounds)]
    moves += [("repetition_penalty", 1.2 + 0.01 * n) for n in range(rounds)]
    times = {"a slider": [page.evaluate(TIMED, [f"[name={name}]", f"{value:.2f}"]) for name, value in moves]}
    page.get_by_role("button", name="Greedy").click()
    for stage, sight in STAGES.items():
        settle(page, stage)
        times[f"a step, with {sight} in sight"] = [page.evaluate(TIMED, [".primary", None]) for _ in range(rounds)]
    settle(page, "training")
    times["a training step"] = [page.evaluate(TIMED, ["#training .train", None]) for _ in range(rounds)]
    return times


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.explorer", description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--precision", default="exact")
    parser.add_argument("--tokens", type=int, default=500, help="length of the prompt")
    parser.add_argument("--rounds", type=int, default=10, help="moves of each slider, and steps at each stage")
    parser.add_argument("--starts", type=int, default=3, help="timed starts, after one that fills the disk cache")
    options = parser.parse_args()
    arguments = ["--model", options.model, "--precision", options.precision]
    tokenizer = open_checkpoint(options.model).tokenizer
    text = tokenizer.decode(tokenizer.encode(TEXT * (1 + options.tokens // 20))[: options.tokens])

    with chromium() as browser:
        starts = [opening(browser, arguments) for _ in range(1 + options.starts)]
        with explorer(*arguments) as address, new_page(browser) as page:
            page.goto(f"{address}#{urlencode({'text': text})}")
            times = interactions(page, options.rounds)
    times = {"from the command to a usable page": [ms for ms, _ in starts[1:] or starts]} | times
    rows = [[name, figure(median(ms)), figure(max(ms)), str(len(ms))] for name, ms in times.items()]
    print(markdown_table(["ms", "median", "slowest", "count"], rows))
    print(f"\nThe prompt has {len(tokenizer.encode(text))} tokens. The page's files take {starts[0][1] / 1000:.0f} kB.")


if __name__ == "__main__":
    main()
