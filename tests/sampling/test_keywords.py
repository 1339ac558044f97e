"""The options as a user's editor, type checker and interpreter see them."""

import inspect
import re
import subprocess
import sys
from dataclasses import fields
from pathlib import Path
from typing import get_type_hints

import pytest

import nextoken
from nextoken.cli.options.sampling import SamplingOptions
from nextoken.engine.builder import RequestMaker
from nextoken.engine.keywords import ChatKeywords
from nextoken.explorer.questions import Choosing
from nextoken.sampling.settings import NUMBERS, OPTIONS, SamplingKeywords
from nextoken.server.dialects.openai_fields import Fields

SCRIPT = """\
import nextoken

model = nextoken.load("toy", context=8, cache_bytes="1GB")
text: str = model.generate("a", max_tokens=3, temperature=1, stop=["b"], logit_bias={1: 2}).text
model.chat("a", template_arguments={"x": 1}, tools=[{"name": "f"}], tool_choice="required", seed=None)
model.predict("a", top_k=3, patches={"hook_z": nextoken.zero_head(0)})
model.trace("a", max_tokens=2, sample=True, stop="b")
model.compare("a", {}, {"temperature": 2}, max_tokens=4)
nextoken.load("toy", temperature=1)  # wrong
model.generate("a", temprature=1)  # wrong
model.generate("a", max_tokens="3")  # wrong
model.generate("a", tools=[])  # wrong
model.stream("a", top_k=0.5)  # wrong
model.generate_many(["a"], stops="b")  # wrong
model.chat("a", max_new_tokens=3)  # wrong
model.stream_chat("a", regex=3)  # wrong
model.predict("a", max_tokens=3)  # wrong
model.trace("a", sede=1)  # wrong
model.compare("a", {"top_q": 1})  # wrong
"""


def test_mypy_refuses_each_wrong_option_and_no_right_one(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    # Following every import would take a minute, so mypy reads only the files that the signatures are in.
    names = "__init__.py", "loading.py", "model.py", "engine/keywords.py", "sampling/settings.py"
    files = [Path(nextoken.__file__).parent / name for name in names]
    command = [sys.executable, "-m", "mypy", "--follow-imports=skip", "--no-site-packages", script, *files]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    refused = set(map(int, re.findall(r"script\.py:(\d+): error", run.stdout)))
    assert refused == {at for at, line in enumerate(SCRIPT.splitlines(), 1) if line.endswith("# wrong")}, run.stdout


def test_the_typed_keywords_are_the_ones_that_are_taken():
    typed = get_type_hints(SamplingKeywords)
    assert tuple(typed) == OPTIONS
    assert all(typed[name] == number.kind | None for name, number in NUMBERS.items())
    methods = RequestMaker.chat, RequestMaker._request
    parameters = [each for method in methods for each in inspect.signature(method).parameters.values()]
    named = {each.name for each in parameters if each.kind == each.KEYWORD_ONLY}
    assert set(ChatKeywords.__annotations__) == named - {"fallback"} | set(OPTIONS)  # that one is for the server


def test_every_way_in_has_every_sampling_option():
    assert {each.name for each in fields(SamplingOptions)} == set(Choosing.model_fields) == set(OPTIONS)
    assert set(OPTIONS) - set(Fields.check({}).options()) == {"sample"}


@pytest.mark.parametrize(("typed", "meant"), [("max_token", "max_tokens"), ("topk", "top_k"), ("regexp", "regex")])
def test_a_misspelt_option_is_still_explained_at_run_time(typed, meant):
    with pytest.raises(nextoken.OptionError, match=f"Did you mean {meant}"):
        nextoken.load("toy", backend="reference").generate("a", **{typed: 1})


@pytest.mark.parametrize("template", ["chatml", 3, "{% if %}"])
def test_a_bad_template_is_refused_before_the_model_is_looked_for(template, tmp_path):
    with pytest.raises(nextoken.OptionError, match=r"chat[ _]template"):
        nextoken.load(tmp_path / "absent", chat_template=template)
