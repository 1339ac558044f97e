import json
import sys

from bench import serving


def test_the_benchmark_runs(tiny_folder, tmp_path, monkeypatch, capsys):
    (prompts := tmp_path / "prompts.jsonl").write_text(json.dumps({"task": "qa", "prompt": "Why?"}))
    arguments = ["--prompts", prompts, "--model", tiny_folder, "--precision", "exact", "--threads", 1, "--rounds", 1]
    arguments += ["--tool-model", tiny_folder]
    monkeypatch.setattr(sys, "argv", ["serving", "--parts", "stream", "tool_loop", *map(str, arguments)])
    serving.main()
    table = capsys.readouterr().out
    for name in serving.DIALECTS:
        assert f"1 stream, {name}: tokens/s" in table
        assert f"{name}: tokens reused" in table
