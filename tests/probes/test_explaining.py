"""The lens, attribution, decisions, neighbours and comparison."""

import numpy as np
import pytest
from support.probing import assert_near, assert_same, some_ids

import nextoken
from nextoken import steer, zero_head
from nextoken.probes import attribution
from nextoken.sampling import log_softmax


def test_the_last_layers_lens_is_the_output(any_model):
    ids = some_ids(any_model, 9)
    logits = any_model.logits(ids)
    lens = any_model.lens(ids)
    assert len(lens.labels) == len(lens.logits) == len(any_model.architecture.blocks) + 1
    assert_same(any_model, lens.logits[-1], logits[-1])
    assert_same(any_model, any_model.lens(any_model.trace(ids, "*resid*", start=2), 4).logits[-1], logits[4])


def test_an_earlier_lens_is_the_model_with_its_later_blocks_ablated(model):
    ablated = model.predict([1, 2, 3], patches={"blocks.1.hook_*_out": lambda value, _: 0 * value})
    lens = model.lens([1, 2, 3])
    assert_near(lens.logits[1], ablated.logits)
    assert [best.id for best in lens.top(1, 3)] == [candidate.id for candidate in ablated.top(3)]
    assert lens.ranks(ablated.token)[1] == 1


def test_the_lens_refuses_what_it_would_get_wrong(model, toy):
    with pytest.raises(nextoken.OptionError, match="would miss the patch"):
        model.lens([1], patches={"ln_final.hook_scale": lambda value, _: value})
    with pytest.raises(nextoken.OptionError, match="takes no patches"):
        toy.lens(toy.trace("a"), patches={"hook_embed": steer(np.ones(8))})
    with pytest.raises(nextoken.OptionError, match="starts at 1"):
        toy.lens(toy.trace("a a", start=1), 0)
    with pytest.raises(nextoken.OptionError, match="trace is of toy"):
        model.lens(toy.trace("a"))


def test_the_parts_add_up_to_the_difference(any_model):
    ids = some_ids(any_model, 9)
    why, step = any_model.why(ids), any_model.predict(ids)
    first, second = step.top(2)
    assert (why.token, why.other) == (first.id, second.id)
    assert why.difference == pytest.approx(first.logit - second.logit, abs=1e-4)
    assert sum(part.value for part in why.parts) == pytest.approx(why.difference)
    *parts, rounding = why.parts
    assert abs(rounding.value) < (1e-4 if any_model.precision == "exact" else 0.05 * sum(abs(p.value) for p in parts))
    kinds = [part.kind for part in parts]
    assert kinds.count("mlp") == len(any_model.architecture.blocks)
    mixers = [block.mixer for block in any_model.architecture.blocks]
    assert kinds.count("head") == sum(getattr(mixer, "heads", 0) for mixer in mixers)
    assert kinds.count("mixer") == sum(not hasattr(mixer, "heads") for mixer in mixers)
    assert any_model.why(any_model.trace(ids, attribution.TAPS)).difference == pytest.approx(why.difference, abs=1e-4)


def test_a_heads_part_is_what_removing_it_costs_with_the_norm_held(model):
    ids, head = some_ids(model, 7), 4
    trace = model.trace(ids)
    why = model.why(ids, 10, 20)
    held = {"ln_final.hook_scale": nextoken.copy_from(trace), "blocks.1.hook_mlp_out": nextoken.copy_from(trace)}
    without = model.predict(ids, patches=held | {"blocks.1.attn.hook_z": zero_head(head)}).logits
    (part,) = (part for part in why.parts if (part.layer, part.head) == (1, head))
    assert part.value == pytest.approx(why.difference - (without[10] - without[20]), abs=1e-4)


def test_the_parts_add_up_under_any_patch(load, layout):
    model = load(layout)
    names = [name for name in model.hooks if not name.startswith("blocks.") or name.startswith("blocks.1.")]
    why = model.why([1, 2, 3], patches=dict.fromkeys(names, lambda value, _: value * 0.9 + 0.1))
    assert abs(why.parts[-1].value) < 1e-4
    assert "patch of blocks.1.hook_resid_post" in [part.label for part in why.parts]


def test_why_reads_a_trace(model):
    patches = {"blocks.0.attn.hook_z": zero_head(3)}
    from_trace = model.why(model.trace([4, 5, 6], attribution.TAPS, patches, start=-1), other=7)
    assert from_trace == model.why([4, 5, 6], other=7, patches=patches)
    assert [part.value for part in from_trace.parts if (part.layer, part.head) == (0, 3)] == [0]
    with pytest.raises(nextoken.OptionError, match="Give it the prompt"):
        model.why(model.trace([4], None, {"blocks.0.hook_resid_mid": steer(np.ones(60))}))


@pytest.mark.parametrize(
    ("tokens", "message"), [(("a", 3), "same token"), (("a is",), "is 2 tokens"), ((7,), "outside")]
)
def test_why_needs_two_single_tokens(toy, tokens, message):
    with pytest.raises(nextoken.NextokenError, match=message):
        toy.why("Explain RAG", *tokens)


