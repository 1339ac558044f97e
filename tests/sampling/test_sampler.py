import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nextoken import NextokenError
from nextoken.sampling import Sampler, Sampling, log_softmax, softmax, stages

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

UNFILTERED = {"temperature": 1, "top_k": 0, "top_p": 1, "seed": 0}


def floats(*values):
    return np.array(values, np.float32)


def sampler(size, prompt=(), **options):
    return Sampler(Sampling.resolve(1.0, **options), prompt, size)


def run(chooser, logits, steps):
    tokens = []
    for _ in range(steps):
        tokens.append(chooser.choose(logits))
        chooser.accept(tokens[-1])
    return tokens


def test_temperature_comes_before_top_p():
    assert sampler(3, temperature=0.5, top_p=0.8).explain(floats(3, 2, 1)).final.tolist() == [1, 0, 0]
    assert sampler(3, temperature=1, top_p=0.8).explain(floats(3, 2, 1)).order.tolist() == [0, 1]


def test_the_penalty_applies_once_to_each_distinct_token():
    choice = sampler(3, [0, 0, 1, 0], repetition_penalty=1.1).explain(floats(2.2, -1, 0.5))
    np.testing.assert_allclose(choice.scores, [2, -1.1, 0.5], rtol=1e-6)


def test_presence_and_frequency_count_generated_tokens_only():
    chooser = sampler(4, [0, 1], presence_penalty=0.5, frequency_penalty=0.25, logit_bias={3: 2})
    for token in (1, 2, 2, 2):
        chooser.accept(token)
    assert chooser.explain(floats(0, 0, 0, 0)).scores.tolist() == [0, -0.75, -1.25, 2]


@pytest.mark.parametrize("top_k", [0, 50])
@pytest.mark.parametrize(("temperature", "scale"), [(1e-30, 1), (1e-300, 1), (0.8, 1e30), (1e-30, 1e38)])
def test_extremes_give_the_argmax(temperature, scale, top_k):
    choice = sampler(4, temperature=temperature, top_k=top_k).explain(floats(1, 3, -3, 2) * scale)
    assert (choice.token, choice.final.tolist()) == (1, [0, 1, 0, 0])


@pytest.mark.parametrize("penalty", [1e-300, 1e300])
def test_extreme_penalties_make_no_nan(penalty):
    choice = sampler(3, [0, 1, 2], repetition_penalty=penalty, seed=1).explain(floats(0, 50, -50))
    assert choice.final.sum() == pytest.approx(1)


def test_top_k_above_the_vocabulary_keeps_all():
    assert sampler(3, top_k=10**9, top_p=1).explain(floats(3, 2, 1)).order.tolist() == [0, 1, 2]


@pytest.mark.parametrize("options", [{}, {"seed": 1}, UNFILTERED, {"repetition_penalty": 1.1}])
def test_nan_or_no_token_left_is_an_error(options):
    with pytest.raises(NextokenError, match="NaN"):
        sampler(3, [1], **options).choose(floats(9, np.nan, 1))
    with pytest.raises(NextokenError, match="ruled out"):
        sampler(2, [1], **options).choose(floats(-np.inf, -np.inf))


def test_ties_go_to_the_lowest_id():
    logits = floats(1, 5, 5, 5)
    assert sampler(4).choose(logits) == 1
    assert sampler(4, top_k=2).explain(logits).order.tolist() == [1, 2]
    assert sampler(4, top_p=0.1).explain(logits).order.tolist() == [1]


def test_spare_ids_are_never_chosen():
    logits = floats(0, 1, 99, np.nan)
    assert sampler(2, [3], repetition_penalty=1.1).choose(logits) == 1
    assert set(run(sampler(2, **UNFILTERED), logits, 50)) == {0, 1}
    assert len(sampler(2).explain(logits).final) == 4


def test_a_draw_depends_on_seed_choice_and_position_alone():
    def draw(seed, choice, prompt, generated=()):
        chooser = Sampler(Sampling.resolve(1.0, seed=seed), prompt, 2, choice)
        for token in generated:
            chooser.accept(token)
        chooser.choose(floats(5, 0))
        return chooser.explain(floats(0, 1)).draw

    assert draw(1, 0, [0, 0]) == draw(1, 0, [1], [1])
    assert len({draw(1, 0, [0]), draw(2, 0, [0]), draw(1, 1, [0]), draw(1, 0, [0, 0])}) == 4


class OddOnly:
    finished = False

    def __init__(self):
        self.accepted = []

    def mask(self, logits):
        logits[::2] = -np.inf

    def accept(self, token):
        self.accepted.append(token)


def test_a_constraint_masks_a_copy_and_follows_along():
    logits, rule = np.zeros(5000, np.float32), OddOnly()
    tokens = run(Sampler(Sampling.resolve(1.0, seed=1), [], 5000, constraint=rule), logits, 20)
    assert rule.accepted == tokens
    assert all(token % 2 for token in tokens)
    assert not logits.any()


def test_a_fork_is_independent_and_unconstrained():
    logits, rule = floats(3, 2, 1, 0), OddOnly()
    options = Sampling.resolve(1.3, seed=1, frequency_penalty=0.5, presence_penalty=0.5)
    original = Sampler(options, [1], 4, constraint=rule)
    before = original.explain(logits)
    assert run(original.fork(), logits, 9) == run(Sampler(options, [1], 4), logits, 9)
    after = original.explain(logits)
    assert (after.scores.tolist(), after.draw, rule.accepted) == (before.scores.tolist(), before.draw, [])


