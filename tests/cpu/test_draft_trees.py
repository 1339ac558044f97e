"""A draft tree gives each token the very logits that plain decoding of its branch would, and so does a draft model."""

import numpy as np
import pytest
from support.rig import assert_near, assert_same_bits
from support.synthetic import ids, load, segment

import nextoken
from nextoken.errors import OptionError, PromptError
from nextoken.graph.edits import Edits

PAGES = [5, 2, 7, 0, 3, 1]


def step(model, *segments):
    outputs = model.engine.backend.step(model.engine.editor.prepare(Edits()), segments)
    return [output.logits.copy() for output in outputs]


def branch(parents, node):
    return [*branch(parents, parents[node - 1]), node] if node else [0]


def spoil(arrays):
    arrays["embed"][0] = np.nan


@pytest.mark.parametrize("options", [{"precision": "exact"}, {"precision": "q8"}, {"backend": "reference"}], ids=str)
@pytest.mark.parametrize("name", ["rotary", "learned"])  # with a window of 70, and with learned positions
def test_every_node_of_a_random_tree(name, options):
    model, plain, random = load(name, threads=2, **options), load(name, **options), np.random.default_rng(0)
    same = (lambda a, b: assert_near(a, b, 1e-5)) if "backend" in options else assert_same_bits
    for start in (0, 3, 57, 63, 120, 133, 240, 251, 256, 310):
        count, prompt = model.engine.backend.tree_room(start), ids(start, seed=start)
        tokens, parents = ids(count, seed=start + 1), [int(random.integers(node)) for node in range(1, count)]
        if prompt:
            step(model, segment(prompt, 0, PAGES))
        tree = segment(tokens, start, PAGES, count, parents=parents)
        logits, _ = step(model, tree, segment(ids(20), 0, [4]))
        for node in (node for node in range(count) if node not in parents):
            path = branch(parents, node)
            same(logits[path], plain.logits(prompt + [tokens[at] for at in path])[start:])

        for depth, node in enumerate(path):  # the last branch stands
            model.engine.backend.move_kv(tree, start + node, start + depth)
        (after,) = step(model, segment([9], start + len(path), PAGES))
        same(after, plain.logits([*prompt, *(tokens[at] for at in path), 9])[-1:])


@pytest.mark.parametrize("precision", ["exact", "q8"])
def test_a_nan_stays_in_its_own_branch(precision):
    model = load(precision=precision, change=spoil)
    (logits,) = step(model, segment([4, 0, 5, 6, 7], 0, PAGES, 5, parents=[0, 0, 1, 2]))
    assert np.isnan(logits[[1, 3]]).all()
    assert_same_bits(logits[[0, 2, 4]], model.logits([4, 5, 7]))


@pytest.mark.parametrize(("start", "parents"), [(0, [0, 2]), (0, [-1, 0]), (0, [0]), (254, [0, 0])])
def test_a_bad_tree_is_refused(start, parents):
    with pytest.raises(PromptError, match="draft tree"):
        step(load(), segment([1, 2, 3], start, PAGES, parents=parents))


@pytest.fixture(scope="module")
def smol():
    return nextoken.load(precision="q8", speculate=False)


@pytest.mark.parametrize("draft", [None, "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_real_reply_is_unchanged(smol, draft):
    model = nextoken.load(precision="q8", draft=draft)
    model.warm()
    for options in ({}, {"seed": 1}):
        reply = model.chat("How do I make tea?", max_tokens=40, **options)
        assert reply == smol.chat("How do I make tea?", max_tokens=40, **options)
        assert reply.drafted_tokens > 0 or options
    assert bool(model.info()["draft_bytes"]) == bool(draft)


def test_a_draft_model_with_another_vocabulary_is_refused():
    with pytest.raises(OptionError, match=r"49,152 tokens\. toy has 7, and they first differ at id 0"):
        nextoken.load(draft="toy")
    with pytest.raises(OptionError, match="speculate turns off"):
        nextoken.load("toy", draft="toy", speculate=False)
    with pytest.raises(OptionError, match="reference back end takes no draft model"):
        nextoken.load("toy", draft="toy", backend="reference")
