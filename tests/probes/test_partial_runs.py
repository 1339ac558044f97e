"""A plan's head, roles and output, and requests that start or stop at an activation."""

from dataclasses import replace

import numpy as np
import pytest
from support.probing import assert_near, assert_same, some_ids

import nextoken
from nextoken.engine.stream import replies
from nextoken.graph import ops
from nextoken.graph.edits import Edits

STREAM = "blocks.1.hook_resid_pre"


def output(model, ids, patches=None, **fields):
    kept = []
    request = model.request(ids, max_tokens=0, patches=patches)
    next(replies(model.engine, [replace(request, on_logits=lambda _, rows: kept.append(rows.copy()), **fields)]))
    return np.concatenate(kept)


def test_a_plan_knows_its_head_and_each_operations_block(load, layout):
    model = load(layout)
    plan, shape = model.checkpoint.plan, model.architecture
    assert plan.head.weight == ("embed" if shape.tied else "unembed")
    assert plan.named[plan.output].width == plan.vocabulary == shape.vocabulary
    for op in (*plan.ops, *model.engine.editor.hooks.values()):
        assert op.block == (int(op.name.split(".")[1]) if op.name.startswith("blocks.") else None), op.name
        assert op.role or not isinstance(op, ops.ExpertLinear), op.name


@pytest.mark.parametrize("layout", ["pre", "delta"])
def test_a_request_stops_at_any_value(load, layout, backend):
    model = load(layout, backend)
    ids = some_ids(model, 5)
    trace = model.trace(ids)
    for name, op in model.engine.editor.hooks.items():
        if op.block in (None, 0) and not op.is_grid:
            assert_near(output(model, ids, stop_at=name, logits_from=3), trace[name][3:], name=name)


def test_a_run_in_two_halves_equals_the_whole(any_model):
    ids = some_ids(any_model, 20)
    patches = {STREAM: nextoken.copy_from(any_model.trace(ids, STREAM))}
    assert_same(any_model, output(any_model, [0] * 20, patches, start_at=STREAM), any_model.logits(ids))


def test_nothing_runs_outside_the_start_and_the_stop(model):
    plan = model.engine.editor.prepare(Edits(start_at=STREAM, stop_at="blocks.1.hook_resid_mid"))
    assert plan.head is None
    assert {op.block for op in plan.ops if isinstance(op, ops.Linear)} == {1}


def test_a_request_that_stops_early_leaves_nothing_in_the_prefix_cache(load):
    model, ids = nextoken.load(load.source("pre")), list(range(40))
    output(model, ids, stop_at=STREAM)
    assert model.generate(ids, max_tokens=1).cached_tokens == 0
