"""Memory and processors: what the machine and its container allow."""

import ctypes
import gc
import mmap
import os
import sys
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from support.synthetic import ids, load

from nextoken import CapacityError, OptionError
from nextoken.backends.cpu.runtime import thread_pool
from nextoken.system import allocation, cgroups, memory


def pretend(monkeypatch, module, platform):
    monkeypatch.setattr(module, "sys", SimpleNamespace(platform=platform, byteorder=sys.byteorder))


@pytest.fixture
def container(tmp_path, monkeypatch):
    """A machine of 16 cores, each with two hardware threads, and 64 GB. Call it with the cgroup files to lay out."""
    for module in (memory, thread_pool):
        pretend(monkeypatch, module, "linux")
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(32), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 32)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 32 if logical else 16)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=64 * 10**9))

    def lay_out(files):
        if os.name == "nt" and ":" in "".join(files):
            pytest.skip("Windows allows no colon in a file's name")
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
    assert thread_pool.default_threads() == count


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


@pytest.mark.parametrize(
    ("levels", "count"),
    [
        ({"Performance": 4, "Efficiency": 6}, 4),
        ({"Super": 5, "Performance": 10}, 15),
        ({"Super": 2, "Performance": 4, "Efficiency": 6}, 6),
        ({"Standard": 8}, 8),
        ({}, 16),
    ],
)
def test_a_macs_efficiency_cores_get_no_threads(container, monkeypatch, levels, count):
    values = {"hw.nperflevels": bytes(ctypes.c_int(len(levels)))} if levels else {}
    for level, (name, cores) in enumerate(levels.items()):
        values[f"hw.perflevel{level}.name"] = f"{name}\0".encode()
        values[f"hw.perflevel{level}.physicalcpu"] = bytes(ctypes.c_int(cores))

    def sysctlbyname(name, target, size, *_):
        if (value := values.get(name.decode())) is None:
            return -1
        target.raw, size.contents.value = value, len(value)
        return 0

    pretend(monkeypatch, thread_pool, "darwin")
    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(sysctlbyname=sysctlbyname))
    assert thread_pool.default_threads() == count


def test_a_mac_can_spare_the_pages_that_others_have_used_lately(container, monkeypatch):
    pretend(monkeypatch, memory, "darwin")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2 * 10**9, active=3 * 10**9))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=10**9))
    assert memory.available() == 4 * 10**9


class Kernel32:
    """Windows's two calls, on ordinary memory. `full` refuses to commit any more."""

    def __init__(self):
        self.blocks, self.committed, self.full = {}, {}, False

    def VirtualAlloc(self, address, size, action, _):
        if action == allocation.MEM_RESERVE:
            block = np.frombuffer(mmap.mmap(-1, size), np.uint8)
            self.blocks[block.ctypes.data], self.committed[block.ctypes.data] = block, np.zeros(size, bool)
            return block.ctypes.data
        start = max(start for start in self.blocks if start <= address)
        self.committed[start][address - start :][:size] = not self.full
        return None if self.full else address

    def VirtualFree(self, address, *_):
        del self.blocks[address]


@pytest.fixture
def kernel32(monkeypatch):
    system = Kernel32()
    pretend(monkeypatch, allocation, "win32")
    monkeypatch.setattr(allocation, "_kernel32", lambda: system)
    return system


@pytest.mark.parametrize("name", ["rotary", "hybrid"])
def test_windows_commits_the_cache_as_it_is_written_and_gets_it_back(kernel32, name):
    model = load(name, cache_bytes=20 * 10**6)
    assert not any(committed.any() for committed in kernel32.committed.values())
    for prompt in (ids(100), ids(100) + ids(50, 1), ids(90) + ids(5, 2)):
        model.generate(prompt, max_tokens=3)
    assert not any(block[~kernel32.committed[start]].any() for start, block in kernel32.blocks.items())
    assert 0 < sum(committed.sum() for committed in kernel32.committed.values()) < 4 * 10**6
    del model
    gc.collect()
    assert not kernel32.blocks


def test_a_model_outlives_a_full_paging_file(kernel32):
    model, kernel32.full = load(cache_bytes=10**7), True
    with pytest.raises(CapacityError, match="paging file"):
        model.generate(ids(5), max_tokens=3)
    kernel32.full = False
    assert model.generate(ids(5), max_tokens=3) == load(cache_bytes=10**7).generate(ids(5), max_tokens=3)


@pytest.mark.parametrize(
    ("value", "count", "shown"),
    [
        (np.int64(12), 12, "12 B"),
        ("4096", 4096, "4.1 kB"),
        ("7b", 7, "7 B"),
        ("1GB", 10**9, "1.0 GB"),
        ("4.35 gb", 4_350_000_000, "4.3 GB"),
        ("512MiB", 2**29, "536.9 MB"),
        ("0.5Ki", 512, "512 B"),
        ("2T", 2 * 10**12, "2.0 TB"),
    ],
)
def test_sizes_are_read_and_shown(value, count, shown):
    assert memory.byte_count("limit", value) == count
    assert memory.show(count) == shown


@pytest.mark.parametrize("value", [0, -1, True, 1.5, "", "GB", "0GB", "-1GB", "1.5", "1,5GB", "1iB", "1PB", "9" * 30])
def test_what_is_no_size_is_refused(value):
    with pytest.raises(OptionError, match=r"limit must be .* such as 500MB"):
        memory.byte_count("limit", value)


def test_a_model_larger_than_memory_names_both_sizes_and_what_would_fit(monkeypatch):
    names = "exact", "q8", "q6", "q4"
    sizes = {name: load(precision=name, speculate=False).engine.backend.weight_bytes for name in names}
    cures = [(sizes[larger] - 1, f"{smaller} would fit") for larger, smaller in pairwise(names)]
    for free, cure in [*cures, (0, "smaller model")]:
        monkeypatch.setattr(memory, "available", lambda free=free: free)
        needs = f"need {memory.show(sizes['exact'])} of memory, and {memory.show(free)} is available"
        with pytest.raises(CapacityError, match=f"{needs}.*{cure}"):
            load()


def test_a_cache_too_small_for_one_page_or_for_the_prompt():
    with pytest.raises(CapacityError, match="cache_bytes"):
        load(cache_bytes=100)
    model = load("learned", cache_bytes=2 * load("learned").engine.backend.layout.least_bytes)
    with pytest.raises(CapacityError, match=r"needs 200 positions.*holds 128"):
        model.generate(ids(200))
    assert len(model.generate(ids(100), max_tokens=20, ignore_end=True).ids) == 20


def test_a_cache_larger_than_memory_is_only_a_cap():
    assert load(cache_bytes=10**18).generate(ids(5), max_tokens=3) == load().generate(ids(5), max_tokens=3)
