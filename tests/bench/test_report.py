"""The arithmetic between raw samples and published figures."""

from xml.etree import ElementTree

import numpy as np
import pytest

from bench.cells import FASTEST, MEAN_OF_TASKS, cells
from bench.chart import chart
from bench.divergence import divergence, write_baseline
from bench.rows.replies import looping_tokens
from bench.samples import Log, Sample, read
from bench.stats import summarise, turns
from bench.tables import tables


def samples(engine, *values, run="1", row="speed", variant="", measure="decode", model="m"):
    precision = "q8" if engine == "nextoken" else "Q8_0"
    return [Sample(run, row, model, precision, engine, variant, measure, value) for value in values]


def test_a_summary_is_the_median_and_half_the_range():
    assert str(summarise([90, 130, 100])) == "100 ±20%"
    assert str(summarise([0.003577])) == "0.00358"


def test_turns_rotate():
    assert "".join(turns("abc", 3)) == "abcbcacab"


def test_the_ratio_is_to_the_best_variant_of_the_fastest_peer():
    taken = samples("nextoken", 300) + samples("nextoken", 900, variant="plain") + samples("llama.cpp", 100)
    taken += samples("ik_llama.cpp", 120, 500, 110, variant="a") + samples("ik_llama.cpp", 150, variant="b")
    (cell,) = cells(taken)
    assert cell.ratios == {FASTEST: 2, "ik_llama.cpp": 2, "llama.cpp": 3}
    assert tables([cell]).splitlines()[-1].replace(" ", "") == "|decode|m|q8|300|100|150|2.00|3.00|"


def test_a_shorter_time_is_a_ratio_above_one():
    where = {"row": "start", "measure": "first token, s"}
    (cell,) = cells(samples("nextoken", 0.5, **where) + samples("transformers", 4, **where))
    assert cell.ratios[FASTEST] == 8


def test_a_figure_is_the_median_of_all_runs_and_each_counts_once():
    taken = samples("nextoken", 100, 100, 100, 100) + samples("nextoken", 200, run="2")
    (cell,) = cells(taken + samples("nextoken", 500, run="3"))
    assert str(cell.ours) == "200 ±100%"


def test_only_untimed_ratios_mix_runs():
    def ratio(row):
        taken = samples("nextoken", 2, row=row) + samples("llama.cpp", 1, row=row)
        (cell,) = cells(taken + samples("nextoken", 10, run="2", row=row))
        return cell.ratios["llama.cpp"]

    assert (ratio("speed"), ratio("quality")) == (2, 6)


def test_a_peer_takes_its_better_variant_task_by_task():
    taken = []
    for task, ours, plain, lookup in [("task a", 100, 50, 40), ("task b", 200, 50, 100)]:
        where = {"row": "replies", "measure": task}
        taken += samples("nextoken", ours, **where) + samples("llama.cpp", plain, variant="plain", **where)
        taken += samples("llama.cpp", lookup, variant="lookup", **where)
    mean = cells(taken)[0]
    assert (mean.measure, mean.ours.median, mean.peers["llama.cpp"].median) == (MEAN_OF_TASKS, 150, 75)


def test_samples_are_on_disk_at_once_and_runs_append(tmp_path):
    path, taken = tmp_path / "results.jsonl", samples("nextoken", 1.5, 2.5)
    for sample in taken:
        Log(path, threads=2).add(sample)
    runs, found = read(path)
    assert (len(runs), found) == (2, taken)


def test_the_chart_is_to_scale_and_names_stay_text():
    taken = samples("nextoken", 300, model="<a&b>") + samples("llama.cpp", 100, model="<a&b>")
    svg = ElementTree.fromstring(chart(cells(taken), "q8", "here"))
    _, ours, peer = (float(bar.get("width")) for bar in svg.findall("{*}rect"))
    assert ours == 3 * peer
    assert "<a&b>" in [text.text for text in svg.findall("{*}text")]


def test_looping_counts_only_what_repeats():
    assert looping_tokens(list(range(30))) == 0
    assert looping_tokens([*range(10), *range(10), 99]) == 10


def test_divergence_is_the_textbook_kl_on_the_second_half_of_each_chunk(tmp_path):
    random = np.random.default_rng(0)
    base = random.normal(size=(31, 31)).astype(np.float32)  # logits by token; an odd vocabulary is padded on disk
    other = base + random.normal(scale=0.5, size=base.shape).astype(np.float32)
    ids = random.integers(31, size=(3, 16))
    write_baseline(tmp_path / "base.kld", ids, base.__getitem__)
    result = divergence(tmp_path / "base.kld", other.__getitem__)
    p, q = ((np.exp(x) / np.exp(x).sum(axis=1, keepdims=True))[ids[:, 8:15]] for x in (base, other))
    assert result.kl == pytest.approx((p * np.log(p / q)).sum(axis=-1).mean(), abs=1e-4)
    assert result.agreement == pytest.approx((p.argmax(axis=-1) == q.argmax(axis=-1)).mean())


def test_a_peer_with_a_draft_model_meets_only_nextoken_with_one():
    rates = [("q8", "nextoken", 12), ("q8+draft", "nextoken", 30), ("Q8_0", "p", 10), ("Q8_0+draft", "p", 15)]
    taken = [
        Sample("1", "replies", "m", precision, engine, precision * (engine == "p"), "x", rate)
        for precision, engine, rate in rates
    ]
    assert {cell.precision: cell.ratios[FASTEST] for cell in cells(taken)} == {"q8": 1.2, "q8+draft": 2}
