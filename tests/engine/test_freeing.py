"""A dropped model's memory goes back at once, with no wait for the garbage collector."""

import gc
import weakref
from contextlib import suppress

import pytest
from support.synthetic import ids, load

from nextoken import NextokenError, steer

HOOK = "blocks.0.hook_resid_post"
TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}"


def fail(value, positions):
    raise NextokenError("no")


def run_and_fail(model):
    with suppress(NextokenError):
        model.generate_many([ids(5), ids(6)], patches={HOOK: fail})


USES = {
    "nothing": lambda model: None,
    "generate": lambda model: model.generate(ids(70), max_tokens=20),
    "warm": lambda model: (model.warm(), model.generate(ids(70), max_tokens=20))[1],
    "chat": lambda model: model.chat("w1 w2", max_tokens=5),
    "regex": lambda model: model.generate(ids(5), regex="( w[0-9]){3}"),
    "an unfinished stream": lambda model: next(model.stream(ids(5))),
    "predict": lambda model: model.predict(ids(5)),
    "score": lambda model: model.score(ids(5)),
    "trace": lambda model: model.trace(ids(5), max_tokens=3, patches={HOOK: steer([1.0] * 100)}),
    "lens": lambda model: model.lens(ids(5)),
    "why": lambda model: model.why(ids(5)),
    "sweep": lambda model: model.sweep(ids(5), ids(5, 1), 3),
    "compare": lambda model: model.compare(ids(5), {}, {"temperature": 1}, max_tokens=3),
    "neighbours": lambda model: model.neighbours(3),
    "a failure": run_and_fail,
}


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("name", ["rotary", "learned"])
def test_del_frees_the_weights_and_the_cache(no_collector, name, use):
    model = load(name, chat_template=TEMPLATE)
    result = USES[use](model)  # what a call returns does not hold the model
    backend = model.engine.backend
    held = [weakref.ref(part) for part in (backend, backend.store.memory.base, backend.cache)]
    del model, backend
    assert [part() is None for part in held] == [True] * 3, result
