"""Memory and processors: what the machine and its container allow."""

import os
from types import SimpleNamespace

import psutil
import pytest
from support.synthetic import ids, load

from nextoken import CapacityError
from nextoken.backends import cgroups, memory
from nextoken.backends.cpu import threads


@pytest.fixture
def container(tmp_path, monkeypatch):
    """A machine of 16 cores, each with two hardware threads, and 64 GB. Call it with the cgroup files to lay out."""
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(32), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 32)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 32 if logical else 16)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=64 * 10**9))

    def lay_out(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return lay_out


V1 = {"membership": "5:memory:/job\n4:cpu,cpuacct:/job\n3:cpuset:/\n0::/", "cpu/job/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("files", "count"),
    [
        ({}, 16),
        ({"membership": "0::/", "cpu.max": "max 100000"}, 16),
        ({"membership": "0::/", "cpu.max": "250000 100000"}, 3),
        ({"membership": "0::/", "cpu.max": "1000 100000"}, 1),
        ({"membership": "0::/", "cpu.max": "6400000 100000"}, 16),
        ({"membership": "0::/", "cpu.max": ""}, 16),
        ({"membership": "0::/a/b:c", "a/b:c/cpu.max": "800000 100000", "a/cpu.max": "200000 100000"}, 2),
        ({"membership": "0::/the/hosts/path", "cpu.max": "400000 100000"}, 4),
        (V1 | {"cpu/job/cpu.cfs_quota_us": -1}, 16),
        (V1 | {"cpu/job/cpu.cfs_quota_us": 500000}, 5),
    ],
)
def test_default_threads(container, files, count):
    container(files)
    assert threads.default_threads() == count


@pytest.mark.parametrize(
    ("files", "limit"),
    [
        ({"membership": "0::/", "memory.max": "max"}, None),
        ({"membership": "0::/a/b", "a/b/memory.max": "max", "a/memory.max": 30 * 10**9}, 30 * 10**9),
        (V1 | {"memory/job/memory.limit_in_bytes": 2**63 - 4096}, None),
        (V1 | {"memory/job/memory.limit_in_bytes": 20 * 10**9}, 20 * 10**9),
    ],
)
def test_available_memory(container, files, limit):
    container(files)
    expected = limit - psutil.Process().memory_info().rss if limit else 64 * 10**9
    assert memory.available() == pytest.approx(expected, abs=5e7)


def test_a_model_larger_than_memory_names_both_sizes_and_what_would_fit(monkeypatch):
    sizes = {name: load(precision=name, speculate=False).engine.backend.weight_bytes for name in ("exact", "q8", "q4")}
    assert sizes["exact"] > sizes["q8"] > sizes["q4"]
    for free, cure in [(sizes["exact"] - 1, "q8 would fit"), (sizes["q8"] - 1, "q4 would fit"), (0, "smaller model")]:
        monkeypatch.setattr(memory, "available", lambda free=free: free)
        needs = f"need {memory.show(sizes['exact'])} of memory, and {memory.show(free)} is available"
        with pytest.raises(CapacityError, match=f"{needs}.*{cure}"):
            load()


def test_a_cache_too_small_for_one_page_or_for_the_prompt():
    with pytest.raises(CapacityError, match="cache_bytes"):
        load(cache_bytes=100)
    model = load("learned", cache_bytes=2 * load("learned").engine.backend.page_bytes)
    with pytest.raises(CapacityError, match=r"needs 200 positions.*holds 128"):
        model.generate(ids(200))
    assert len(model.generate(ids(100), max_tokens=20, ignore_end=True).ids) == 20


def test_a_cache_larger_than_memory_is_only_a_cap():
    assert load(cache_bytes=10**18).generate(ids(5), max_tokens=3) == load().generate(ids(5), max_tokens=3)
