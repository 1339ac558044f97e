import math

import numpy as np
import pytest

from nextoken import OptionError
from nextoken.sampling import Sampler, Sampling


def test_the_default_is_argmax_with_the_models_penalty():
    settings = Sampling.resolve(1.1)
    assert (settings.greedy, settings.seed, settings.repetition_penalty) == (True, None, 1.1)
    assert Sampling.resolve(1.1, temperature=None, seed=None, sample=None, logit_bias=None) == settings
    assert Sampling.resolve(1.1, repetition_penalty=1) == Sampling()
    assert Sampling.resolve(1.0, presence_penalty=1, logit_bias={3: 1}, sample=False).greedy


@pytest.mark.parametrize("given", [{"temperature": 2}, {"top_k": 0}, {"top_p": 0.5}, {"min_p": 0.1}, {"seed": 0}, {}])
def test_any_sampling_option_turns_sampling_on(given):
    settings = Sampling.resolve(1.0, **(given or {"sample": True}))
    expected = {"temperature": 0.8, "top_k": 50, "top_p": 0.95, "min_p": 0} | given
    assert {name: getattr(settings, name) for name in expected} == expected
    assert not settings.greedy
    assert isinstance(settings.seed, int)


def test_an_unset_seed_is_fresh_each_time():
    assert len({Sampling.resolve(1.0, sample=True).seed for _ in range(5)}) > 1


def test_temperature_zero_is_argmax_whatever_else_is_given():
    assert Sampling.resolve(1.0, temperature=0, top_k=5, seed=3, sample=True) == Sampling()


def test_numpy_numbers_and_text_ids_are_taken():
    settings = Sampling.resolve(1.0, top_k=np.int64(3), top_p=np.float32(0.5), logit_bias={"7": -math.inf})
    assert (type(settings.top_k), type(settings.top_p), settings.logit_bias) == (int, float, {7: -math.inf})


BAD = {
    "temperature": [-1, math.nan, math.inf, "hot", True, 10**400],
    "top_k": [-1, 2.5],
    "top_p": [0, 1.01, math.nan],
    "min_p": [-0.1, 2],
    "seed": [1.5, 2**64],
    "repetition_penalty": [0, -1, math.nan],
    "presence_penalty": [math.inf],
    "frequency_penalty": [math.nan],
    "logit_bias": [[1], {"cat": 1}, {-1: 1}, {1: math.nan}, {1: math.inf}, {1: "2"}],
    "sample": ["yes"],
    "beams": [4],
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_option_is_named(name):
    for value in BAD[name]:
        with pytest.raises(OptionError, match=name) as caught:
            Sampling.resolve(1.0, **{name: value})
        assert caught.value.option == name


@pytest.mark.parametrize(("typed", "meant"), [("temprature", "temperature"), ("max_new_tokens", "max_tokens")])
def test_an_unknown_option_suggests_a_near_one(typed, meant):
    with pytest.raises(OptionError, match=f"Did you mean {meant}"):
        Sampling.resolve(1.0, **{typed: 1})


def test_contradictions_are_refused():
    with pytest.raises(OptionError, match="sample is off, but top_k"):
        Sampling.resolve(1.0, sample=False, top_k=3)
    with pytest.raises(OptionError, match=r"token 9.*7 tokens"):
        Sampler(Sampling.resolve(1.0, logit_bias={9: 1}), [], 7)
