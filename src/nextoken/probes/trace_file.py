"""A trace's fields as a safetensors file. docs/reference/trace-format.md is the specification."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, fields
from pathlib import Path
from types import UnionType
from typing import Any, TypeVar

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from nextoken.arrays import Array
from nextoken.engine import Reply
from nextoken.errors import NextokenError
from nextoken.probes.prediction import Decision
from nextoken.probes.trace_names import compact, for_each_head, is_grid, is_repeated
from nextoken.sampling import Sampling
from nextoken.system.atomic import replacing

FORMAT, SHARD = "nextoken.trace", "nextoken.traces"
VERSIONS = {FORMAT: 2, SHARD: 1}  # the latest of each
_PLAIN: dict[str, type | UnionType] = {
    "model": str,
    "identity": str | None,
    "precision": str,
    "ids": list,
    "tokens": list,
    "prompt_tokens": int,
    "start": int,
    "constrained": bool,
}

T = TypeVar("T", Sampling, Reply, Decision)


def write(trace: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    run, arrays = encoded(trace)
    version = 1 if len(trace["logits"]) else 2  # the earliest that can hold it, so that more releases read it
    save(path, arrays, {"format": FORMAT, "version": str(version), "run": json.dumps(run)})


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    with opened(path, FORMAT) as file:
        run = json.loads(file.metadata()["run"])
        return decoded(run, {name: file.get_tensor(name) for name in (*run["taps"], "logits")})


def save(path: str | os.PathLike[str], arrays: Mapping[str, Array], metadata: dict[str, str]) -> None:
    with replacing(path, SafetensorError) as partial:
        save_file({name: np.ascontiguousarray(array) for name, array in arrays.items()}, partial, metadata)


@contextmanager
def opened(path: str | os.PathLike[str], kind: str) -> Iterator[Any]:
    """A file of one `kind`, FORMAT or SHARD. Whatever goes wrong in reading it is reported as damage."""
    if not Path(path).is_file():
        raise NextokenError(f"There is no file {path}.")
    try:
        with safe_open(path, "np") as file:
            metadata = file.metadata() or {}
            if (found := metadata.get("format")) not in VERSIONS:
                raise NextokenError(f"{path} is a safetensors file, but not a trace. Give one that Trace.save wrote.")
            if found != kind:
                holds, reader = ("one trace", "load_trace") if found == FORMAT else ("many traces", "load_traces")
                raise NextokenError(f"{path} holds {holds}. Read it with nextoken.{reader}.")
            if (version := int(metadata["version"])) > (latest := VERSIONS[kind]):
                raise NextokenError(
                    f"{path} is in trace format {version}, and this release reads {latest}. Upgrade nextoken."
                )
            yield file
    except OSError as error:
        raise NextokenError(f"{path} cannot be read: {error}.") from None
    except (SafetensorError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise NextokenError(f"{path} is damaged or is not a trace ({error!s:.120}). Save it again.") from None


def encoded(trace: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Array]]:
    """What goes into JSON, and the tensors."""
    sampling = asdict(trace["sampling"])
    sampling["logit_bias"] = {token: _finite(bias) for token, bias in sampling["logit_bias"].items()}
    run = {name: trace[name] for name in (*_PLAIN, "left_out", "patched")} | {
        "taps": list(trace["taps"]),
        "repeats": {name: value.shape[1] for name, value in trace["taps"].items() if is_repeated(value)},
        "sampling": sampling,
        "reply": trace["reply"] and asdict(trace["reply"]),
        "decisions": [{key: _finite(value) for key, value in vars(one).items()} for one in trace["decisions"]],
    }
    return run, {name: compact(value) for name, value in trace["taps"].items()} | {"logits": trace["logits"]}


def decoded(run: dict[str, Any], arrays: Mapping[str, Array]) -> dict[str, Any]:
    run = {"identity": None, "repeats": {}} | run
    taps = {name: arrays[name] for name in run["taps"]}
    taps |= {name: for_each_head(taps[name][:, 0], heads) for name, heads in run["repeats"].items()}
    biases = run["sampling"]["logit_bias"]
    run["sampling"]["logit_bias"] = {int(token): -math.inf if bias is None else bias for token, bias in biases.items()}
    decisions = [{key: math.nan if value is None else value for key, value in one.items()} for one in run["decisions"]]
    trace = {name: run[name] for name in _PLAIN} | {
        "taps": taps,
        "logits": arrays["logits"],
        "left_out": tuple(run["left_out"]),
        "patched": tuple(run["patched"]),
        "sampling": _record(Sampling, run["sampling"]),
        "reply": run["reply"] and _record(Reply, run["reply"]),
        "decisions": [_record(Decision, decision) for decision in decisions],
    }
    _check(trace)
    return trace


def _record(kind: type[T], stored: Mapping[str, Any]) -> T:
    """Keys that a later release added are passed over."""
    return kind(**{field.name: stored[field.name] for field in fields(kind) if field.name in stored})


def _finite(value: object) -> object:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _check(trace: Mapping[str, Any]) -> None:
    for name, kind in _PLAIN.items():
        if not isinstance(trace[name], kind):
            raise ValueError(f"its {name} is of the wrong type")
    total, logits = len(trace["ids"]), trace["logits"]
    if not 0 <= trace["start"] < trace["prompt_tokens"] <= total == len(trace["tokens"]):
        raise ValueError("its counts of tokens disagree")
    generated = total - trace["prompt_tokens"]
    if logits.ndim != 2 or not (generated < len(logits) <= total or generated == len(logits) == 0):
        raise ValueError("its logits have the wrong shape")
    for name, value in trace["taps"].items():
        if value.dtype != np.float32 or value.shape[is_grid(name)] != total - trace["start"]:
            raise ValueError(f"{name} has the wrong shape or type")
