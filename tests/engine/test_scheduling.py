"""Whatever arrives, leaves and is preempted, each reply is the one it would be alone, and no memory is lost."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.fake_backend import HOOK, FakeBackend, engine_on, reply_to, request, run

import nextoken
from nextoken.engine import Caller
from nextoken.errors import CapacityError

KINDS = {
    "attention": lambda rng: {"pages": rng.choice([1, 3, 6, 12, 200])},
    "windows only": lambda rng: _windows(rng),
    "some windows": lambda rng: {"pages": rng.choice([2, 6, 12, 200]), **_windows(rng)},
    "recurrent": lambda rng: {"pages": rng.choice([None, 3, 8, 200]), "states": rng.choice([1, 2, 5, 50])},
    "everything": lambda rng: {"pages": rng.choice([4, 12, 200]), "states": rng.choice([1, 3, 50]), **_windows(rng)},
}


def _windows(rng):
    return {"window": rng.choice([2, 20, 64, 65, 66, 150]), "window_pages": rng.choice([1, 2, 3, 5, 9, 200])}


class Client:
    """One random request, and what its observers saw."""

    def __init__(self, rng, engine, texts, callers):
        stem = rng.choice(texts)
        stem = stem[: rng.choice([len(stem), len(stem), rng.randrange(len(stem) + 1), 64, 128])]
        self.prompt = (stem + [rng.randrange(7) for _ in range(rng.choice([0, 1, 1, 5, 40, 150]))])[:400] or [0]
        self.kind = rng.choice(["plain"] * 6 + ["uncached", "scored", "tapped", "patched"])
        count = rng.choice([0, 1, 3, 6] if self.kind == "uncached" else [0, 1, 10, 70])
        self.expected = reply_to(self.prompt, count, self.kind == "patched")
        texts.append(self.prompt + self.expected)
        self.seen, self.first = [], 0 if self.kind == "patched" else rng.choice([0, rng.randrange(len(self.prompt))])
        options = {
            "plain": {},
            "uncached": {"cache": False},
            "scored": {"logits_from": self.first, "on_logits": self._logits},
            "tapped": {"taps": (HOOK,), "taps_from": self.first, "on_taps": self._taps},
            "patched": {"patches": {HOOK: self._patch}},
        }[self.kind]
        options |= {"caller": rng.choice(callers), "guarded": rng.random() < 0.3}
        options["cache_salt"] = rng.choice([None] * 5 + ["salt"])
        self.sequence = engine.submit(request(self.prompt, count, **options))

    def _logits(self, start, rows):
        self.seen.extend(range(start, start + len(rows)))

    def _taps(self, start, taps):
        self.seen.extend(taps[HOOK])

    def _patch(self, value, positions):
        assert self.seen or len(positions) == len(self.prompt)
        self.seen.extend(positions)
        return value

    def check(self, pool):
        sequence, run_tokens = self.sequence, len(self.prompt) + max(len(self.expected) - 1, 0)
        made = sequence.tokens[len(self.prompt) :]
        assert made == self.expected[: len(made)]
        if isinstance(sequence.error, CapacityError):
            assert run_tokens > pool.capacity(sequence.observed)
        elif sequence.error:
            raise sequence.error
        elif not sequence.cancelled:
            assert sequence.reply.ids == self.expected
            stop = {"scored": len(self.prompt), "tapped": run_tokens, "patched": run_tokens}.get(self.kind, 0)
            assert self.seen == list(range(self.first, stop))


def assert_accounted_for(scheduler):
    """Every piece that was ever used is free, cached, or one running sequence's own, and only one of these."""
    tables = [sequence.table for sequence in scheduler.running]
    in_tables = (
        [page for table in tables for page in table.pages],
        [page for table in tables for page in table.window_pages if page >= 0],
        [table.state for table in tables if table.state is not None],
    )
    for allocator, used in zip(scheduler.pool.allocators, in_tables, strict=False):
        cached = set(allocator.cached.values())
        own = [piece for piece in used if piece not in cached]
        assert sorted([*allocator.free, *allocator.cached.values(), *own]) == list(range(allocator.touched))
        assert allocator.touched <= allocator.size
        assert {allocator.cached[node] for node in allocator.idle} == cached - set(used)


