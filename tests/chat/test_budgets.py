"""No schema or regex can end the process, hold it up, or spoil another reply."""

import json
import os
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from support.grammars import LATE_STALL, SLOW_TO_COMPILE, chain, random_regex, random_schema

import nextoken
from nextoken.chat.grammar import compiler as grammars
from nextoken.chat.grammar import worker as grammar_worker
from nextoken.chat.grammar.compiler import Compiler
from nextoken.chat.grammar.rules import json_rule, regex_rule
from nextoken.chat.tools.formats import HERMES, MARKUP
from nextoken.chat.tools.offer import Tools


@pytest.fixture
def compiler(tiny):
    return Compiler(tiny.tokenizer, MARKUP)


def start(compiler, shape):
    return compiler(f"start: {regex_rule(shape) if isinstance(shape, str) else json_rule(shape, 'shape')}", "shape")


def write(grammar, tokenizer, count=100):
    """The text that always takes the lowest token allowed."""
    tokens = []
    while not grammar.finished and len(tokens) < count:
        grammar.mask(logits := np.zeros(tokenizer.size, np.float32))
        tokens.append(int(logits.argmax()))
        grammar.accept(tokens[-1])
    return tokenizer.decode(tokens)


def process_of(grammar):
    return psutil.Process(grammar._host._worker._child.pid)


def test_a_long_chain_of_refs_works_on_a_small_stack(tiny, compiler):
    tool = {"name": "f", "parameters": {"properties": {"x": {"$ref": "#/$defs/0"}}, "$defs": chain(1200)["$defs"]}}
    before = threading.stack_size(256 << 10)
    try:
        with ThreadPoolExecutor(1) as thread:
            assert thread.submit(tiny.generate, "a", json_schema=chain(5000)).result().text == "null"
            lark = "start: reply\n" + Tools(HERMES, [tool], "required", False).grammar(None)  # too long to prompt with
            assert write(thread.submit(compiler, lark, "tools").result(), tiny.tokenizer).startswith("<tool_call>")
    finally:
        threading.stack_size(before)


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"regex": "((a{1000}){1000}){1000}"}, "limit of 50,000 bytes"),
        ({"json_schema": {"type": "string", "pattern": "^((a{1000}){1000}){1000}$"}}, "cannot"),
        ({"regex": "[bc]((a{1000}){1000}){1000}"}, "cannot go on"),
        ({"json_schema": {"type": "integer", "multipleOf": 999_999_937}}, "fuel"),
    ],
)
def test_blow_ups_are_refused(tiny, options, says):
    with pytest.raises(nextoken.NextokenError, match=says):
        tiny.generate("a", **options)
    assert tiny.generate("a", regex="ok").text == "ok"


def test_a_compile_has_a_budget_of_time_and_spares_running_replies(compiler, tiny, monkeypatch):
    monkeypatch.setattr(grammars, "COMPILE_SECONDS", 0.2)
    running = start(compiler, "abc")
    process = process_of(running)
    for _ in range(2):
        with pytest.raises(nextoken.OptionError, match=r"longer than the limit of 0\.2 seconds"):
            start(compiler, SLOW_TO_COMPILE)
    assert not compiler._hosts[1]._worker.alive  # the second refusal came from memory
    assert write(running, tiny.tokenizer) == "abc"
    assert process_of(running) == process


def test_a_compile_has_a_budget_of_memory(compiler, monkeypatch):
    monkeypatch.setattr(grammar_worker, "MEMORY_BYTES", 16 << 20)
    with pytest.raises(nextoken.OptionError, match="limit of 16 MiB"):
        start(compiler, SLOW_TO_COMPILE)


