"""Engines that turn texts into all-MiniLM-L6-v2's vectors, tokenizing included. Each imports only its own library."""

import os
import resource
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np

os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1"}  # before either is imported

LENGTH = 256
Inputs = dict[str, np.ndarray]


class Embedder:
    def embed(self, texts: list[str], **batching: int) -> np.ndarray:
        raise NotImplementedError

    def speed(self, texts: list[str], **batching: int) -> dict[str, float]:
        """Seconds by each clock, and the process's peak memory so far (in bytes, on Linux)."""
        began, used = time.perf_counter(), time.process_time()
        self.embed(texts, **batching)
        seconds, processor = time.perf_counter() - began, time.process_time() - used
        return {"wall": seconds, "cpu": processor, "peak": 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss}

    def batch(self, texts: list[str], **batching: int) -> list[list[float]]:
        return self.embed(texts, **batching).tolist()


class Ours(Embedder):
    def __init__(self, source: str, precision: str, threads: int) -> None:
        import nextoken

        self.model = nextoken.load(source, precision, threads=threads)

    def embed(self, texts: list[str]) -> np.ndarray:
        return self.model.embed(texts, truncate=True)


class Peer(Embedder):
    """Texts are sorted by length, so that a batch has little padding. `streams` batches run at once."""

    def __init__(self, graph: str, tokenizer: str, threads: int, precision: str, samples: list[str]) -> None:
        os.environ["RAYON_NUM_THREADS"] = str(threads)
        from tokenizers import Tokenizer

        self.tokenizer = Tokenizer.from_file(tokenizer)
        self.tokenizer.no_padding()
        self.tokenizer.enable_truncation(LENGTH)
        self.graph, self.threads, self.precision, self.samples = graph, threads, precision, samples
        self._runner = cache(lambda streams: (self.runner(streams), ThreadPoolExecutor(streams)))

    def runner(self, streams: int) -> Callable[[Inputs], np.ndarray]:
        raise NotImplementedError

    def embed(self, texts: list[str], size: int, streams: int) -> np.ndarray:
        (run, pool), encoded = self._runner(streams), [each.ids for each in self.tokenizer.encode_batch_fast(texts)]
        order = np.argsort([-len(ids) for ids in encoded])

        def pooled(start: int) -> list[np.ndarray]:
            rows = [encoded[index] for index in order[start : start + size]]
            return [states[: len(row)].mean(0) for states, row in zip(run(padded(rows)), rows, strict=True)]

        batches = (pool.map if streams > 1 else map)(pooled, range(0, len(texts), size))
        vectors = np.concatenate(list(batches))[np.argsort(order)]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    def converted(self, name: str, convert: Callable[[str], object]) -> str:
        """A graph that is made once, and kept in the peers' environment."""
        path = Path(sys.prefix, f"minilm-{name}")
        if not path.exists():
            convert(str(path))
        return str(path)


def padded(rows: list[list[int]]) -> Inputs:
    ids, mask = np.zeros((2, len(rows), max(map(len, rows))), np.int64)
    for index, row in enumerate(rows):
        ids[index, : len(row)], mask[index, : len(row)] = row, 1
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


class OnnxRuntime(Peer):
    """A "fused" graph has been through its optimizer for transformers."""

    def runner(self, streams: int) -> Callable[[Inputs], np.ndarray]:
        import onnxruntime

        graph = self.converted("fused.onnx", self._fuse) if "fused" in self.precision else self.graph
        if self.precision == "int8 fused":
            graph = self.converted("fused-int8.onnx", lambda path: self._quantize(graph, path))
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self.threads // streams
        session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        return lambda inputs: session.run(None, inputs)[0]

    def _fuse(self, path: str) -> None:
        from onnxruntime.transformers.optimizer import optimize_model

        optimize_model(self.graph, "bert", opt_level=0).save_model_to_file(path)

    @staticmethod
    def _quantize(graph: str, path: str) -> None:
        """With the settings of the published int8 graph."""
        from onnx import TensorProto
        from onnxruntime.quantization import quantize_dynamic

        floats = {"DefaultTensorType": TensorProto.FLOAT}
        quantize_dynamic(graph, path, per_channel=True, reduce_range=True, extra_options=floats)


class OpenVino(Peer):
    """Its int8 graph comes from NNCF's post-training quantization."""

    def runner(self, streams: int) -> Callable[[Inputs], np.ndarray]:
        import openvino

        core, own = openvino.Core(), threading.local()
        if self.precision not in (has := core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")):
            raise SystemExit(f"this processor has only {', '.join(has)}")
        settings = {"INFERENCE_NUM_THREADS": self.threads, "NUM_STREAMS": streams}
        if floats := {"FP32": "f32", "BF16": "bf16", "FP16": "f16"}.get(self.precision):
            settings["INFERENCE_PRECISION_HINT"] = floats
        model = core.compile_model(
            self.graph if floats else self.converted("int8.xml", self._quantize), "CPU", settings
        )

        def run(inputs: Inputs) -> np.ndarray:
            own.request = getattr(own, "request", None) or model.create_infer_request()
            own.request.start_async(inputs, share_inputs=True)
            own.request.wait()
            return own.request.get_output_tensor(0).data

        return run

    def _quantize(self, path: str) -> None:
        import nncf
        import openvino

        data = nncf.Dataset([padded([self.tokenizer.encode(text).ids]) for text in self.samples])
        model = nncf.quantize(openvino.Core().read_model(self.graph), data, model_type=nncf.ModelType.TRANSFORMER)
        openvino.save_model(model, path, compress_to_fp16=False)
