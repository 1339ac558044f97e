"""Speculative decoding backs off where it does not pay, and comes back where it does. The clock is simulated."""

import pytest
from support.fake_backend import FakeBackend, engine_on, reply_to, run

from nextoken.engine.speculative import Drafter
from nextoken.engine.speculative.estimates import Draft, DraftToken

PROMPT = [1, 2, 3]


class Oracle(Drafter):
    """Proposes the true reply, or with `wrong` never does."""

    def __init__(self, estimates):
        self._estimates, self.wrong = estimates, False

    def propose(self, sequence, room, rival):
        rate, reply = self._estimates.acceptance("oracle", 0.8), enumerate(reply_to(sequence.tokens, room.tokens))
        return Draft([DraftToken(rate ** (at + 1), (token + self.wrong) % 7, at - 1, "oracle") for at, token in reply])


@pytest.fixture
def clocked(monkeypatch):
    """A fake back end whose step takes 1, and `slope` more for each token after the first."""

    def make(slope, **options):
        backend = FakeBackend(pages=50, **options)

        def clock():
            return sum(1 + slope * (stop - start - 1) for step in backend.steps for start, stop in step)

        monkeypatch.setattr("nextoken.engine.engine.perf_counter", clock)
        monkeypatch.setattr("nextoken.engine.speculative.models.perf_counter", clock)
        return engine_on(backend), clock

    return make


def cost_per_token(engine, clock, count=300):
    began = clock()
    assert run(engine, PROMPT, count).ids == reply_to(PROMPT, count)
    return (clock() - began) / count


def with_oracle(engine):
    engine.speculation.drafters = [oracle := Oracle(engine.speculation.estimates)]
    return oracle


def test_it_backs_off_from_a_wrong_drafter_and_comes_back(clocked):
    engine, clock = clocked(0.1)
    oracle = with_oracle(engine)
    assert cost_per_token(engine, clock) < 0.25
    oracle.wrong = True
    cost_per_token(engine, clock)
    assert cost_per_token(engine, clock) == pytest.approx(1, abs=0.01)
    oracle.wrong = False
    assert cost_per_token(engine, clock) < 0.4


def test_it_backs_off_where_checking_costs_as_much_as_decoding(clocked):
    engine, clock = clocked(1.0)
    cost_per_token(engine, clock)
    assert cost_per_token(engine, clock) < 1.03


def test_it_backs_off_from_a_draft_model_that_costs_as_much_as_the_real_one(clocked):
    engine, clock = clocked(0.05, drafts=True)
    cost_per_token(engine, clock)
    alone, clock_alone = cost_per_token(engine, clock), clocked(0.05)
    cost_per_token(*clock_alone)
    assert alone < 1.1 * cost_per_token(*clock_alone)
