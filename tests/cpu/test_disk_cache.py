"""A missing, stale, damaged or read-only cache only costs time."""

import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.rig import assert_same_bits
from support.synthetic import ids, load, run_script

from nextoken.backends.cpu import sources
from nextoken.system import disk_cache

DATA = bytes(range(256)) * 5000  # more than one block
DAMAGE = {
    "a flipped bit": lambda data: data[:700] + bytes([data[700] ^ 1]) + data[701:],
    "cut off": lambda data: data[: len(data) // 2],
    "one byte short": lambda data: data[:-1],
    "grown": lambda data: data + b"\0",
    "empty": lambda data: b"",
    "zeros": lambda data: bytes(len(data)),
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NEXTOKEN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def store(name, data=DATA):
    disk_cache.write(file := disk_cache.path("weights", name), [data[:10], data[10:]])
    return file


def logits(fingerprint="first", **options):
    """And whether the weights had to be prepared."""
    calls = []
    model = load(fingerprint=fingerprint, precision="q8", progress=lambda *call: calls.append(call), **options)
    return model.logits(ids(30)), bool(calls)


def test_what_is_written_is_read_and_only_by_its_owner(folder):
    assert disk_cache.read(disk_cache.path("weights", "a")) is None
    assert disk_cache.read(store("a")) == DATA
    assert os.name == "nt" or not folder.stat().st_mode & 0o077


def test_an_entry_under_another_name_is_not_taken(folder):
    assert disk_cache.read(store("a").replace(disk_cache.path("weights", "b"))) is None


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_damaged_weights_are_made_again(folder, damage):
    expected, _ = logits()
    (file,) = (folder / "weights").iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert disk_cache.read(file) is None
    for again in (True, False):
        got, prepared = logits()
        assert prepared == again
        assert_same_bits(got, expected)


def test_changed_weights_are_not_taken_from_the_cache(folder):
    def halve(arrays):
        arrays["unembed"] /= 2

    logits()
    assert_same_bits(logits("second", change=halve)[0], logits(None, change=halve)[0])


def test_processes_fill_a_cold_cache_together_and_damaged_code_is_never_run(folder):
    script = "import nextoken; print(nextoken.load('toy', backend='cpu', speculate=False).logits('Explain RAG'))"
    with ThreadPoolExecutor(2) as pool:
        (expected,) = set(pool.map(run_script, [script] * 2))
    files = sorted((folder / "code").iterdir())
    assert {file.suffix for file in files} == {".nextoken"}
    for file, damage in zip(files, DAMAGE.values(), strict=False):
        file.write_bytes(damage(file.read_bytes()))
    assert run_script(script) == expected
    assert all(map(disk_cache.read, files))


def test_readers_see_whole_entries_while_others_write(folder):
    file = store("a")

    def work(number):
        store("a", DATA[number:])
        return disk_cache.read(file)

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(work, range(40))) <= {None, *(DATA[number:] for number in range(40))}
    assert disk_cache.read(file)
    assert list(file.parent.iterdir()) == [file]


def test_a_file_where_the_folder_should_be(folder):
    folder.write_text("mine")
    assert_same_bits(logits()[0], logits(None)[0])
    assert (disk_cache.entries(), disk_cache.clear(), folder.read_text()) == ([], 0, "mine")


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC])
def test_a_read_only_or_full_disk(folder, monkeypatch, code):
    """File modes do not stop root, so the system's refusal is played."""
    expected, _ = logits()
    before, real_open = disk_cache.entries(), Path.open

    def refuse(*_, **__):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "utime", refuse)
    if code == errno.EROFS:
        monkeypatch.setattr(
            Path, "open", lambda file, mode="r", **kw: (real_open if "r" in mode else refuse)(file, mode, **kw)
        )
    else:
        monkeypatch.setattr(Path, "replace", refuse)
    for fingerprint, prepared in (("first", False), ("second", True), ("second", True)):
        got = logits(fingerprint)
        assert_same_bits(got[0], expected)
        assert got[1] == prepared
    assert disk_cache.entries() == before


def test_the_cap_drops_what_was_used_longest_ago(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "LIMIT", 3.5 * len(DATA))
    files = {name: store(name) for name in "abc"}
    for age, file in enumerate(files.values()):
        os.utime(file, (age, age))
    disk_cache.read(files["a"])
    files["d"], files["too large"] = store("d"), store("too large", DATA * 4)
    assert [name for name, file in files.items() if file.exists()] == ["a", "c", "d"]


def test_a_dead_writers_leavings_are_swept(folder):
    file = store("a")
    old, recent = (file.with_name(f"{file.name}.1-{number}") for number in (1, 2))
    old.write_bytes(DATA)
    recent.write_bytes(DATA)
    os.utime(old, (0, 0))
    store("b")
    assert (old.exists(), recent.exists()) == (False, True)


def test_clearing_spares_other_files(folder):
    size = store("a").stat().st_size
    (folder / "weights" / "mine.txt").write_text("mine")
    assert disk_cache.clear() == size
    assert [file.name for file in (folder / "weights").iterdir()] == ["mine.txt"]


def test_an_edit_of_any_module_that_packing_imports_changes_the_key(tmp_path, monkeypatch):
    script = (
        "import sys, nextoken.checkpoint.gguf, nextoken.backends.cpu.calibration\n"
        "print(*(m.__file__ for n, m in sys.modules.items() if n.startswith('nextoken')), sep='\\n')"
    )
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    names = [Path(file).relative_to(sources.PACKAGE) for file in imported]
    assert Path("backends/cpu/kernels/matmul.py") in names
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    monkeypatch.setattr(sources, "PACKAGE", tmp_path)
    monkeypatch.setattr(sources, "_digest", sources._digest.__wrapped__)
    keys = {sources.source_digest.__wrapped__()}
    for name in names:
        (tmp_path / name).write_text(str(name))
        keys.add(sources.source_digest.__wrapped__())
    assert len(keys) == len(names) + 1
