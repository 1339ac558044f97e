"""Speculative decoding learns what a step of each size costs, on processors with very different curves."""

import numpy as np
import pytest

from nextoken.engine.speculative.costs import MAX_TOKENS
from nextoken.engine.speculative.estimates import Draft, DraftToken, Estimates

CURVES = {  # measured points: tokens in a step, and its cost in one-token steps
    "memory bounds it": {1: 1, 4: 1.03, 6: 1.06, 8: 1.18, 16: 1.27},
    "arithmetic bounds it from three tokens on": {1: 1, 2: 1, 3: 1.27, 16: 4.6},
    "a jump": {1: 1, 6: 1.3, 7: 1.7, 16: 3.1},
    "no token is free": {1: 1, 16: 12},
}


def share_of_the_best(estimates, curve, steps, draw, batch_size=1, slowdown=lambda count: 1):
    """The speed of the sizes that it chooses, over that of the best sizes."""
    costs = np.interp(np.arange(batch_size, MAX_TOKENS + 1, batch_size), list(curve), list(curve.values()))
    chosen, best = [], []
    for step in range(steps):
        chances = draw.beta(1, 2) * draw.uniform(0.4, 0.95) ** np.arange(len(costs) - 1)
        draft = Draft([DraftToken(chance, 0, index - 1, None) for index, chance in enumerate(chances)])
        count = estimates.best_length(draft, batch_size)[0] if estimates.worth_drafting(batch_size) else 0
        context = 1 + step // 100 % 2 / 5  # longer in every other reply
        seconds = costs[count] * context * draw.lognormal(0, 0.05) * slowdown(count)
        estimates.costs.record((count + 1) * batch_size, seconds, drafted=count > 0)
        speedups = np.cumsum([1, *chances]) / costs
        chosen.append(speedups[count])
        best.append(speedups.max())
    return np.mean(chosen) / np.mean(best)


@pytest.mark.parametrize("batch_size", [1, 2, 4])
@pytest.mark.parametrize("curve", CURVES.values(), ids=CURVES)
def test_the_sizes_chosen_are_nearly_the_best(curve, batch_size):
    assert share_of_the_best(Estimates(), curve, 600, np.random.default_rng(0), batch_size) > 0.97


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("steps", [12, 300])
@pytest.mark.parametrize("curve", CURVES.values(), ids=CURVES)
def test_a_busy_spell_does_no_lasting_harm(curve, steps, seed):
    draw, estimates = np.random.default_rng(seed), Estimates()
    share_of_the_best(estimates, curve, steps, draw, slowdown=lambda count: draw.uniform(1, 20))
    assert share_of_the_best(estimates, curve, 300, draw) > 0.95


def test_sizes_that_were_dear_are_tried_again():
    draw, estimates, curve = np.random.default_rng(0), Estimates(), CURVES["memory bounds it"]
    share_of_the_best(estimates, curve, 300, draw, slowdown=lambda count: 1 + count)
    share_of_the_best(estimates, curve, 1500, draw)
    assert share_of_the_best(estimates, curve, 300, draw) > 0.95


@pytest.mark.parametrize(("search", "rests"), [(0.001, False), (0.1, True)])
def test_a_batch_rests_from_a_search_that_costs_more_than_it_gains(search, rests):
    estimates, searches = Estimates(), 0
    estimates.costs.step_seconds = 1.0
    for _ in range(400):
        if not estimates.rests(8):
            searches += 1
            estimates.record_search([1.05 / estimates.costs.relative[8]] * 8, search)
    assert 10 < searches < 50 if rests else searches == 400
    assert not estimates.rests(1)
