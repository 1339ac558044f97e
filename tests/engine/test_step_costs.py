"""Speculative decoding learns what a step of each size costs, on processors with very different curves."""

import numpy as np
import pytest

from nextoken.engine.speculative.estimates import MAX_TOKENS, Draft, DraftToken, Estimates

CURVES = {  # measured points: tokens in a step, and its cost in one-token steps
    "memory bounds it": {1: 1, 4: 1.03, 6: 1.06, 8: 1.18, 16: 1.27},
    "arithmetic bounds it from three tokens on": {1: 1, 2: 1, 3: 1.27, 16: 4.6},
    "no token is free": {1: 1, 16: 12},
}


@pytest.mark.parametrize("curve", CURVES.values(), ids=CURVES)
def test_the_sizes_chosen_are_nearly_the_best(curve):
    draw, estimates = np.random.default_rng(0), Estimates()
    costs = np.interp(np.arange(1, MAX_TOKENS + 1), list(curve), list(curve.values()))
    chosen, best = [], []
    for step in range(600):
        chances = draw.beta(1, 2) * draw.uniform(0.4, 0.95) ** np.arange(MAX_TOKENS - 1)
        draft = Draft([DraftToken(chance, 0, index - 1, None) for index, chance in enumerate(chances)])
        count = 0 if estimates.needs_plain_step else estimates.best_length(draft, 1)[0]
        context = 1 + step // 100 % 2 / 5  # longer in every other reply
        estimates.record_step(count + 1, costs[count] * context * draw.lognormal(0, 0.05), drafted=count > 0)
        speedups = np.cumsum([1, *chances]) / costs
        chosen.append(speedups[count])
        best.append(speedups.max())
    assert np.mean(chosen) > 0.95 * np.mean(best)
