"""`nextoken bench`, and `python -m bench` from arguments to tables. No test depends on how fast anything is."""

import itertools
import subprocess
import sys

import pytest
from support.cli import run_cli

import nextoken
from bench.engines.process import ROOT
from bench.samples import read
from nextoken import speed

SMALL = ("-m", "toy", "--prompt-tokens", 40, "--new-tokens", 8, "--rounds", 1)


def test_rates_and_the_roofline_follow_from_the_clock_and_the_model(capsys, monkeypatch):
    monkeypatch.setattr(speed, "perf_counter", itertools.count(step=0.5).__next__)
    result = run_cli(capsys, "bench", *SMALL, "--backend", "cpu", "--json").json
    info = nextoken.load("toy", backend="cpu").info()
    assert (result["prefill"]["median"], result["decode"]["median"]) == (80, 16)
    assert result["prefill"]["ceiling"] == pytest.approx(result["arithmetic"] / info["token_operations"])
    assert result["decode"]["ceiling"] == pytest.approx(result["bandwidth"] / info["step_bytes"])


def test_lengths_fit_the_context_and_only_the_cpu_has_a_roofline(capsys):
    run = run_cli(capsys, "bench", *SMALL, "--backend", "reference", "--context", 16)
    assert [line.split()[:2] for line in run.out.splitlines()[-2:]] == [["prefill", "15"], ["decode", "8"]]
    assert "roofline" not in run.out


def test_a_speculating_model_is_refused():
    with pytest.raises(nextoken.NextokenError, match="speculate=False"):
        speed.measure_speed(nextoken.load("toy", backend="reference"))


def test_a_failing_peer_is_named_and_the_rest_is_kept(tmp_path):
    results = tmp_path / "results.jsonl"
    arguments = ["--models", "toy", "--precisions", "exact", "--rounds", "2", "--out", results, "--llama", tmp_path]
    run = subprocess.run([sys.executable, "-m", "bench", *arguments], cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 1
    assert "no toy-BF16.gguf" in run.stderr
    assert "| toy " in run.stdout
    _, samples = read(results)
    assert [sample.engine for sample in samples if sample.measure == "decode"] == ["nextoken"] * 2
