"""Several models in one server."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.cli import run_cli
from support.serving import TEXT, serve

import nextoken
from nextoken.server import driver
from nextoken.server.app import create_app
from nextoken.server.sharing import load_together
from nextoken.server.work import Work
from nextoken.system import memory


def cache_bytes(model):
    return sum(blocks.number * blocks.size for blocks in model.engine.backend.layout.blocks)


def test_each_request_gets_the_model_that_it_names(tiny, tiny_folder):
    models = {"tiny": tiny, "toy": nextoken.load("toy")}
    arguments = "-m", tiny_folder, "-m", "toy", "--name", "tiny", "--name", "toy", "--threads", 2, "--context", 1024
    with serve(*arguments) as server, ThreadPoolExecutor(6) as pool:

        def text(name):
            body = {"model": name, "prompt": "Explain RAG", "temperature": 0, "max_tokens": 30}
            response = server.json(TEXT, body)
            return response["model"], response["choices"][0]["text"]

        expected = {
            name: model.generate("Explain RAG", max_tokens=30, repetition_penalty=1).text
            for name, model in models.items()
        }
        names = ["toy", "tiny"] * 6
        assert list(pool.map(text, names)) == [(name, expected[name]) for name in names]
        assert text(None) == ("tiny", expected["tiny"])
        listed = [(card["id"], card["max_model_len"]) for card in server.json("/v1/models")["data"]]
        assert listed == [("tiny", 1024), ("toy", min(models["toy"].context, 1024))]
        refused = server.call(TEXT, {"model": "other", "prompt": "a"})
        assert refused.status == 404
        assert "'tiny' or 'toy'" in json.loads(refused.text)["error"]["message"]
        assert 'nextoken_request_seconds_count{model="toy"} 6.0' in server.call("/metrics").text


def test_they_share_their_worker_threads(tiny_folder):
    models = {name: nextoken.load(tiny_folder, threads=3, speculate=False) for name in "ab"}
    create_app(models)
    before = set(threading.enumerate())
    assert len({model.generate("Hello", max_tokens=5).text for model in models.values()}) == 1
    assert len(set(threading.enumerate()) - before) == 2


@pytest.mark.parametrize("asked", [None, 30 << 20])
def test_they_share_one_budget(tiny, tiny_folder, monkeypatch, asked):
    def load(source, size):
        return nextoken.load(source, cache_bytes=size)

    weights = tiny.engine.backend.weight_bytes
    monkeypatch.setattr(memory, "available", lambda: 3 * weights + (120 << 20))
    for model in load_together(load, [tiny_folder] * 3, asked):
        assert 0.95 < cache_bytes(model) / ((asked or 60 << 20) / 3) <= 1
        assert model.engine.scheduler.pool.size == model.engine.backend.layout.blocks[0].number
    monkeypatch.setattr(memory, "available", lambda: 3 * weights - 1)
    with pytest.raises(nextoken.CapacityError, match="Together"):
        load_together(load, [tiny_folder] * 3, asked)


def test_a_slow_model_does_not_set_the_pace_of_a_fast_one(tiny_folder, monkeypatch):
    models, steps = [nextoken.load(tiny_folder, threads=1, speculate=False) for _ in range(2)], []
    monkeypatch.setattr(driver, "perf_counter", lambda: sum(steps) / 1000)
    for model, cost in zip(models, (10, 1), strict=True):
        monkeypatch.setattr(model.engine, "step", lambda s=model.engine.step, c=cost: (steps.append(c), s()))
    Work(models[0], [models[0].request("a", max_tokens=50, ignore_end=True)]).submit()

    async def visit():
        stepping = driver.Driver(model.engine for model in models)
        await stepping.start(Work(models[1], [models[1].request("a", max_tokens=40, ignore_end=True)])).news.wait()
        stepping.close()

    asyncio.run(visit())
    last = len(steps) - steps[::-1].index(1)
    assert steps[:last].count(10) == 4


@pytest.mark.parametrize(
    ("more", "says"),
    [
        ([], "no two alike"),
        (["--name", "a"], "once for each"),
        (["--name", "a", "--name", "b", "--draft", "toy"], "--draft"),
    ],
)
def test_options_that_do_not_go_with_several(capsys, more, says):
    run = run_cli(capsys, "serve", "--port", 0, "-m", "toy", "-m", "toy", *more)
    assert run.status == 1
    assert says in run.err
