"""llama.cpp and its fork ik_llama.cpp, each through its own programs and timed by its own clock."""

import json
import re
import socket
import subprocess
import time
from collections.abc import Mapping
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

from bench.engines import rate_after_first, warm_up_ids
from bench.engines.process import Child, child_environment
from bench.subject import UnavailableError

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Programs:
    """The benchmark programs of one build. Each call starts one afresh; loading is not in the time."""

    folder: Path
    gguf: Path
    threads: int
    arguments: list[str]
    environment: Mapping[str, str]

    def command(self, program: str, *arguments: object) -> list[str]:
        words = [self.folder / program, "-m", self.gguf, "-t", self.threads, *self.arguments, *arguments]
        return list(map(str, words))

    def _run(self, program: str, *arguments: object) -> subprocess.CompletedProcess[str]:
        command, environment = self.command(program, *arguments), child_environment(self.environment)
        result = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
        if result.returncode:
            raise UnavailableError(f"{program} ended with status {result.returncode}\n{result.stderr[-1500:]}")
        return result

    def ready(self) -> None:
        pass

    def speed(self, prompt_tokens: int, new_tokens: int) -> dict[str, float]:
        output = self._run("llama-bench", "-p", prompt_tokens, "-n", new_tokens, "-r", 1, "-o", "json").stdout
        tests = re.finditer(r'"n_prompt": (\d+),.*?"n_gen": (\d+),.*?"avg_ts": ([\d.]+)', output, re.DOTALL)
        names = {(prompt_tokens, 0): "prefill", (0, new_tokens): "decode"}
        return {name: float(test[3]) for test in tests if (name := names.get((int(test[1]), int(test[2]))))}

    def batch(self, prompts: list[list[int]], new_tokens: int) -> float:
        count, length = len(prompts), len(prompts[0]) - 1
        sizes = ["-c", count * (length + new_tokens), "-npp", length, "-ntg", new_tokens, "-npl", count]
        result = self._run("llama-batched-bench", *sizes)
        rows = re.findall(rf"^\| *{length} \|.*", result.stdout + result.stderr, re.MULTILINE)
        if not rows:
            raise UnavailableError(f"llama-batched-bench printed no result\n{result.stderr[-1500:]}")
        return float(rows[0].split("|")[8])  # the column "S_TG t/s"


class Server(Child):
    """llama-server on a free local port: it keeps its cache between calls, and it can speculate."""

    def __init__(self, programs: Programs, context: int) -> None:
        with socket.create_server((LOOPBACK, 0)) as probe:
            self.port = probe.getsockname()[1]
        self.context = context
        arguments = ["--host", LOOPBACK, "--port", self.port, "-c", context, "-np", 1, "--cache-ram", 0]
        super().__init__(programs.command("llama-server", *arguments), programs.environment, piped=False)

    def _request(self, path: str, body: dict | None = None) -> dict:
        connection = HTTPConnection(LOOPBACK, self.port)
        try:
            connection.request("POST" if body else "GET", path, body and json.dumps(body))
            response = connection.getresponse()
            if response.status != 200:
                raise ConnectionError(f"llama-server answered {response.status}: {response.read()!r}")
            return json.loads(response.read().decode(errors="replace"))
        finally:
            connection.close()

    def ready(self) -> None:
        with self.awake():
            while True:
                try:
                    self._request("/health")
                    break
                except ConnectionError:
                    if self.process.poll() is not None:
                        raise
                    time.sleep(0.05)
        self.reply(warm_up_ids(), 12, 1.0, may_stop=False)

    def reply(self, ids: list[int], new_tokens: int, penalty: float, may_stop: bool) -> dict:
        body = {"prompt": ids, "n_predict": new_tokens, "ignore_eos": not may_stop, "cache_prompt": True}
        body |= {"temperature": 0, "repeat_penalty": penalty, "repeat_last_n": self.context if penalty != 1 else 0}
        with self.awake():
            try:
                result = self._request("/completion", body)
            except ConnectionError as error:
                if "incomplete UTF-8" not in str(error):
                    raise
                return {"rate": None, "text": ""}  # ik_llama.cpp cannot report a reply that ends within a character
        timings = result["timings"]  # both builds start `predicted_ms` at the first token
        rate = rate_after_first(timings["predicted_n"], timings["predicted_ms"] / 1e3)
        return {"rate": rate, "text": result["content"]}
