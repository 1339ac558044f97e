"""nextoken, through its public API alone: sampling and detokenising are always in the time."""

import time
from pathlib import Path

import nextoken
from bench.engines import fresh_ids, rate_after_first, warm_up_ids
from bench.stats import seconds
from nextoken.speed import decode_rate, prefill_rate

FACTS = ("weight_bytes", "draft_bytes", "cache_bytes_in_use", "step_bytes", "token_operations")


class Nextoken:
    def __init__(self, **options: object) -> None:
        self.model = nextoken.load(**options)
        self.model.warm()
        self.model.generate(self._known(warm_up_ids()), max_tokens=12)

    def _known(self, ids: list[int]) -> list[int]:
        """Folded into the vocabulary, which may be as small as the toy's."""
        return [token % self.model.tokenizer.size for token in ids]

    def ready(self) -> None:
        pass

    def info(self) -> dict[str, int]:
        info = self.model.info()
        return {name: info[name] for name in FACTS}

    def speed(self, prompt_tokens: int, new_tokens: int) -> dict[str, float]:
        return {"prefill": prefill_rate(self.model, prompt_tokens), "decode": decode_rate(self.model, new_tokens)}

    def reply(self, ids: list[int], new_tokens: int, penalty: float, may_stop: bool) -> dict:
        stream = self.model.stream(ids, max_tokens=new_tokens, repetition_penalty=penalty, ignore_end=not may_stop)
        next(stream, None)
        first = time.perf_counter()
        reply = stream.reply
        chosen = len(reply.ids) + (reply.stopped_by == "end token")  # the peers count the end token too
        return {"rate": rate_after_first(chosen, time.perf_counter() - first), "text": reply.text}

    def batch(self, prompts: list[list[int]], new_tokens: int) -> float:
        """The prompts are put in the prefix cache first. The whole call is timed, whatever of them it reads again."""
        self.model.generate_many(prompts, max_tokens=1)
        elapsed = seconds(lambda: self.model.generate_many(prompts, max_tokens=new_tokens, ignore_end=True))
        return len(prompts) * new_tokens / elapsed

    def idle(self, wait: float) -> float:
        """The share of one core that the process uses while it waits, straight after a reply."""
        self.model.generate(self._known(fresh_ids(8)), max_tokens=8)
        before = time.process_time()
        time.sleep(wait)
        return (time.process_time() - before) / wait

    def memory(self, prompt_tokens: int, score: bool) -> dict[str, int]:
        """The process's peak resident bytes so far, loading included, and what the model says it holds."""
        prompt = self._known(fresh_ids(min(prompt_tokens, self.model.context - (not score))))
        if score:
            self.model.score(prompt)
        else:
            self.model.generate(prompt, max_tokens=32, ignore_end=True)
        # getrusage would report the parent's peak if that is higher: the figure survives fork and exec.
        peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
        return self.info() | {"peak": int(peak) * 1024}
