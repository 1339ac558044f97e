"""Looking inside over many prompts: streams of traces, their shards, means, and probes over lists."""

import gc
import json
import tracemalloc
from itertools import count, islice

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.cli import run_cli
from support.probing import assert_near, assert_same, some_ids

import nextoken
from nextoken import copy_from, mean_of, steer, zero_head
from nextoken.graph import ops

STREAM, Z, PATTERN = "blocks.1.hook_resid_pre", "blocks.0.attn.hook_z", "blocks.0.attn.hook_pattern"


@pytest.fixture
def steps(model, monkeypatch):
    """The plan and the segments' lengths of each step."""
    seen, step = [], model.engine.backend.step

    def watched(plan, segments):
        seen.append((plan, [len(segment.ids) for segment in segments]))
        return step(plan, segments)

    monkeypatch.setattr(model.engine.backend, "step", watched)
    return seen


def mixed(model, lengths=(5, 70, 1, 33)):
    return [some_ids(model, length, length) for length in lengths]


@pytest.mark.parametrize("start", [0, -1])
def test_each_is_the_trace_that_it_would_be_alone(load, layout, start):
    model = load(layout)
    prompts, taps = mixed(model), [name for name in model.hooks if name.startswith("blocks.0.")][:-3]
    for logits in ("last", None):
        for prompt, trace in zip(prompts, model.trace_many(prompts, taps, start=start, logits=logits), strict=True):
            alone = model.trace(prompt, taps, start=start, cache=False)
            assert trace.ids == prompt
            np.testing.assert_array_equal(trace.logits, alone.logits[-1:] if logits else alone.logits[:0])
            for name in taps:
                np.testing.assert_array_equal(trace[name], alone[name], name)


def test_prompts_share_steps_that_stop_after_the_last_tap(model, steps):
    traces = list(model.trace_many(mixed(model), STREAM, {Z: zero_head(1, positions=-1)}, logits=None))
    ((plan, lengths),) = steps
    assert sorted(lengths) == [1, 5, 33, 70]
    assert {op.block for op in plan.ops if isinstance(op, ops.Linear)} == {0}
    assert_same(model, traces[1][STREAM], model.trace(traces[1].ids, STREAM, {Z: zero_head(1, positions=-1)})[STREAM])
    for use in (model.why, model.explain):
        with pytest.raises(nextoken.OptionError, match="logits=None"):
            use(traces[0])


def test_an_endless_stream_stays_in_its_limit_and_can_be_dropped(load):
    model = load("pre")
    traces = model.trace_many((some_ids(model, 40, seed) for seed in count()), "*.hook_post", memory_limit="200kB")
    size = next(traces).nbytes
    tracemalloc.start()
    try:
        assert sum(trace.nbytes for trace in islice(traces, 60)) == 60 * size > 10 * 200_000
        assert tracemalloc.get_traced_memory()[1] < 4 * 200_000
    finally:
        tracemalloc.stop()
    del traces
    gc.collect()
    assert not model.engine.busy


def test_a_bad_prompt_is_named_and_loses_none_before_it(model):
    traces = model.trace_many([[1], [2, 3], [10**6], [4]], STREAM)
    assert [trace.ids for trace in islice(traces, 2)] == [[1], [2, 3]]
    with pytest.raises(nextoken.PromptError, match="At index 2: Token id"):
        next(traces)
    with pytest.raises(nextoken.PromptError, match="list of prompts"):
        model.trace_many("one", STREAM)
    with pytest.raises(nextoken.OptionError, match="Near names"):
        model.trace_many([[1]], "nothing")
    with pytest.raises(nextoken.CapacityError, match="memory_limit"):
        next(model.trace_many([[1] * 50], STREAM, memory_limit=1000))


def test_mean_ablation(model):
    prompts = mixed(model)
    means = mean_of(model.trace_many(prompts, "*.hook_z", logits=None))
    assert_near(means[Z], np.concatenate([model.trace(prompt, Z)[Z] for prompt in prompts]).mean(0))
    wanted = model.trace(prompts[0], Z)[Z]
    wanted[:, 2] = means[Z][2]
    for patches in ({Z: copy_from(means[Z], heads=2)}, {"*.hook_z": copy_from(means, heads=2)}):
        assert_same(model, model.trace(prompts[0], Z, patches)[Z], wanted)
    with pytest.raises(nextoken.OptionError, match="no array named"):
        model.logits([1], {STREAM: copy_from(means)})