@pytest.mark.parametrize("kind", KINDS)
def test_random_traffic(kind):
    for seed in range(100):
        rng = random.Random(seed)
        backend = FakeBackend(**KINDS[kind](rng), chunk=rng.choice([7, 64, 100, 256]), drafts=rng.random() < 0.3)
        draft = FakeBackend(**KINDS[rng.choice(list(KINDS))](rng)) if seed % 4 == 0 else None
        engine = engine_on(backend, idle=rng.choice([0, 6, 10**6]), speculate=rng.random() < 0.7, draft=draft)
        clients, texts, arrivals, rate = [], [[]], 14, rng.choice([0.02, 0.2, 0.9])
        callers = rng.choices([None, Caller(), Caller()], k=4)
        for _ in range(20_000):
            if arrivals and (rng.random() < rate or not engine.busy):
                arrivals -= 1
                try:
                    clients.append(Client(rng, engine, texts, callers))
                except CapacityError:
                    continue
            if clients and rng.random() < 0.02:
                engine.cancel(rng.choice(clients).sequence)
            engine.step()
            assert_accounted_for(engine.scheduler)
            if not arrivals and not engine.busy:
                break
        assert not engine.busy, f"seed {seed} never finished"
        assert engine.scheduler.pool.held == 0
        for client in clients:
            client.check(engine.scheduler.pool)


def test_threads_share_steps_and_get_their_own_replies():
    engine = engine_on(FakeBackend(pages=12, window=70, window_pages=9, states=5))
    prompts = [[(n * at) % 7 for at in range(20 + 9 * n)] for n in range(16)]
    with ThreadPoolExecutor(8) as threads:
        replies = list(threads.map(lambda prompt: run(engine, prompt, 80).ids, prompts))
    assert replies == [reply_to(prompt, 80) for prompt in prompts]
    assert engine.scheduler.pool.held == 0


def test_a_long_prompt_does_not_stall_a_running_stream():
    backend = FakeBackend(pages=100, chunk=256)
    engine = engine_on(backend, speculate=False)
    stream = engine.submit(request([1, 2], 50))
    engine.step()
    run(engine, [3] * 900, 1)
    assert len(stream.tokens) == 2 + len(backend.steps)
    assert max(stop - start for step in backend.steps for start, stop in step) == 128


def test_a_failing_observer_ends_only_its_own_sequence():
    def fail(*_):
        raise ZeroDivisionError

    engine = engine_on(FakeBackend(pages=9, states=3))
    broken = engine.submit(request([1] * 70, 5, on_choice=fail))
    assert run(engine, [1] * 70, 5).ids == reply_to([1] * 70, 5)
    assert isinstance(broken.error, ZeroDivisionError)
    assert engine.scheduler.pool.held == 0


def test_the_engine_goes_on_after_an_interrupt():
    def interrupt(*_):
        raise KeyboardInterrupt

    engine = engine_on(FakeBackend(pages=9, window=20, window_pages=9, states=2))
    mate = engine.submit(request([2] * 30, 50))
    with pytest.raises(KeyboardInterrupt):
        run(engine, [1] * 70, 5, on_choice=interrupt)
    list(engine.pieces(mate))
    assert mate.reply.ids == reply_to([2] * 30, 50)
    assert run(engine, [1] * 70, 5).ids == reply_to([1] * 70, 5)
    assert engine.scheduler.pool.held == 0


@pytest.mark.parametrize("broken", [lambda value, positions: 1 / 0, lambda value, positions: None])
def test_a_failing_patch_ends_only_its_own_sequence(broken):
    model = nextoken.load("toy", backend="reference")
    patches = [{"blocks.1.hook_mlp_out": patch} for patch in (broken, lambda value, positions: -value)]
    failing, mate = (model.stream("Explain RAG", max_tokens=5, patches=patch) for patch in patches)
    failing.start()
    assert mate.reply == model.generate("Explain RAG", max_tokens=5, patches=patches[1])
    with pytest.raises((ZeroDivisionError, nextoken.OptionError)):
        next(failing)
    assert model.engine.scheduler.pool.held == 0


def test_a_cancelled_sequence_leaves_the_middle_of_the_queue():
    engine = engine_on(FakeBackend(pages=9))
    first, second, third = (engine.submit(request([1, 2], 5)) for _ in range(3))
    engine.cancel(second)
    assert list(engine.scheduler.waiting) == [first, third]
