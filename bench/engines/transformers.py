"""transformers on PyTorch, through `generate`."""

import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from bench.engines import fresh_ids, rate_after_first, warm_up_ids
from bench.stats import seconds


class Clock:
    """A streamer that notes when tokens arrive, and how many. The prompt comes first."""

    def __init__(self) -> None:
        self.arrivals: list[tuple[float, int]] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.arrivals.append((time.perf_counter(), tokens.numel()))

    def end(self) -> None:
        pass


class Transformers:
    def __init__(self, source: str, threads: int, dtype: str, generation: dict | None = None) -> None:
        torch.set_num_threads(threads)
        self.model = AutoModelForCausalLM.from_pretrained(source, dtype=getattr(torch, dtype))
        self.tokenizer = AutoTokenizer.from_pretrained(source)
        self.generation = generation or {}
        self._generate(warm_up_ids(), max_new_tokens=4)

    def ready(self) -> None:
        pass

    @torch.inference_mode()
    def _generate(self, ids: list[int], **options: object) -> torch.Tensor:
        prompt = torch.tensor([ids])
        options |= {"attention_mask": torch.ones_like(prompt), "do_sample": False, **self.generation}
        return self.model.generate(prompt, **options)[0, len(ids) :]

    def speed(self, prompt_tokens: int, new_tokens: int) -> dict[str, float]:
        prompt = fresh_ids(prompt_tokens)
        prefill = prompt_tokens / seconds(lambda: self._generate(prompt, max_new_tokens=1))
        return {"prefill": prefill, "decode": self.reply(fresh_ids(1), new_tokens, 1.0, may_stop=False)["rate"]}

    def reply(self, ids: list[int], new_tokens: int, penalty: float, may_stop: bool) -> dict:
        clock = Clock()
        lengths = {"max_new_tokens": new_tokens, "min_new_tokens": 0 if may_stop else new_tokens}
        tokens = self._generate(ids, repetition_penalty=penalty, streamer=clock, **lengths)
        (first, _), *later = clock.arrivals[1:]
        rate = rate_after_first(1 + sum(count for _, count in later), clock.arrivals[-1][0] - first)
        return {"rate": rate, "text": self.tokenizer.decode(tokens, skip_special_tokens=True)}