def test_a_mean_for_each_position(model):
    traces = [model.trace(some_ids(model, 4, seed), [STREAM, PATTERN]) for seed in (0, 1)]
    means = mean_of(traces, by_position=True)
    for name in means:
        assert_near(
            model.trace([1, 2, 3, 4], name, {name: copy_from(means)})[name], (traces[0][name] + traces[1][name]) / 2
        )
    with pytest.raises(nextoken.OptionError, match="one length"):
        mean_of([*traces, model.trace([1], STREAM)], by_position=True)
    with pytest.raises(nextoken.OptionError, match="needs by_position"):
        mean_of(traces)


def test_score_and_logits_take_patches(model):
    ids, patches = some_ids(model, 9), {Z: zero_head(1)}
    logits = model.trace(ids, [], patches).logits
    assert_same(model, model.logits(ids, patches), logits)
    assert_near(model.score(ids, patches), nextoken.sampling.log_softmax(logits)[range(8), ids[1:]])


def test_a_function_under_a_glob_learns_its_name(model):
    seen = []

    def watch(value, positions, name):
        seen.append(name)
        return value

    model.logits([1], {"*.hook_z": watch, STREAM: lambda value, _, name="its own": watch(value, _, name)})
    assert seen == [Z, "its own", "blocks.1.attn.hook_z"]


def test_built_in_patches_that_meet_combine_in_order(model):
    z = model.trace([1, 2], Z, {"*.hook_z": zero_head(1), Z: steer(np.ones(10))})[Z]
    wanted = model.trace([1, 2], Z)[Z] + 1
    wanted[:, 1] = 1
    assert_near(z, wanted)


@pytest.mark.parametrize(("hook", "over"), [("hook_resid_pre", "positions"), ("hook_v_input", "heads")])
def test_a_sweep_of_lists_is_the_mean(model, hook, over):
    prompts, sources = ([some_ids(model, 4, seed) for seed in seeds] for seeds in ((0, 1), (2, 3)))
    both = model.sweep(prompts, sources, [5, 6], 7, hook=hook, over=over)
    alone = [model.sweep(*run, 7, hook=hook, over=over) for run in zip(prompts, sources, (5, 6), strict=True)]
    assert_near(both.each, [one.scores for one in alone])
    assert_near(both.scores, both.each.mean(0))
    assert both.target == pytest.approx(np.mean([one.target for one in alone]), abs=1e-5)


def test_attribution_patching_is_the_gradient_times_the_change(load):
    model, prompts, sources = load("pre"), [[1, 2, 3, 4], [5, 6, 7]], [[1, 2, 9, 4], [8, 6, 7]]
    sweep = model.sweep(prompts, sources, 5, 6, hook="attn.hook_z", over="heads", method="gradient")
    for scores, prompt, source in zip(sweep.each, prompts, sources, strict=True):
        base, other, slopes = model.trace(prompt), model.trace(source), model.gradients(prompt, 5, 6, "*.hook_z")
        effects = np.array([((other[name] - base[name]) * slopes[name]).sum((0, 2)) for name in slopes])
        assert_near(scores, base.logits[-1, 5] - base.logits[-1, 6] + effects)


def test_lists_that_disagree_are_refused(model):
    for message, arguments in {
        "token has 3 items for 2": ([[1], [2]], [[3], [4]], [5, 6, 7]),
        "At index 1: The prompt has 1 tokens": ([[1], [2]], [[3], [4, 5]], 5),
        "cannot be averaged": ([[1], [2, 3]], [[3], [4, 5]], 5),
    }.items():
        with pytest.raises(nextoken.NextokenError, match=message):
            model.sweep(*arguments)


def test_why_over_a_list_is_the_mean(model):
    prompts = mixed(model)
    why, alone = model.why(prompts, [5, 6, 7, 8], 9), [model.why(ids, 5 + at, 9) for at, ids in enumerate(prompts)]
    assert [one.token for one in why.each] == [5, 6, 7, 8]
    assert_near([part.value for part in why.parts], np.mean([[part.value for part in one.parts] for one in alone], 0))
    assert sum(part.value for part in why.parts) == pytest.approx(why.difference)
    assert "4 prompts" in repr(why)


