import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import constants
from support.batch_files import LINES, read, write
from support.serving import until

from nextoken.batch import cluster, output
from nextoken.batch.job import Job

FORMAT_1 = Path(__file__).parent / "format1"  # as the first release left a job that was killed
LONG = {"prompt": "a" * 200, "max_tokens": 2}
SMALL_CACHE = "--cache-bytes", 70_000


def change_a_weight(folder):
    """The file keeps its size and its time."""
    status = (file := folder / "model.safetensors").stat()
    data = bytearray(file.read_bytes())
    data[-2] ^= 1
    file.write_bytes(data)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "model")


def test_it_resumes_from_any_byte(batch, source, target):
    batch(source, target)
    whole = target.read_bytes()
    end = whole.index(b"\n")
    for size in (0, 1, 30, 100, end, end + 1, end + 2, len(whole) - 1, len(whole)):
        target.write_bytes(whole[:size])
        assert batch(source, target).status == 0
        assert target.read_bytes() == whole


def test_it_resumes_after_a_kill(batch, long_job, target, tiny_folder):
    source, expected = long_job
    command = [sys.executable, "-m", "nextoken", "batch", "-m", tiny_folder, "--threads", "1", source, target]
    with subprocess.Popen(command) as process:
        until(lambda: target.exists() and target.stat().st_size > 10_000)
        process.kill()
    assert target.stat().st_size < len(expected)
    assert "were there already" in batch(source, target, "--threads", 1).err
    assert target.read_bytes() == expected


def test_it_never_overwrites_another_jobs_output(batch, source, target, tmp_path):
    batch(source, target)
    whole = target.read_bytes()
    for arguments in (
        [write(tmp_path / "changed", [*LINES[:3], {"prompt": "other"}]), target],
        [write(tmp_path / "shorter", LINES[:2]), target],
        [source, target, "--temperature", 0.3],
        [source, target, "-m", "toy"],
        [target, target],
    ):
        run = batch(*arguments)
        assert (run.status, target.read_bytes()) == (1, whole)
        assert "not this job's output" in run.err
    target.write_text("my notes, with no line end")
    assert (batch(source, target).status, target.read_text()) == (1, "my notes, with no line end")


def test_two_jobs_cannot_write_one_file(batch, source, target):
    with output.opened(target, Job("toy")):
        assert "Another job" in batch(source, target).err
    assert batch(source, target).status == 0
    assert sorted(target.parent.iterdir()) == [source, target]


def test_it_goes_by_the_models_contents(batch, source, target, folder):
    batch(write(source, LINES[:1]), target, "-m", folder)
    os.utime(folder / "model.safetensors", (1, 1))
    assert batch(write(source, LINES[:2]), target, "-m", folder, "--backend", "cpu").status == 0
    assert "another model or back end" in batch(write(source, LINES), target, "-m", folder, "--backend=reference").err
    change_a_weight(folder)
    assert "another model or back end" in batch(source, target, "-m", folder).err
    assert len(read(target)) == 2


