import json

import pytest
from support.tiny import write_tiny

import nextoken
from nextoken.sampling import Sampling
from nextoken.sampling.settings import NEUTRAL, recommended


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_tiny(tmp_path_factory.mktemp("defaults") / "model", "llama")
    own = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.05}
    (folder / "generation_config.json").write_text(json.dumps(own))
    return nextoken.load(folder, backend="reference")


def test_decoding_stays_greedy_and_takes_nothing_from_the_model(model):
    assert model.request("a").sampling == model.request("a", temperature=0).sampling == Sampling()


def test_the_caller_comes_first_then_the_model_then_the_usual_values(model):
    expected = Sampling(temperature=0.6, top_k=50, top_p=0.5, seed=1, repetition_penalty=1.05)
    assert model.request("a", seed=1, top_p=0.5).sampling == expected


def test_an_apis_own_values_come_after_the_models(model):
    expected = Sampling(temperature=0.6, top_k=0, top_p=0.9, seed=1, repetition_penalty=1.05)
    assert model.request("a", seed=1, fallback=NEUTRAL).sampling == expected


def test_settings_that_cannot_be_used_are_left_out():
    given = {"temperature": 0, "top_k": 20, "top_p": "high", "min_p": None, "seed": 3, "repetition_penalty": -1}
    assert recommended(given) == {"top_k": 20}
