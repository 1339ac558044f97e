"""The promised KL divergence of `q8`, `q6` and `q4`, against llama.cpp's formats as the gguf package makes them.

The yardstick runs in transformers. Like llama.cpp, it quantizes each matmul's inputs to Q8_0, and keeps a Q4_0
model's tied embedding in Q8_0. Its KV cache is float32, which only makes it harder to beat.
"""

import gguf
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from transformers import AutoModelForCausalLM

import nextoken

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = """The ferry left the harbour an hour late, because a lorry full of apples had stalled on the ramp. Nobody on \
board seemed to mind. A woman in a green coat unfolded a map of the islands and showed her son where his grandfather \
had kept sheep, and where the school had stood before the storm of 1953 took off its roof.

Tides are caused mainly by the Moon. Its gravity pulls harder on the near side of the Earth than on the far side, so \
the oceans bulge in two places, and most coasts see high water twice a day. When the Sun and the Moon are in line, \
their effects add up and the range is greatest. In a narrow bay the water can rise by more than ten metres.

To make a simple loaf, mix 500 grams of flour with a teaspoon of salt, a little yeast and 350 millilitres of warm \
water. Cover the bowl and leave it overnight. In the morning, fold the dough a few times, let it rest for an hour, and \
bake it in a very hot oven until the crust is dark and the bottom sounds hollow.

def word_counts(path):
    counts = {}
    with open(path) as file:
        for line in file:
            for word in line.lower().split():
                counts[word] = counts.get(word, 0) + 1
    return sorted(counts.items(), key=lambda item: -item[1])

"Did you lock the door?" asked Maria. "I thought you had the key," said her brother, without looking up from his book. \
They drove on in silence for a mile or so, and then she turned the car around.

The council voted on Tuesday to repair the old bridge rather than replace it. Engineers had warned that the work would \
take two years and cost nearly as much as a new crossing, but shopkeepers argued that visitors come to the town to see \
it. Buses will be diverted from the first week of March.
"""


def kl(exact, other):
    p, q = (torch.tensor(logits).double().log_softmax(-1) for logits in (exact, other))
    return (p.exp() * (p - q)).sum(-1).mean().item()


def round_trip(tensor, kind):
    return torch.from_numpy(gguf.dequantize(gguf.quantize(tensor.numpy(), kind), kind))


@torch.no_grad()
def yardstick_logits(ids, kind):
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.copy_(round_trip(layer.weight.detach(), Type.Q8_0 if layer is model.lm_head else kind))
            layer.register_forward_pre_hook(lambda _, inputs: round_trip(inputs[0], Type.Q8_0))
    return model(torch.tensor([ids])).logits[0].numpy()


@pytest.fixture(scope="module")
def exact():
    model = nextoken.load(SMOL, precision="exact", speculate=False)
    ids = model.encode(TEXT)
    return ids, model.logits(ids)


# The manual promises 1.1 for q8. The README says that it is about half, which the tighter bound holds it to.
@pytest.mark.parametrize(("kind", "promises"), [(Type.Q8_0, {"q8": 0.7, "q6": 1.0}), (Type.Q4_0, {"q4": 0.7})])
def test_mean_kl_is_within_the_promised_multiple_of_llama_cpps(exact, kind, promises):
    ids, expected = exact
    theirs = kl(expected, yardstick_logits(ids, kind))
    for precision, promise in promises.items():
        assert 0 < kl(expected, nextoken.load(SMOL, precision=precision).logits(ids)) <= promise * theirs, precision