def test_why_reads_a_long_prompt_as_plainly_as_lens(model, steps):
    """Both run all but the last token untapped, with one plan."""
    model.why(some_ids(model, 200, 11))
    model.lens(some_ids(model, 200, 12))
    (plain, long), (_, last), (same, also), *_ = steps
    assert plain is same
    assert not plain.taps
    assert (long, last, also) == ([199], [1], [199])


def test_one_reply_under_two_prompts(model):
    first, second, reply = some_ids(model, 3), some_ids(model, 70, 1), some_ids(model, 40, 2)
    result = model.compare(first, {}, {"patches": {Z: zero_head(1)}}, second_prompt=second, reply=reply, max_tokens=2)
    assert [step.token for step in result.steps] == reply
    assert_near([step.first_logprob for step in result.steps], model.score(first + reply)[-40:])
    assert_near([step.second_logprob for step in result.steps], model.score(second + reply, {Z: zero_head(1)})[-40:])
    own = model.compare(first, second_prompt=second, max_tokens=4, ignore_end=True)
    assert [step.token for step in own.steps] == own.first.ids
    assert own.second == model.generate(second, max_tokens=4, ignore_end=True)
    with pytest.raises(nextoken.PromptError, match="do not fit"):
        model.compare(first, reply=[1] * model.context)


def test_the_command_compares_prompts(capsys, toy):
    run = run_cli(capsys, "compare", "-m", "toy", "RAG", "--vs", "prompt=Explain RAG", "--reply", "is a", "--json")
    wanted = toy.score("Explain RAG is a")[-2:]
    assert [step["second_logprob"] for step in run.json["steps"]] == pytest.approx(wanted.tolist())


def test_the_command_combines_patches_on_one_value(capsys, tmp_path):
    np.save(tmp_path / "v.npy", np.full(8, 2.0))
    flags = "--zero-head", "0.0", "--steer", f"{Z}={tmp_path / 'v.npy'}"
    run = run_cli(capsys, "trace", "-m", "toy", "RAG", *flags, "--tap", Z, "--json")
    assert run.json["taps"][Z] == [[[2] * 8]]


def test_a_file_of_prompts_becomes_shards(capsys, tmp_path, toy, monkeypatch):
    monkeypatch.setattr("nextoken.probes.shards.SHARD_BYTES", 4500)
    lines = [{"text": "Explain RAG", "id": "a"}, {"prompt": [1, 2, 3]}, {"title": "no text"}, {"prompt": "RAG"}]
    (path := tmp_path / "in.jsonl").write_text("\n\n".join(map(json.dumps, lines)))
    taps, out = [STREAM, PATTERN, "blocks.0.hook_q_input"], tmp_path / "out"
    command = "trace", "-m", "toy", "--prompts", path, "--save", out, *(word for tap in taps for word in ("--tap", tap))
    run = run_cli(capsys, *command)
    assert run.status == 1
    assert "Line 5: A line needs one of" in run.err
    wanted = list(toy.trace_many(["Explain RAG", [1, 2, 3], "RAG"], taps, logits=None))
    for loaded, trace in zip(nextoken.load_traces(out), wanted, strict=True):
        assert (loaded.ids, loaded.logits.shape) == (trace.ids, (0, 7))
        for name in taps:
            np.testing.assert_array_equal(loaded[name], trace[name])
    first = load_file(out / "000000.safetensors")
    np.testing.assert_array_equal(first[STREAM], np.concatenate([trace[STREAM] for trace in wanted[:2]]))
    assert (first["offsets"].tolist(), len(list(out.iterdir()))) == ([0, 2, 5], 2)
    assert "already holds shards" in run_cli(capsys, *command).err
    with pytest.raises(nextoken.NextokenError, match="load_traces"):
        nextoken.load_trace(out / "000000.safetensors")

    run_cli(capsys, "trace", "-m", "toy", "--prompts", path, "--save", tmp_path / "last", "--last", "--logits", "last")
    *_, last = nextoken.load_traces(tmp_path / "last")
    np.testing.assert_array_equal(last.logits, toy.logits("RAG"))


def test_a_saved_trace_with_no_logits_serves_the_lens(toy, tmp_path):
    toy.trace("Explain RAG", "*.hook_resid_p*", logits=None).save(tmp_path / "run")
    assert_near(toy.lens(nextoken.load_trace(tmp_path / "run")).logits[-1], toy.logits("Explain RAG")[-1])
