"""OpenVINO GenAI on a GGUF file. It is given ids and returns ids, and is timed by its own counters."""

import numpy as np
import openvino
import openvino_genai

from bench.engines import fresh_ids, warm_up_ids


class OpenVino:
    def __init__(self, gguf: str, threads: int, properties: dict | None = None, generation: dict | None = None) -> None:
        self.pipeline = openvino_genai.LLMPipeline(gguf, "CPU", INFERENCE_NUM_THREADS=threads, **(properties or {}))
        self.generation = generation or {}
        self._generate(warm_up_ids(), max_new_tokens=12, ignore_eos=True)

    def ready(self) -> None:
        pass

    def _generate(self, ids: list[int], **options: object):
        config = self.pipeline.get_generation_config()
        config.update_generation_config(do_sample=False, **self.generation, **options)
        return self.pipeline.generate(openvino.Tensor(np.array([ids], np.int64)), config)

    def speed(self, prompt_tokens: int, new_tokens: int) -> dict[str, float]:
        milliseconds = self._generate(fresh_ids(prompt_tokens), max_new_tokens=1).perf_metrics.get_ttft().mean
        prefill = 1e3 * prompt_tokens / milliseconds
        return {"prefill": prefill, "decode": self.reply(fresh_ids(1), new_tokens, 1.0, may_stop=False)["rate"]}

    def reply(self, ids: list[int], new_tokens: int, penalty: float, may_stop: bool) -> dict:
        result = self._generate(ids, max_new_tokens=new_tokens, repetition_penalty=penalty, ignore_eos=not may_stop)
        tokens = result.tokens[0]
        rate = 1e3 / result.perf_metrics.get_tpot().mean if len(tokens) > 1 else None
        return {"rate": rate, "text": self.pipeline.get_tokenizer().decode(tokens)}
