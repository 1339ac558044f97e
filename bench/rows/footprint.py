"""What a new process costs: the time to its first token, and its peak memory."""

import json
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import closing

from bench.engines.process import Child, Worker
from bench.field import TRANSFORMERS, Contender, Field
from bench.samples import ANY_FORMAT, DRAFTED, OURS

CACHE_VARIABLE = "NEXTOKEN_CACHE"
MEGABYTE = 1e6

# The shortest program with which each engine answers a chat message. It prints once it has its first token.
FIRST_TOKEN = {
    OURS: """
import json, sys, nextoken
model = nextoken.load(**json.loads(sys.argv[1]))
next(model.stream_chat("Explain RAG"))
print(flush=True)
""",
    TRANSFORMERS: """
import json, sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
options = json.loads(sys.argv[1])
torch.set_num_threads(options["threads"])
tokenizer = AutoTokenizer.from_pretrained(options["source"])
model = AutoModelForCausalLM.from_pretrained(options["source"], dtype="auto")
turn = [{"role": "user", "content": "Explain RAG"}]
inputs = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=True, return_tensors="pt")
tokenizer.decode(model.generate(**inputs, max_new_tokens=1)[0, -1:])
print(flush=True)
""",
}


def start(field: Field) -> None:
    """Process start to first token, with nextoken's disk cache warm and empty. Nobody asks the hub for updates."""
    contenders = [Contender(OURS, "", precision) for precision in field.precisions]
    if TRANSFORMERS in field.options.peers:
        contenders.append(Contender(TRANSFORMERS, "", ANY_FORMAT))
    field.ready(field.ours(speculate=True))  # fills the disk cache
    for contender in field.turns(field.wanted(contenders), field.options.rounds):
        with field.attempt(contender), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as empty:
            warm = _first_token(field, contender, {})
            cold = _first_token(field, contender, {CACHE_VARIABLE: empty}) if contender.engine == OURS else warm
            field.record(contender, {"first token, s": warm, "first token with cold caches, s": cold})


def _first_token(field: Field, contender: Contender, environment: Mapping[str, str]) -> float:
    python = sys.executable if contender.engine == OURS else field.options.peers[contender.engine]
    command = [python, "-c", FIRST_TOKEN[contender.engine], json.dumps(field.load_options(contender.precision))]
    began = time.perf_counter()
    with closing(Child(command, {"HF_HUB_OFFLINE": "1", **environment}, piped=True)) as child:
        if not child.process.stdout.readline():
            raise child.failure("no first token")
        return time.perf_counter() - began


def memory(field: Field) -> None:
    """Peak resident memory of a process that loads with an empty disk cache, of one with a warm one, and of `score`."""
    options = field.options
    suffix, draft = (DRAFTED, {"draft": field.draft.source}) if field.draft else ("", {})
    for ours in field.wanted([Contender(OURS, "", precision + suffix) for precision in field.precisions]):
        with field.attempt(ours), tempfile.TemporaryDirectory() as cache:
            load = field.load_options(ours.precision.removesuffix(DRAFTED)) | draft
            for state in ("cold", "warm"):
                with closing(Worker(sys.executable, "bench.engines.ours:Nextoken", load, {CACHE_VARIABLE: cache})) as w:
                    _record_peak(field, ours, f"{state} load and reply", w.memory(options.prompt_tokens, score=False))
                    if state == "warm" and options.score_tokens:
                        _record_peak(field, ours, "score", w.memory(options.score_tokens, score=True))


def _record_peak(field: Field, ours: Contender, work: str, held: Mapping[str, int]) -> None:
    allowed = 1.15 * (held["weight_bytes"] + held["draft_bytes"] + held["cache_bytes_in_use"]) + 250 * MEGABYTE
    field.record(ours, {f"{work}, MB": held["peak"] / MEGABYTE, f"{work}, % of budget": 100 * held["peak"] / allowed})
