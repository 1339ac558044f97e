"""The manual's figures follow from the results file, and runs update that file."""

import json
import shutil

import pytest

from bench import report
from bench.engines.process import ROOT
from bench.pages import CHART, RESULTS, SPEED, TABLES, pages
from bench.results import load

PUBLISHED = load(ROOT / RESULTS)
CELL = (PUBLISHED[0].hardware, "speed", "SmolLM2-135M-Instruct", "q8", "decode")
SAME_MACHINE, VERSION = ["--hardware", PUBLISHED[0].hardware], ["--version", "llama.cpp", "b1"]


@pytest.fixture
def checkout(tmp_path):
    for path in (RESULTS, TABLES, SPEED, CHART):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / path, tmp_path / path)
    return tmp_path


def run_file(folder, rate, commit="abc1234"):
    """One run, in which llama.cpp decodes 100 tokens a second."""
    run = {"run": f"at {rate}", "processor": "Some CPU", "threads": 2, "commit": commit, "arguments": ["@peers"]}
    where = {"run": run["run"], "row": "speed", "model": CELL[2], "variant": "", "measure": "decode"}
    ours = where | {"engine": "nextoken", "precision": "q8", "value": rate}
    theirs = where | {"engine": "llama.cpp", "precision": "Q8_0", "value": 100}
    (path := folder / f"{rate}.jsonl").write_text("\n".join(map(json.dumps, (run, ours, theirs))))
    return str(path)


def by_key(sources):
    return {(source.hardware, *cell.key): (source.commit, cell) for source in sources for cell in source.cells}


def test_the_committed_pages_are_those_of_the_results_file():
    for path, text in pages(ROOT, PUBLISHED).items():
        assert path.read_text(encoding="utf-8") == text, f"{path.name} is stale: run python -m bench.report"


def test_publishing_replaces_the_measured_cells_with_the_median_of_the_runs(checkout):
    files = [run_file(checkout, rate) for rate in (9000, 7000, 1000)]
    report.main([*files, "--publish", *SAME_MACHINE, *VERSION], checkout)
    before, after = by_key(PUBLISHED), by_key(load(checkout / RESULTS))
    commit, cell = after.pop(CELL)
    assert (commit, cell.ours.median, cell.ratios["llama.cpp"]) == ("abc1234", 7000, 70)
    assert after == {key: value for key, value in before.items() if key != CELL}
    assert "Measured at `abc1234` for SmolLM2-135M q8." in (checkout / TABLES).read_text(encoding="utf-8")
    assert "to 70.00" in (checkout / SPEED).read_text(encoding="utf-8")
    assert "7,000 (70.00×)" in (checkout / CHART).read_text(encoding="utf-8")


def test_another_machine_gets_tables_of_its_own(checkout):
    report.main([run_file(checkout, 900), "--publish", "--hardware", "an abacus", *VERSION], checkout)
    assert load(checkout / RESULTS)[:-1] == PUBLISHED
    assert "9.00" in (checkout / TABLES).read_text(encoding="utf-8").partition("## On an abacus")[2]
    assert "9.00" in (checkout / SPEED).read_text(encoding="utf-8").partition("**On an abacus**")[2]
    assert (checkout / CHART).read_bytes() == (ROOT / CHART).read_bytes()


@pytest.mark.parametrize(
    ("commit", "arguments", "message"),
    [
        ("abc1234", VERSION, "name the machine"),
        ("abc1234", SAME_MACHINE, "--version PEER VERSION for llama.cpp"),
        ("def5678", SAME_MACHINE + VERSION, "must share one processor, thread count and commit"),
    ],
)
def test_runs_that_do_not_fit_change_nothing(checkout, capsys, commit, arguments, message):
    with pytest.raises(SystemExit):
        report.main([run_file(checkout, 1), run_file(checkout, 2, commit), "--publish", *arguments], checkout)
    assert message in capsys.readouterr().err
    assert load(checkout / RESULTS) == PUBLISHED
