"""Ctrl-C and fork, while other threads or other streams are using the model."""
# ruff: noqa: B023

import dis
import itertools
import os
import sys
import threading

import pytest
from support.fake_backend import HOOK, FakeBackend, engine_on, reply_to, request
from support.synthetic import run_script

from nextoken.engine.stream import Stream


def interrupt_at(count):
    """A trace function that raises KeyboardInterrupt at the engine's `count`-th line, as a signal would."""
    lines = itertools.count()

    def trace(frame, event, _):
        if f"nextoken{os.sep}engine" not in frame.f_code.co_filename:
            return None
        # Python handles no signal on the way out of a `with` block, which starts by loading constants.
        possible = dis.opname[frame.f_code.co_code[frame.f_lasti]] != "LOAD_CONST"
        if event == "line" and possible and next(lines) == count:
            raise KeyboardInterrupt
        return trace

    return trace


def interrupted(count, work):
    try:
        sys.settrace(interrupt_at(count))
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


def on_a_thread(work):
    results = []
    (thread := threading.Thread(target=lambda: results.append(work()), daemon=True)).start()
    thread.join(60)
    return results[0]


@pytest.mark.parametrize("backend", [{"pages": 8}, {"window": 5, "window_pages": 8, "states": 4}], ids=str)
def test_ctrl_c_at_any_line_spares_other_threads(backend):
    calls = []

    def patch(value, positions):
        calls.extend(positions.tolist())
        return value

    for count in itertools.count():
        engine = engine_on(FakeBackend(**backend))
        calls.clear()
        plain, patched = Stream(engine, request([1, 2], 6)), Stream(engine, request([3], 6, patches={HOOK: patch}))
        on_a_thread(lambda: (next(plain), next(patched)))
        own = Stream(engine, request([4, 5], 2))
        if not interrupted(count, lambda: own.reply):
            break
        assert on_a_thread(lambda: plain.reply.ids) == reply_to([1, 2], 6)
        assert on_a_thread(lambda: patched.reply.ids) == reply_to([3], 6, patched=True)
        assert calls == list(range(6))
    assert count > 30


def test_ctrl_c_in_the_back_end_spares_the_same_threads_other_streams(monkeypatch):
    engine = engine_on(backend := FakeBackend(pages=8))
    next(paused := Stream(engine, request([1, 2], 20)))

    def step(plan, segments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(backend, "step", step)
        with pytest.raises(KeyboardInterrupt):
            next(Stream(engine, request([4], 5)))
    assert paused.reply.ids == reply_to([1, 2], 20)
    assert engine.scheduler.pool.held == 0


@pytest.mark.skipif(sys.platform == "win32", reason="no interval timer here")
def test_real_signals_spare_another_thread():
    script = """
        import signal, threading
        model = load(threads=2)
        def reply():
            return model.generate(ids(50), max_tokens=60, ignore_end=True, temperature=1, seed=3)
        expected, replies, going = reply(), [], True
        def work():
            while going:
                replies.append(reply())
        (thread := threading.Thread(target=work)).start()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for turn in range(30):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.001 * (turn + 1))
                while True:
                    model.generate(ids(100, turn), max_tokens=200, ignore_end=True)
            except KeyboardInterrupt:
                pass
        going = False
        thread.join()
        print(len(replies) > 0, all(one == expected for one in replies))
    """
    assert run_script(script) == "True True"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork here")
def test_a_fork_while_another_thread_generates():
    script = """
        import os, signal, threading, time
        model = load(threads=2)
        expected = model.generate(ids(70), max_tokens=20)
        def work():
            for turn in range(10**6):
                model.generate(ids(200, turn), max_tokens=100, ignore_end=True)
        threading.Thread(target=work, daemon=True).start()
        statuses = []
        for turn in range(8):
            time.sleep(0.003 * turn)
            if not (child := os.fork()):
                signal.alarm(60)
                os._exit(model.generate(ids(70), max_tokens=20) != expected or model.engine.busy)
            statuses.append(os.waitpid(child, 0)[1])
        print(set(statuses), model.generate(ids(70), max_tokens=20) == expected)
    """
    assert run_script(script) == "{0} True"
