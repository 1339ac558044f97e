"""Training a draft head on a corpus: cross-entropy with the model's own choices, by Adam, in NumPy."""

from collections.abc import Callable

import numpy as np

from nextoken.arrays import Array, Floats, Ints
from nextoken.distillation.corpus import Corpus
from nextoken.engine.speculative.head import OTHER, HeadWeights, Pass, forward
from nextoken.sampling import softmax

WIDTH, HIDDEN, VOCABULARY = 384, 1024, 6144  # on 200,000 tokens, twice the weights gain under a point of acceptance
DEPTH = 2  # passes in a row that are trained; later ones do nearly as well
EPOCHS, BATCH, RATE, WARM_UP = 2, 512, 3e-3, 20

Parameters = dict[str, Floats]


def train(corpus: Corpus, unembedding: Callable[[Ints], Floats], progress: Callable[[int, int], None]) -> HeadWeights:
    """`unembedding` gives the model's output weights for some tokens, which the head's own start from."""
    random = np.random.default_rng(0)
    counts = np.bincount(corpus.choices.ravel(), corpus.probabilities.ravel(), corpus.tokens.max() + 1)
    tokens = np.argsort(-counts, kind="stable")[: VOCABULARY - 1]
    rows = np.full(len(counts), OTHER)
    rows[tokens] = np.arange(1, len(tokens) + 1)
    sample = corpus.states(random.integers(corpus.filled, size=2048))
    centre, spread = sample.mean(axis=0), sample.std(axis=0) + 1e-3
    parameters = _initial(random, unembedding(tokens) * spread, [counts.sum() - counts[tokens].sum(), *counts[tokens]])

    starts, adam = np.flatnonzero(corpus.remaining >= DEPTH), _Adam(parameters)
    order = np.concatenate([random.permutation(starts) for _ in range(EPOCHS)])
    steps = len(order) // BATCH
    for step in range(steps):
        at = order[step * BATCH : (step + 1) * BATCH]
        span = at + np.arange(DEPTH)[:, None]
        states, inputs = (corpus.states(at) - centre) / spread, rows[corpus.tokens[span]]
        found = gradients(parameters, states, inputs, rows[corpus.choices[span + 1]], corpus.probabilities[span + 1])
        adam.update(found, RATE * min((step + 1) / WARM_UP, 1 - step / steps))
        progress(step + 1, steps)
    parameters["unembed"] = parameters["unembed"] @ parameters.pop("mix")
    return {**parameters, "tokens": tokens, "centre": centre, "gain": 1 / spread}


def _initial(random: np.random.Generator, unembedding: Floats, counts: list[float]) -> Parameters:
    """Tokens start as the principal components of the model's output weights, so rare ones learn from common ones."""
    centred, width = unembedding - unembedding.mean(axis=0), unembedding.shape[1]
    components = centred @ np.linalg.eigh(centred.T @ centred)[1][:, ::-1][:, :WIDTH]
    components /= np.sqrt(components.std(axis=0) + 1e-9)
    table = np.pad(components / (components.std() + 1e-9), ((1, 0), (0, max(WIDTH - width, 0))))

    def matrix(rows: int, columns: int, gain: float) -> Array:
        return random.normal(0, gain * columns**-0.5, (rows, columns))

    parameters = {
        "project": matrix(WIDTH, width, 0.5),
        "carry": np.eye(WIDTH),
        "embed": table,
        "up": matrix(HIDDEN, WIDTH, 1),
        "down": matrix(WIDTH, HIDDEN, 0.3),
        "mix": np.eye(WIDTH),  # folded into "unembed" afterwards; through it, each token's gradient moves them all
        "unembed": table * 1.5 * WIDTH**-0.5,
        "bias": np.log1p(np.maximum(counts, 0)) / 2,
    }
    return {name: np.array(value, np.float32, order="C") for name, value in parameters.items()}


def gradients(weights: Parameters, states: Floats, inputs: Ints, choices: Ints, probabilities: Floats) -> Parameters:
    """Of the summed cross-entropy. The last three are [depth, batch, …], and give tokens as the head's rows."""
    passes: list[Pass] = []
    for tokens in inputs:
        x = passes[-1].state @ weights["carry"].T if passes else states @ weights["project"].T
        passes.append(
            forward(x + weights["embed"][tokens], lambda y: y @ weights["up"].T, lambda y: y @ weights["down"].T)
        )
    found = {name: np.zeros_like(value) for name, value in weights.items()}

    def through(name: str, gradient: Floats, x: Floats) -> Floats:
        found[name] += gradient.T @ x
        return gradient @ weights[name]

    carried: Floats | float = 0.0
    for depth, made in reversed(list(enumerate(passes))):
        mixed = made.state @ weights["mix"].T
        errors = softmax(mixed @ weights["unembed"].T + weights["bias"])
        np.subtract.at(errors, (np.arange(len(errors))[:, None], choices[depth]), probabilities[depth])
        found["bias"] += errors.sum(axis=0)
        gradient = through("mix", through("unembed", errors, mixed), made.state) + carried
        gradient = _through_norm(gradient, made.state, made.state_divisor)
        inner = through("up", through("down", gradient, made.hidden) * (made.hidden > 0), made.normed)
        gradient += _through_norm(inner, made.normed, made.divisor)
        np.add.at(found["embed"], inputs[depth], gradient)
        if depth:
            carried = through("carry", gradient, passes[depth - 1].state)
        else:
            found["project"] += gradient.T @ states
    return found


def _through_norm(gradient: Floats, normed: Floats, divisor: Floats) -> Floats:
    result: Floats = (gradient - normed * np.vecdot(gradient, normed)[:, None] / normed.shape[1]) / divisor
    return result


class _Adam:
    def __init__(self, parameters: Parameters) -> None:
        self._parameters, self._steps = parameters, 0
        self._moments = {name: np.zeros((2, *value.shape), np.float32) for name, value in parameters.items()}

    def update(self, found: Parameters, rate: float) -> None:
        self._steps += 1
        rate *= (1 - 0.98**self._steps) ** 0.5 / (1 - 0.9**self._steps)
        for name, gradient in found.items():
            mean, square = self._moments[name]
            gradient += 1e-12  # or the moments of a row that is never seen again would decay into slow denormals
            mean += 0.1 * (gradient - mean)
            square += 0.02 * (gradient * gradient - square)
            self._parameters[name] -= rate * mean / (np.sqrt(square) + 1e-8)
