"""A model's identity follows its content, and so does all that the disk cache keeps of it."""

import os
import shutil
from dataclasses import dataclass

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.tiny import edit_json

import nextoken
from nextoken.checkpoint import digests, files, open_checkpoint
from nextoken.checkpoint.stored import Entry
from nextoken.system import disk_cache

WEIGHTS = "model.safetensors"


@pytest.fixture
def settled(monkeypatch):
    """As if every file had been written long ago."""
    monkeypatch.setattr(digests, "SETTLED", -1)


def identity(source):
    return open_checkpoint(source).identity


def flip_a_bit(path):
    """In place, between the sampled bytes, and keeping the size and the time of modification."""
    before, data = path.stat(), bytearray(path.read_bytes())
    data[-4] ^= 1
    while path.stat().st_ctime_ns == before.st_ctime_ns and os.name != "nt":
        path.write_bytes(data)
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_identities_in_users_files_stay_valid():
    @dataclass
    class Later:
        width: int
        added: bool = False

    assert open_checkpoint("toy").network_identity == "b35e26d2c88719c2"
    assert digests.digest(Later(3)) == digests.digest({"width": 3}) != digests.digest(Later(3, True))


def test_it_is_the_same_wherever_and_however_the_model_is_kept(llama, tmp_path):
    expected, copy = identity(llama), shutil.copytree(llama, tmp_path / "copy")
    assert identity(copy) == expected
    tensors = load_file(copy / WEIGHTS)
    (copy / WEIGHTS).unlink()
    shards = {name: f"{number}.safetensors" for number, name in enumerate(tensors)}
    for name, shard in shards.items():
        save_file({name: tensors[name]}, copy / shard)
    (copy / f"{WEIGHTS}.index.json").write_text("{}")
    edit_json(copy / f"{WEIGHTS}.index.json", weight_map=shards)
    edit_json(copy / "config.json", transformers_version="0")
    assert identity(copy) == expected


def test_it_changes_with_one_bit_at_the_same_size_and_time(llama, settled):
    before = identity(llama)
    flip_a_bit(llama / WEIGHTS)
    assert identity(llama) != before


def test_a_change_within_one_tick_of_the_clock_is_seen(llama, monkeypatch):
    now = (llama / WEIGHTS).stat().st_ctime
    monkeypatch.setattr(files, "_change_time", lambda _: now)
    monkeypatch.setattr(digests, "SETTLED", 3600)
    before = identity(llama)
    flip_a_bit(llama / WEIGHTS)
    assert identity(llama) != before


def test_a_warm_start_does_not_read_the_weights_for_it(llama, settled, monkeypatch):
    expected = identity(llama)
    monkeypatch.delattr(Entry, "pieces")
    assert identity(llama) == expected


@pytest.mark.parametrize(
    ("name", "changes", "network"),
    [
        ("config.json", {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}, True),
        ("config.json", {"rms_norm_eps": 2e-6}, True),
        ("config.json", {"hidden_act": "gelu"}, True),
        ("generation_config.json", {"eos_token_id": 7}, False),
        ("tokenizer.json", {"normalizer": {"type": "Lowercase"}}, False),
    ],
)
def test_it_changes_with_a_setting(llama, name, changes, network):
    before = open_checkpoint(llama)
    edit_json(llama / name, **changes)
    after = open_checkpoint(llama)
    assert after.identity != before.identity
    assert (after.network_identity != before.network_identity) == network


def test_a_loaded_model_outlives_its_files(llama):
    expected, model = open_checkpoint(llama).network_identity, nextoken.load(llama, backend="reference")
    (llama / WEIGHTS).write_bytes(b"")
    assert model.trace([1, 2], []).identity == expected


def test_calibrated_weights_follow_the_settings_and_not_the_folder(llama, tmp_path, monkeypatch):
    def logits(folder):
        calls = []
        model = nextoken.load(folder, "q4", "cpu", progress=lambda *call: calls.append(call))
        return model.logits(range(1, 40)), bool(calls)

    logits(llama)
    assert not logits(shutil.copytree(llama, tmp_path / "copy"))[1]
    edit_json(llama / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 50.0})
    warm, _ = logits(llama)
    monkeypatch.setattr(disk_cache, "read_into", lambda *_: False)
    np.testing.assert_array_equal(warm, logits(llama)[0])
