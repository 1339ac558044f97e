"""An illustration: one made-up hidden state and head, small enough for paper, through the real sampler."""

import numpy as np

from nextoken.explorer.lab import Answer, Lab
from nextoken.explorer.questions import Hand, HandStep
from nextoken.sampling import Sampler, softmax

TEXT = "el perro come"
WORDS = ("carne", "huesos", "pan", "mucho", "rápido", "ladra", "gato", "azul")
START = Hand(
    vector=[0.85, -0.42, 0.33, 1.20],
    matrix=[
        [1.2, 0.9, 0.6, 0.3, 0.2, -0.5, 0.1, -0.8],
        [-0.5, -0.3, 0.2, -0.6, 0.1, 0.7, 0.9, 0.4],
        [0.4, 0.8, 0.5, -0.2, 0.6, 0.3, -0.4, -0.1],
        [1.1, 0.7, 0.5, 0.6, 0.4, -0.2, -0.1, -0.6],
    ],
)


def hand(_: Lab, question: HandStep) -> Answer:
    logits = np.array(question.vector) @ np.array(question.matrix)
    relative = (logits - logits.max()).astype(np.float32)  # so that large logits keep their differences
    sampling = question.sampling.model_copy(update={"logit_bias": {}}).resolve()  # its ids are the model's
    choice = Sampler(sampling, [], len(WORDS)).explain(relative)
    return {
        "logits": logits.tolist(),
        "probs": softmax(relative).tolist(),
        "final": choice.final.tolist(),
        "edges": [0, *choice.final.cumsum(dtype=np.float64).tolist()],  # where each word's stretch of [0, 1) starts
        "chosen": choice.token,
        "draw": choice.draw,
    }
