"""Native code checks no bounds, so nothing wrong may reach it; and what a user got wrong is a NextokenError."""

import contextlib
import inspect

import numpy as np
import pytest
from support.rig import assert_same_bits
from support.synthetic import VOCABULARY, ids, load, segment

import nextoken
from nextoken import NextokenError, OptionError, PromptError
from nextoken.graph.edits import Edits

ODD = [None, True, -1, 0, 2**70, 1.5, np.nan, "", "w1", "\ud800", b"w1", [], [[]], [None], [-1], [2**70], {}, {1: 2}]
ODD += [object(), lambda *_: None, np.zeros((2, 2)), np.array(3), np.array([1.5]), np.array([1, 2])]


@pytest.fixture(scope="module")
def model():
    return load(context=200, cache_bytes=1 << 20)


@pytest.mark.parametrize(
    "bad",
    [
        segment([], 0, [0], 0),
        segment([-1], 0, [0]),
        segment([1, VOCABULARY], 0, [0]),
        segment([1], -1, [0]),
        segment([1] * 70, -3, [0, 1]),
        segment([1], 200, [0, 1, 2, 3]),
        segment([1], 2**70, [0]),
        segment([1], 0, []),
        segment([1, 2], 63, [0]),
        segment([1], 0, [-1]),
        segment([1], 64, [0, 10**6]),
        segment([1], 64, [10**6, 0]),
        segment([1], 0, [0], 2),
        segment([1], 0, [0], -1),
    ],
    ids=lambda segment: f"{segment.ids[:2]} at {segment.start} in {segment.blocks[0]} for {segment.outputs}",
)
def test_a_bad_segment_is_refused(bad):
    model, good = load("learned", context=200, cache_bytes=1 << 20), segment(ids(3), 0, [4], 3)
    backend, plan = model.engine.backend, model.engine.editor.prepare(Edits())
    with pytest.raises(PromptError):
        backend.step(plan, [good, bad])
    assert_same_bits(backend.step(plan, [good])[0].logits.copy(), model.logits(ids(3)))


def test_the_last_id_position_and_page_are_usable():
    model = load("learned", cache_bytes=2 << 20)
    backend, plan, prompt = model.engine.backend, model.engine.editor.prepare(Edits()), [VOCABULARY - 1] * 1024
    (output,) = backend.step(
        plan, [segment(prompt, 0, range(backend.layout.blocks[0].number - 16, backend.layout.blocks[0].number))]
    )
    assert_same_bits(output.logits.copy(), model.logits(prompt)[-1:])
    assert backend.step(plan, []) == []


def test_nan_in_a_weight_is_an_error_and_not_a_token(precision):
    def spoil(arrays):
        arrays["blocks.0.mlp.down"][3, 5] = np.nan

    with pytest.raises(NextokenError, match=r"NaN|finite"):
        load(change=spoil, precision=precision).generate(ids(5))


def test_an_unknown_instruction_set(monkeypatch):
    monkeypatch.setenv("NEXTOKEN_ISA", "mmx")
    with pytest.raises(OptionError, match=r"'mmx'.*plain"):
        load()


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("precision", "q3"),
        ("backend", "tpu"),
        ("threads", 0),
        ("threads", 1.5),
        ("threads", True),
        ("context", 4096),
        ("cache_bytes", "lots"),
        ("chat_template", 5),
        ("progress", True),
        ("speculate", "false"),
        ("temperature", 0.5),
    ],
)
def test_a_bad_option_to_load_is_named(option, value):
    with pytest.raises(OptionError, match=option):
        nextoken.load("toy", **{option: value})


def escapes(call):
    """The odd values that make `call` raise anything but a NextokenError."""
    found = []
    for value in ODD:
        try:
            with contextlib.suppress(NextokenError):
                call(value)
        except Exception as error:
            found.append(f"{value!r}: {error!r}")
    return found


@pytest.mark.parametrize("option", [*inspect.signature(nextoken.load).parameters][1:])
def test_any_value_for_an_option_of_load(option):
    assert escapes(lambda value: nextoken.load("toy", **{option: value}).generate("Explain", max_tokens=1)) == []


@pytest.mark.parametrize(
    "method", ["encode", "decode", "logits", "score", "predict", "generate", "generate_many", "chat", "chat_prompt"]
)
def test_any_value_for_a_prompt(method):
    model = load(context=8, chat_template="{% for message in messages %}{{ message.content }} {% endfor %}")
    assert escapes(getattr(model, method)) == []
    assert model.generate("w1") == load(context=8, chat_template="{{ 1 }}").generate("w1")


@pytest.mark.parametrize(
    "option",
    [
        "max_tokens",
        "stop",
        "cache",
        "ignore_end",
        "patches",
        "temperature",
        "top_k",
        "top_p",
        "min_p",
        "seed",
        "sample",
        "repetition_penalty",
    ],
)
def test_any_value_for_an_option_of_generate(model, option):
    assert escapes(lambda value: model.generate(ids(197), **{option: value})) == []
    assert not model.engine.busy


def test_any_value_from_a_patch(model):
    assert escapes(lambda value: model.predict(ids(2), patches={"hook_embed": lambda *_: value})) == []


def test_a_dropped_or_closed_stream_leaves_no_work(model):
    for use in (lambda stream: None, next, nextoken.Stream.start):
        stream = model.stream(ids(5))
        use(stream)
        del stream
        assert not model.engine.busy

        with model.stream(ids(5)) as stream:
            use(stream)
        assert (list(stream), model.engine.busy) == ([], False)
        with pytest.raises(NextokenError, match="closed"):
            _ = stream.reply
