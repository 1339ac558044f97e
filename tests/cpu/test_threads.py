"""The workers' life, and what happens to a model when its process forks, exits or is interrupted."""

import gc
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support.rig import assert_same_bits
from support.synthetic import ids, load, run_script

from nextoken import OptionError
from nextoken.system.allocation import HUGE_PAGE, Sparse


def started_by(action):
    before = set(threading.enumerate())
    return action(), [thread for thread in threading.enumerate() if thread not in before]


def used_model():
    model = load(threads=4, speculate=False)
    model.generate(ids(20), max_tokens=5)
    return model


def eventually(condition):
    return any(condition() or time.sleep(0.05) for _ in range(600))


def test_a_worker_that_waits_for_the_gil_to_fall_asleep_is_woken():
    model, entries, interval = load(threads=2, speculate=False), [], sys.getswitchinterval()
    pool = model.engine.backend.thread_pool
    native = pool._loop
    pool._loop = lambda control, thread: (entries.append(thread), native(control, thread))
    model.logits(ids(5))
    assert eventually(lambda: 1 in entries)
    sys.setswitchinterval(5)
    try:
        model.logits(ids(5, seed=1))
        before, until = entries.count(1), time.monotonic() + 0.1
        while time.monotonic() < until:  # the worker leaves the native loop meanwhile
            pass
        model.logits(ids(5, seed=2))
    finally:
        sys.setswitchinterval(interval)
    assert eventually(lambda: entries.count(1) > before)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads each thread's own counters")
def test_idle_workers_sleep_and_wake_again():
    model, workers = started_by(used_model)
    assert len(workers) == 3

    def switches():  # a thread that spins, yields or sleeps briefly is either running or being switched
        threads = [psutil.Process(worker.native_id) for worker in workers]
        return [thread.num_ctx_switches() if thread.status() == psutil.STATUS_SLEEPING else None for thread in threads]

    def asleep():
        before = switches()
        time.sleep(0.1)
        return None not in before and before == switches()

    assert eventually(asleep)
    before = switches()
    model.logits(ids(300))
    assert eventually(lambda: all(now != then for now, then in zip(switches(), before, strict=True)))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux is asked")
def test_an_idle_worker_backs_memory_and_changes_none_of_it():
    model, memory = used_model(), Sparse(64, HUGE_PAGE // 2)
    memory.reach(3)
    memory.rows[:] = 7
    done, resident = threading.Event(), psutil.Process().memory_info().rss
    model.engine.backend.thread_pool.when_idle([*memory.prefaults(1000), done.set])
    model.logits(ids(3))
    assert done.wait(30)
    assert psutil.Process().memory_info().rss > resident + 25 * HUGE_PAGE
    assert (memory.rows == 7).all()
    assert memory.prefaults(1000) == []


def test_workers_end_with_their_model():
    model, workers = started_by(used_model)
    del model
    gc.collect()
    assert workers
    assert eventually(lambda: not any(worker.is_alive() for worker in workers))


def test_too_many_threads():
    with pytest.raises(OptionError, match="threads is 100000; the limit is"):
        load(threads=100_000)


@pytest.mark.parametrize("shared", [False, True], ids=["two models", "one model"])
def test_two_threads_at_once(shared):
    first = load(threads=2)
    models = [first, first if shared else load("learned", precision="q8", threads=3)]

    def replies(model):
        return [model.generate(ids(40, seed), max_tokens=40, ignore_end=True) for seed in range(6)]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(replies, models)) == list(map(replies, models))


def test_many_short_steps_on_more_threads_than_cores():
    model, prompt = load(threads=7, speculate=False), ids(5)
    expected = load(threads=1).logits(prompt)
    for turn in range(500):
        assert_same_bits(model.logits(prompt), expected)
        if turn % 100 == 0:
            time.sleep(0.02)  # so that some steps meet workers that are falling asleep


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork here")
def test_a_forked_child_and_its_parent_both_go_on():
    script = """
        import os, sys
        model = load(threads=3)
        expected = model.generate(ids(70), max_tokens=20)
        child = os.fork()
        model.generate(ids(100, seed=bool(child) + 1), max_tokens=20)
        same = model.generate(ids(70), max_tokens=20) == expected
        if not child:
            sys.exit(0 if same else 1)
        print(same, os.waitpid(child, 0)[1])
    """
    assert run_script(script) == "True 0"


def test_exit_while_other_threads_are_running_models():
    script = """
        import threading
        running = threading.Semaphore(0)
        def work(model):
            while True:
                model.logits(ids(1000))
                running.release()
        for _ in range(2):
            threading.Thread(target=work, args=[load(threads=3)], daemon=True).start()
        print(all(running.acquire() for _ in range(6)))
    """
    assert run_script(script) == "True"


@pytest.mark.skipif(sys.platform == "win32", reason="no interval timer here")
def test_ctrl_c_leaves_the_model_usable():
    script = """
        import signal
        model = load(threads=3)
        model.warm()
        expected = model.generate(ids(300), max_tokens=20)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for turn in range(40):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.0002 * (turn + 1))
                for _ in range(10_000):
                    model.generate(ids(100, turn), max_tokens=200, ignore_end=True)
            except KeyboardInterrupt:
                assert model.generate(ids(300), max_tokens=20) == expected
        print("usable")
    """
    assert run_script(script) == "usable"


def test_an_interrupt_at_any_line_of_a_step_leaves_no_stale_address():
    """Steps of a new size or plan move memory that native code points into. Each line that does so is interrupted."""
    script = """
        import itertools, sys
        from nextoken.graph.edits import Edits

        def step(model, count):
            plan = model.engine.editor.prepare(Edits())
            return model.engine.backend.step(plan, [segment(ids(count), 0, range(5), count)])[0].logits.tobytes()

        def interrupt(frame, event, _):
            file = frame.f_code.co_filename
            if not file.endswith(("backend.py", "program.py", "threads.py", "kvcache.py", "table.py")):
                return None
            if frame.f_code.co_name in ("__init__", "stop"):  # a half-made object is dropped; a finaliser cannot raise
                return None
            if event == "line" and (file, frame.f_lineno) not in tried:
                tried.add((file, frame.f_lineno))
                raise KeyboardInterrupt
            return interrupt

        expected = {count: step(load(), count) for count in (1, 300)}
        for warm in (False, True):
            tried = set()
            for turn in itertools.count():
                model = load(threads=2, speculate=False)
                if warm:
                    step(model, 1)
                try:
                    sys.settrace(interrupt)
                    step(model, 300)
                    break
                except KeyboardInterrupt:
                    assert all(step(model, count) == expected[count] for count in (300, 1))
                finally:
                    sys.settrace(None)
        print(turn > 30)
    """
    assert run_script(script) == "True"


@pytest.mark.skipif(sys.platform != "linux", reason="it is Linux that counts reserved memory")
def test_a_process_with_many_models_can_still_fork():
    """Each reserves half of the free memory for its cache."""
    script = """
        import os
        models = [load("learned") for _ in range(12)]
        if not (child := os.fork()):
            os._exit(0)
        print(os.waitpid(child, 0)[1])
    """
    assert run_script(script) == "0"