def test_decisions_on_the_worked_example(toy):
    first = toy.trace("Explain RAG", [], max_tokens=1).decisions[0]
    probs = np.array([0.2354, 0.0212, 0.0404, 0.4679, 0.0959, 0.0596, 0.0796])
    assert (first.position, first.token, first.by, first.rank, first.cut) == (2, 3, "model", 1, 0)
    assert (first.prob, first.entropy) == pytest.approx((0.4679, -probs @ np.log(probs)), abs=3e-4)
    filtered = toy.predict("Explain RAG", temperature=1, top_k=2, repetition_penalty=1).decision
    assert filtered.cut == pytest.approx(1 - 0.4679 - 0.2354, abs=2e-4)


def test_each_decider_is_named(toy, model):
    assert toy.predict("Explain RAG a", repetition_penalty=5).decision.by == "penalty"
    biased = toy.predict("Explain RAG", logit_bias={3: -np.inf}).decision
    assert (biased.by, biased.rank, biased.favourite) == ("penalty", 2, 3)
    for seed in range(20):
        drawn = toy.predict("Explain RAG", seed=seed).decision
        assert drawn.by == ("model" if drawn.token == 3 else "draw")
    constrained = model.trace([1, 2], [], max_tokens=3, regex="~")
    assert (constrained.reply.text, constrained.decisions[0].by) == ("~", "constraint")
    assert model.predict([1, 2], regex="~").text == "~"
    with pytest.raises(nextoken.OptionError, match="constraint"):
        model.explain(constrained)


def test_any_step_of_a_trace_can_be_laid_open(toy):
    trace = toy.trace("Explain RAG", [], max_tokens=12, seed=5, presence_penalty=0.7, ignore_end=True, logits="last")
    assert [toy.explain(trace, step).decision for step in range(12)] == trace.decisions
    assert [decision.token for decision in trace.decisions] == trace.reply.ids
    with pytest.raises(nextoken.OptionError, match="0 to 12"):
        toy.explain(trace, 13)
    with pytest.raises(nextoken.OptionError, match="use predict"):
        toy.explain("Explain RAG")


def test_neighbours_are_the_highest_cosines(model):
    table = model.weights["W_E"].astype(np.float64)
    cosines = table @ table[65] / np.linalg.norm(table, axis=1) / np.linalg.norm(table[65])
    found = model.neighbours(65, 5).nearest
    assert [near.id for near in found] == np.argsort(-cosines)[1:6].tolist()
    assert found[0].similarity == pytest.approx(cosines[found[0].id], abs=1e-5)
    assert model.similarity(65, 66).cosine == pytest.approx(cosines[66], abs=1e-5)
    assert len(model.neighbours("ab", 999).nearest) == model.tokenizer.size - 2
    with pytest.raises(nextoken.PromptError, match="no tokens"):
        model.neighbours("")


def test_equal_runs_never_part(toy):
    same = toy.compare("Explain RAG", temperature=2, max_tokens=20, ignore_end=True)
    assert (same.parted_at, same.first) == (None, same.second)
    assert [(step.kl, step.kl_adjusted) for step in same.steps] == [(0, 0)] * 20


@pytest.mark.parametrize("change", ["settings", "patches", "precision"])
def test_runs_part_where_their_replies_do(load, change):
    model, ids = load("pre"), [1, 2, 3]
    other = load("pre", precision="q4") if change == "precision" else model
    second = {
        "settings": {"repetition_penalty": 3},
        "patches": {"patches": {"blocks.1.hook_resid_pre": steer(np.arange(60) / 9, positions=slice(5, None))}},
    }.get(change, {})
    result = model.compare(ids, {}, second, other=other, max_tokens=60, ignore_end=True)
    assert result.second == other.generate(ids, max_tokens=60, ignore_end=True, **second)
    differ = [a != b for a, b in zip(result.first.ids, result.second.ids, strict=True)]
    assert result.parted_at == differ.index(True)
    path = ids + result.first.ids[:-1]
    ours, theirs = log_softmax(model.logits(path)), log_softmax(other.trace(path, [], second.get("patches")).logits)
    assert_near([step.kl for step in result.steps], (np.exp(ours) * (ours - theirs)).sum(1)[2:])
    assert max(step.kl_adjusted for step in result.steps) > 1e-3


def test_a_comparison_that_cannot_fit_is_refused(toy, monkeypatch):
    monkeypatch.setattr("nextoken.system.memory.available", lambda: 1000)
    monkeypatch.setattr("nextoken.probes.tracing.SMALL", 0)
    with pytest.raises(nextoken.CapacityError, match="Lower max_tokens"):
        toy.compare("a", max_tokens=2000)


def test_other_vocabularies_cannot_be_compared(model, toy):
    with pytest.raises(nextoken.OptionError, match="different vocabularies"):
        model.compare([1], other=toy)
    with pytest.raises(nextoken.OptionError, match="other must be a model"):
        model.compare([1], other="q4")


def test_notebooks_show_tokens_as_text(toy, monkeypatch):
    monkeypatch.setattr(toy.tokenizer, "token_text", lambda _: '"><script>\n')
    trace = toy.trace("Explain RAG", max_tokens=2)
    for result in (trace, toy.explain(trace), toy.lens(trace), toy.why(trace), toy.sweep("a a", "is a", 1)):
        page = result._repr_html_()
        assert "&quot;&gt;&lt;script&gt;\\n" in page
        assert "<script" not in page
        assert repr(result).startswith(f"<{type(result).__name__} ")