@pytest.mark.parametrize("options", [{"seed": 5}, UNFILTERED, UNFILTERED | {"top_p": 0.9}, UNFILTERED | {"min_p": 0.1}])
def test_frequencies_fit_the_stated_distribution(options):
    logits, draws = np.random.default_rng(0).normal(0, 2, 1500).astype(np.float32), 6000
    chooser = sampler(len(logits), **options)
    expected = chooser.explain(logits).final * draws
    counts = np.bincount(run(chooser, logits, draws), minlength=len(logits))
    assert not counts[expected == 0].any()
    common = expected >= 10
    seen, wanted = (np.append(x[common], x[~common].sum()) for x in (counts, expected))
    chi_squared = ((seen - wanted) ** 2 / np.maximum(wanted, 1)).sum()
    assert chi_squared < len(seen) + 4 * np.sqrt(2 * len(seen))


@pytest.mark.parametrize("size", [5, 5000])
def test_the_ends_of_the_interval_never_fall_on_an_empty_token(size):
    weights = np.zeros(size, np.float32)
    weights[[1, size - 2]] = 0.3, 1
    assert (stages.pick(weights, 0.0), stages.pick(weights, 1 - 2**-53)) == (1, size - 2)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    size=st.sampled_from([1, 2, 7, 256, 257, 513, 2049, 20_001]),
    spread=st.sampled_from([0.01, 1, 4, 30]),
    ties=st.booleans(),
    masked=st.sampled_from([0, 0.5, 0.999]),
    options=st.fixed_dictionaries(
        {
            "temperature": st.floats(0.05, 3),
            "top_k": st.sampled_from([0, 0, 1, 50, 400, 10**6]),
            "top_p": st.just(1) | st.floats(0.001, 1),
            "min_p": st.just(0) | st.floats(0, 1),
            "seed": st.integers(0, 2**32),
        }
    ),
)
def test_each_stage_matches_a_full_sort(size, spread, ties, masked, options):
    random = np.random.default_rng(options["seed"])
    logits = random.normal(0, spread, size).astype(np.float32)
    logits = logits.round() if ties else logits
    logits[1:][random.random(size - 1) < masked] = -np.inf
    logits.flags.writeable = False
    chooser = sampler(size, **options)
    choice = chooser.explain(logits)

    weights = np.exp((logits.astype(np.float64) - logits.max()) / options["temperature"])
    np.testing.assert_allclose(choice.tempered, weights / weights.sum(), rtol=1e-4, atol=1e-12)
    left = np.argsort(-logits, kind="stable")[: np.isfinite(logits).sum()]
    for cut in choice.cuts:
        if cut.name == "top_k":
            assert cut.kept.tolist() == sorted(left[: cut.value])
        elif cut.name == "top_p":
            share = weights[cut.kept] / weights[left].sum()
            assert share.sum() - share.min() - 1e-5 < cut.value < share.sum() + 1e-5
        else:
            assert (weights[left] >= cut.value * 1.0001 + 1e-30).sum() <= len(cut.kept)
            assert weights[cut.kept].min() >= cut.value * 0.9999 - 1e-30
        assert weights[np.setdiff1d(left, cut.kept)].max(initial=0) <= weights[cut.kept].min() * 1.0001
        left = cut.kept

    assert sum(cut.mass for cut in choice.cuts) + choice.tempered[choice.order].sum() == pytest.approx(1, abs=1e-5)
    ends = np.cumsum(choice.final[choice.order], dtype=np.float64)
    end = ends[choice.order.tolist().index(choice.token)]
    assert end - choice.final[choice.token] - 1e-5 <= choice.draw <= end + 1e-5
    assert chooser.choose(logits) == choice.token


def test_the_stages_match_transformers():
    import torch
    from transformers.generation import logits_process as theirs

    random = np.random.default_rng(1)
    for temperature, k, p, floor in [(0.8, 50, 0.95, 0), (1, 0, 0.9, 0), (1.5, 400, 0.99, 0.05), (0.3, 0, 1, 0.01)]:
        logits = random.normal(0, 4, 49_152).astype(np.float32)
        prompt = [*np.argsort(logits)[-9::2].tolist(), *random.integers(0, 49_152, 200).tolist()] * 2
        scores = torch.tensor(logits[None])
        for stage in (
            theirs.SequenceBiasLogitsProcessor({(prompt[0],): 2.5}),
            theirs.RepetitionPenaltyLogitsProcessor(1.1),
            theirs.TemperatureLogitsWarper(float(temperature)),
            theirs.TopKLogitsWarper(k or len(logits)),
            theirs.TopPLogitsWarper(p),
            theirs.MinPLogitsWarper(floor),
        ):
            scores = stage(torch.tensor([prompt]), scores)
        options = {"temperature": temperature, "top_k": k, "top_p": p, "min_p": floor, "logit_bias": {prompt[0]: 2.5}}
        ours = sampler(len(logits), prompt, repetition_penalty=1.1, **options).explain(logits)
        np.testing.assert_allclose(ours.final, scores.softmax(-1)[0], rtol=1e-4)

    batch = random.normal(-100, 20, (3, 1000)).astype(np.float32)
    np.testing.assert_allclose(log_softmax(batch), torch.tensor(batch).log_softmax(-1), atol=1e-4)
    np.testing.assert_allclose(softmax(batch), torch.tensor(batch).softmax(-1), atol=1e-6)
