import json
import sys

from bench import serving


def test_the_benchmark_runs(tiny_folder, tmp_path, monkeypatch, capsys):
    (prompts := tmp_path / "prompts.jsonl").write_text(json.dumps({"task": "qa", "prompt": "Why?"}))
    arguments = ["--prompts", prompts, "--model", tiny_folder, "--precision", "exact", "--threads", 1, "--rounds", 1]
    monkeypatch.setattr(sys, "argv", ["serving", "--parts", "stream", *map(str, arguments)])
    serving.main()
    assert "1 stream: tokens/s" in capsys.readouterr().out