def test_a_mask_has_a_budget_and_other_replies_go_on(compiler, tiny, monkeypatch):
    other, stalling = start(compiler, "abcdef"), start(compiler, LATE_STALL)
    twin = copy(stalling)
    assert write(other, tiny.tokenizer, 3) == "abc"
    with pytest.raises(nextoken.CapacityError, match="50 ms a token"):
        write(stalling, tiny.tokenizer)
    assert write(other, tiny.tokenizer) == "def"
    monkeypatch.setattr(grammar_worker.Worker, "call", None)  # another choice of that request fails without any work
    with pytest.raises(nextoken.CapacityError, match="50 ms a token"):
        write(twin, tiny.tokenizer)


def test_a_reply_that_breaks_a_grammar_does_not_break_it_for_others(compiler, tiny):
    regex = "b((a{1000}){1000}){1000}|cc[de][fg]"
    breaker, other = start(compiler, regex), start(compiler, regex)
    with pytest.raises(nextoken.CapacityError):
        write(breaker, tiny.tokenizer)
    for grammar in (other, start(compiler, regex)):
        grammar.accept(*tiny.encode("c")[-1:])
        assert write(grammar, tiny.tokenizer) == "cdf"


def test_a_reply_outlives_its_worker_and_an_interrupt(compiler, tiny, monkeypatch):
    grammar = start(compiler, "abcdef")
    assert write(grammar, tiny.tokenizer, 2) == "ab"
    process_of(grammar).kill()
    assert write(grammar, tiny.tokenizer, 2) == "cd"

    def interrupt(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("nextoken.chat.grammar.process.receive", interrupt)
        with pytest.raises(KeyboardInterrupt):
            start(compiler, "abcdef")
    assert write(grammar, tiny.tokenizer) == "ef"


def test_many_grammars_share_two_workers_which_end_with_their_compiler(tiny, monkeypatch):
    monkeypatch.setattr(grammars, "QUICK_SECONDS", 1)
    compiler = Compiler(tiny.tokenizer)
    replies = [start(compiler, f"x{number}") for number in range(40)]
    assert [write(reply, tiny.tokenizer) for reply in replies] == [f"x{number}" for number in range(40)]
    processes = [psutil.Process(host._worker._child.pid) for host in compiler._hosts]
    assert len(processes) == 2
    del compiler, replies
    assert not any(process.is_running() for process in processes)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_process_gets_its_own_worker(compiler, tiny):
    grammar = start(compiler, "abcdef")
    process = process_of(grammar)
    assert write(grammar, tiny.tokenizer, 2) == "ab"
    if not (child := os.fork()):
        try:
            os._exit(write(grammar, tiny.tokenizer) != "cdef")
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert write(grammar, tiny.tokenizer) == "cdef"
    assert process_of(grammar) == process


def test_random_grammars_give_a_reply_or_a_refusal(tiny, monkeypatch):
    monkeypatch.setattr(grammars, "COMPILE_SECONDS", 0.2)
    chance, complete = random.Random(0), 0
    for _ in range(30):
        for options in ({"regex": random_regex(chance)}, {"json_schema": random_schema(chance)}):
            try:
                reply = tiny.generate("a", max_tokens=12, seed=0, **options)
            except (nextoken.OptionError, nextoken.CapacityError):
                continue
            if reply.finish_reason == "stop" and "json_schema" in options:
                json.loads(reply.text)
                complete += 1
    assert complete >= 3
    assert re.fullmatch(r"\d{3}", tiny.generate("a", regex=r"\d{3}").text)


def test_slow_masks_rest_for_as_long_as_they_took(compiler, monkeypatch):
    quick, slow = start(compiler, "a+"), start(compiler, "b+")
    advance, now = grammars._Host.advance, [1e9]
    monkeypatch.setattr(grammars, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(grammars._Host, "advance", lambda *given: (advance(*given)[0], 0.04 * (given[1] is slow)))
    slow.look_ahead()
    quick.look_ahead()
    now[0] += 0.03
    assert (slow.resting, quick.resting) == (True, False)
    now[0] += 0.02
    assert not slow.resting