def test_it_does_not_follow_the_hubs_main(batch, source, target, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    root = tmp_path / "models--some--model"
    (root / "refs").mkdir(parents=True)
    shutil.copytree(tiny_folder, root / "snapshots" / ("a" * 40))
    change_a_weight(shutil.copytree(tiny_folder, root / "snapshots" / ("b" * 40)))
    (root / "refs/main").write_text("a" * 40)
    assert batch(write(source, LINES[:2]), target, "-m", "some/model").status == 0
    (root / "refs/main").write_text("b" * 40)
    assert "another model or back end" in batch(write(source, LINES), target, "-m", "some/model").err


def test_a_worker_must_have_the_drivers_model(folder):
    job = Job(str(folder)).pinned()
    change_a_weight(folder)
    result = cluster.Worker(job, {"source": str(folder), "threads": 1})({"lines": b""})
    assert (result["rows"], f"this job began with {job.fingerprint}" in result["failure"]) == ("", True)


def test_an_output_of_the_first_release_resumes(batch, target):
    """Users keep these files. Its good rows stay as they are, though two of them share a custom_id."""
    old = (FORMAT_1 / "out.jsonl").read_text().splitlines()
    job = FORMAT_1 / "in.jsonl", shutil.copy(FORMAT_1 / "out.jsonl", target), "-m", "toy", "--max-tokens", 3
    assert "6 rows" in (err := batch(*job).err)
    assert "(3 were there already), 0 with errors" in err
    assert "Lines 1 and 2 have the same custom_id" in err
    new = target.read_text().splitlines()
    assert (new[:2], new[3], read(target)[2]["text"]) == (old[:2], old[3], " a a")
    assert "6 were there already" in batch(*job).err


def test_keys_stay_as_they_were_released(tmp_path):
    """If this fails, a release could no longer resume the last one's jobs."""
    (tmp_path / "model.safetensors").write_text("12345")
    os.utime(tmp_path / "model.safetensors", (1_700_000_000, 1_700_000_000))
    job = Job(str(tmp_path), {"precision": "q8"}, {"max_tokens": 3, "stop": []}, "m", "cpu-0123456789abcdef")
    assert (job.unpinned_key("{}"), job.key("{}")) == ("3b6c350dbcb584ce", "350692f248f1a456")
    assert Job("toy", {"backend": "reference"}).pinned().fingerprint == "reference-5d3a9e8d7bf85505"


@pytest.fixture
def starved(batch, source, target, tmp_path):
    """Two rows of the output lacked cache. Gives the rows of a job that had enough."""
    write(source, [LINES[0], LONG, "{", LINES[1], LONG, LINES[2]])
    batch(source, whole := tmp_path / "whole.jsonl")
    run = batch(source, target, *SMALL_CACHE)
    assert (run.status, "Raise cache_bytes" in run.err) == (1, True)
    codes = [row["error"]["code"] for row in read(target) if row["error"]]
    assert codes == ["capacity_exceeded", "invalid_request", "capacity_exceeded"]
    return whole.read_bytes().splitlines(keepends=True)


def test_rows_that_lacked_cache_are_tried_again(batch, source, target, starved):
    target.write_bytes(target.read_bytes()[:-20])
    run = batch("-", target, stdin=source.read_bytes())
    assert (run.status, target.read_bytes()) == (0, b"".join(starved))
    assert "(2 were there already), 1 with errors" in run.err
    file = target.stat().st_ino
    assert (batch(source, target).status, target.stat().st_ino) == (0, file)  # a bad line causes no rewrite


def test_the_file_holds_every_finished_row_while_others_are_tried_again(batch, source, target, starved, monkeypatch):
    before, seen, store = target.read_bytes().splitlines(keepends=True), [], output.Output.write
    monkeypatch.setattr(output, "MERGE_SECONDS", -1)
    monkeypatch.setattr(output.Output, "write", lambda *given: (store(*given), seen.append(target.read_bytes())))
    batch(source, target)
    assert seen == [b"".join(starved[:2] + before[2:])] * 2 + [b"".join(starved)]


def test_ctrl_c_keeps_the_rows_that_were_made_again(batch, source, target, starved, monkeypatch):
    before, store = target.read_bytes().splitlines(keepends=True), output.Output.write

    def interrupted(*given):
        store(*given)
        raise KeyboardInterrupt

    monkeypatch.setattr(output.Output, "write", interrupted)
    assert (batch(source, target).status, target.read_bytes()) == (130, b"".join(starved[:2] + before[2:]))


def test_a_line_that_failed_can_be_mended(batch, source, target):
    batch(write(source, [{"promt": "a"}, *LINES[1:]]), target)
    assert "(3 were there already), 0 with errors" in batch(write(source, LINES), target).err


def test_damaged_and_missing_rows_are_made_again(batch, source, target):
    batch(source, target)
    whole = target.read_bytes()
    rows = whole.splitlines(keepends=True)
    end = len(rows[0])
    spans = [(0, 9), (30, 40), (150, 160), (end - 1, end), (end - 20, end + 20), (end, 3 * end), (0, len(whole))]
    damaged = [whole[:start] + bytes(stop - start) + whole[stop:] for start, stop in spans]
    damaged += [whole[:-30] + bytes(4096), whole + bytes(9), whole.replace(b'"ids": [', b'"ids": \xff', 1)]
    damaged += [rows[0] + rows[3], rows[2], rows[0] + bytes(9) + b"\n" + b"".join(rows[1:])]
    for data in damaged:
        target.write_bytes(data)
        assert (batch(source, target).status, target.read_bytes()) == (0, whole), data
    for foreign in (b"\0\0\0 ftyp\n\0\1", b'{"my": "data"}', whole + b"my notes\n", whole + rows[0]):
        target.write_bytes(foreign)
        assert (batch(source, target).status, target.read_bytes()) == (1, foreign)


@pytest.mark.parametrize("appending", [True, False])
def test_a_full_disk_names_the_file_and_loses_nothing(batch, source, target, starved, appending):
    resource = pytest.importorskip("resource")
    if appending:
        target.write_bytes(starved[0])
    before, limits = target.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(starved[0]) + 150, limits[1]))
    try:
        run = batch(source, target)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (run.status, f"{target} cannot be written" in run.err) == (1, True)
    assert target.read_bytes().startswith(before)
    assert (batch(source, target).status, target.read_bytes()) == (0, b"".join(starved))
