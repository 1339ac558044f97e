"""A trace's fields as a safetensors file. docs/reference/trace-format.md is the specification."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import asdict, fields
from pathlib import Path
from types import UnionType
from typing import Any, TypeVar

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from nextoken.engine import Reply
from nextoken.errors import NextokenError
from nextoken.probes.prediction import Decision
from nextoken.probes.trace_names import is_grid
from nextoken.sampling import Sampling
from nextoken.system.atomic import replacing

FORMAT, VERSION = "nextoken.trace", 1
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
    sampling = asdict(trace["sampling"])
    sampling["logit_bias"] = {token: _finite(bias) for token, bias in sampling["logit_bias"].items()}
    run = {name: trace[name] for name in (*_PLAIN, "left_out", "patched")} | {
        "taps": list(trace["taps"]),
        "sampling": sampling,
        "reply": trace["reply"] and asdict(trace["reply"]),
        "decisions": [{key: _finite(value) for key, value in vars(one).items()} for one in trace["decisions"]],
    }
    arrays = {name: np.ascontiguousarray(value) for name, value in {**trace["taps"], "logits": trace["logits"]}.items()}
    with replacing(path, SafetensorError) as partial:
        save_file(arrays, partial, {"format": FORMAT, "version": str(VERSION), "run": json.dumps(run)})


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    if not Path(path).is_file():
        raise NextokenError(f"There is no file {path}.")
    try:
        with safe_open(path, "np") as file:
            trace = _run(file.metadata() or {}, path)
            trace["taps"] = {name: file.get_tensor(name) for name in trace["taps"]}
            trace["logits"] = file.get_tensor("logits")
        _check(trace)
    except OSError as error:
        raise NextokenError(f"{path} cannot be read: {error}.") from None
    except (SafetensorError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise NextokenError(f"{path} is damaged or is not a trace ({error!s:.120}). Save it again.") from None
    return trace


def _run(metadata: Mapping[str, str], path: object) -> dict[str, Any]:
    if metadata.get("format") != FORMAT:
        raise NextokenError(f"{path} is a safetensors file, but not a trace. Give one that Trace.save wrote.")
    if (version := int(metadata["version"])) > VERSION:
        raise NextokenError(f"{path} is in trace format {version}, and this release reads {VERSION}. Upgrade nextoken.")
    run = {"identity": None} | json.loads(metadata["run"])
    biases = run["sampling"]["logit_bias"]
    run["sampling"]["logit_bias"] = {int(token): -math.inf if bias is None else bias for token, bias in biases.items()}
    decisions = [{key: math.nan if value is None else value for key, value in one.items()} for one in run["decisions"]]
    return {name: run[name] for name in (*_PLAIN, "taps")} | {
        "left_out": tuple(run["left_out"]),
        "patched": tuple(run["patched"]),
        "sampling": _record(Sampling, run["sampling"]),
        "reply": run["reply"] and _record(Reply, run["reply"]),
        "decisions": [_record(Decision, decision) for decision in decisions],
    }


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
    if logits.ndim != 2 or not total - trace["prompt_tokens"] < len(logits) <= total:
        raise ValueError("its logits have the wrong shape")
    for name, value in trace["taps"].items():
        if value.dtype != np.float32 or value.shape[is_grid(name)] != total - trace["start"]:
            raise ValueError(f"{name} has the wrong shape or type")
