"""The toy's worked example, computed from its weights."""

import numpy as np
import pytest

import nextoken

HIDDEN = [
    [-0.7682, -0.2214, -0.1182, 1.0726, -1.6504, -0.6181, 1.6193, 0.6844],
    [-0.6471, -0.1905, -0.0413, 0.9344, -1.7325, -0.5531, 1.7769, 0.4532],
]
LOGITS = [0.6765, -1.7306, -1.0857, 1.3636, -0.2210, -0.6975, -0.4073]
PROBABILITIES = [0.2354, 0.0212, 0.0404, 0.4679, 0.0959, 0.0596, 0.0796]


@pytest.fixture(scope="module", params=["reference", "cpu"])
def toy(request):
    return nextoken.load("toy", backend=request.param)


def test_the_worked_example(toy):
    seen = []

    def watch(value, positions):
        seen.append(value.copy())
        return value

    toy.predict("Explain RAG", patches={"blocks.2.hook_resid_post": watch})
    prediction = toy.predict("Explain RAG")
    np.testing.assert_allclose(seen[0], HIDDEN, atol=6e-5)
    np.testing.assert_allclose(prediction.logits, LOGITS, atol=6e-5)
    np.testing.assert_allclose(prediction.probs, PROBABILITIES, atol=6e-5)
    assert toy.decode([prediction.token]) == "a"


def test_the_default_reply(toy):
    reply = toy.generate("Explain RAG")
    assert (reply.text.split(), reply.finish_reason, toy.context) == (["a"] * 64, "stop", 2048)


def test_an_unknown_word_lists_the_seven(toy):
    with pytest.raises(nextoken.PromptError, match="Explain RAG is a retrieval method <eos>"):
        toy.encode("Explain this")
