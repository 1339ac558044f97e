"""The specification of the backward pass's operations, in plain NumPy, one sequence at a time."""

import math
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from nextoken.architecture import Activation, Attention
from nextoken.arrays import Array, Floats
from nextoken.backends.base import Backend, Segment
from nextoken.errors import OptionError
from nextoken.graph import backward_ops as back
from nextoken.graph import ops
from nextoken.graph.patches import AffinePatch

Evaluate = Callable[[ops.Op, Sequence[Floats], Segment, Backend], Floats]


def slope(function: Activation, x: Array, activate: Callable[[Activation, Array], Array]) -> Array:
    """Most activations are x times a gate, whose slope is then gate + x · gate′."""
    y: Array
    match function:
        case "relu":
            y = x > 0
        case "sigmoid":
            y = activate("sigmoid", x) * activate("sigmoid", -x)
        case "tanh":
            y = 1 - np.square(activate("tanh", x))
        case "silu":
            y = activate("sigmoid", x) + x * slope("sigmoid", x, activate)
        case "gelu":
            gate = (1 + np.vectorize(math.erf, otypes=[float])(x / math.sqrt(2))) / 2
            y = gate + x * np.exp(-x * x / 2) / math.sqrt(math.tau)
        case "gelu_tanh":  # (1 + tanh u) / 2 is the sigmoid of 2u
            linear, cubic = 2 * math.sqrt(2 / math.pi), 0.044715 * x * x
            u = linear * x * (1 + cubic)
            y = activate("sigmoid", u) + x * slope("sigmoid", u, activate) * linear * (1 + 3 * cubic)
    return y


def evaluate_backward(
    op: back.BackwardOp, inputs: Sequence[Floats], segment: Segment, backend: Backend, evaluate: Evaluate
) -> Array:
    """One operation on one segment's rows. `evaluate` computes any other, forward or backward."""
    dy = inputs[0]
    y: Array

    def run(other: ops.Op, *values: Array) -> Floats:
        return evaluate(other, values, segment, backend)

    def cached(op: ops.CacheOp, part: Literal["keys", "values"]) -> Array:
        """[query heads, positions so far, head width]."""
        spec = op.attention
        return backend.kv_read(op, part, segment).repeat(spec.heads // spec.kv_heads, axis=1).swapaxes(0, 1)

    def to_cache(spec: Attention, grid: Array, rows: Array) -> Array:
        """gridᵀ · rows for the segment's own positions, summed over the query heads that share a key/value head."""
        heads = (grid[:, :, segment.start :].swapaxes(1, 2) @ rows.swapaxes(0, 1)).swapaxes(0, 1)
        return np.asarray(heads.reshape(len(rows), spec.kv_heads, -1, spec.head_width).sum(2))

    match op:
        case back.Seed():
            assert segment.metric, "a backward pass needs a metric"
            (tokens, other), logits = segment.metric, inputs[0]
            y = -run(ops.Softmax("", (), ()), logits) if other is None else np.zeros_like(logits)
            y[np.arange(len(tokens)), tokens] += 1
            if other is not None:
                y[:, other] -= 1
        case back.LinearBackward():
            y = (dy.reshape(len(dy), -1) @ backend.weight(op.weight)).reshape(len(dy), *op.shape)
        case back.ActivateBackward():
            y = dy * slope(op.function, inputs[1], lambda name, x: run(ops.Activate("", (), op.shape, name), x))
        case back.DivisorBackward():
            y = -(dy * inputs[1]).sum(-1, keepdims=True) / inputs[2]
        case back.NormScaleBackward(norm=norm):
            deviation = inputs[2] - norm.epsilon if norm.epsilon_outside else inputs[2]
            y = dy / op.shape[-1] * run(ops.Normalise("", (), op.shape, norm), inputs[1], deviation)
        case back.RotateBackward():  # seen in a mirror, a rotation goes the other way
            mirror = np.where(np.arange(op.shape[-1]) < len(op.rotary.frequencies), np.float32(-1), 1)
            y = mirror * run(ops.Rotate("", (), op.shape, op.rotary), mirror * dy)
        case back.AttendBackward():
            q, place = inputs[1], ("", (), (), op.layer, op.attention)
            scores = run(ops.Scores(*place), q)
            pattern = run(ops.Softmax("", (), ()), scores)
            d_scores = run(back.SoftmaxBackward("", (), ()), run(back.MixBackward(*place, "pattern"), dy), pattern)
            d_queries = run(back.ScoresBackward(*place, "queries"), d_scores, scores, q)
            d_keys = run(back.ScoresBackward(*place, "keys"), d_scores, scores, q)
            y = np.concatenate([d_queries, d_keys, run(back.MixBackward(*place, "values"), dy, pattern)], axis=1)
        case back.SomeHeads():
            y = dy[:, op.first : op.first + op.shape[0]]
        case back.PickBackward():
            y = np.concatenate([np.zeros((len(segment.ids) - len(dy), *op.shape), np.float32), dy])
        case back.SliceBackward():
            y = np.zeros((len(dy), *op.shape), np.float32)
            y[:, op.index] = dy
        case back.PatchBackward():
            patch = segment.patches[op.target]
            if not isinstance(patch, AffinePatch):
                raise OptionError(
                    f"The patch for {op.target} is a Python function, and gradients cannot pass back through one. "
                    "Use a built-in patch such as steer or copy_from, or tap nothing before it.",
                    "patches",
                )
            rows = dy.swapaxes(0, int(op.is_grid))  # a built-in patch wants the tokens first
            y = np.where(patch.terms(rows.shape, segment.positions)[0], rows, 0).swapaxes(0, int(op.is_grid))
        case back.ScoresBackward(attention=spec):
            capping = 1 - np.square(inputs[1] / spec.score_cap) if spec.score_cap else 1
            dy = np.where(np.isneginf(inputs[1]), 0, dy * capping * spec.scale)
            y = (dy @ cached(op, "keys")).swapaxes(0, 1) if op.part == "queries" else to_cache(spec, dy, inputs[2])
        case back.SoftmaxBackward():
            y = inputs[1] * (dy - (dy * inputs[1]).sum(-1, keepdims=True))
        case back.MixBackward(part="pattern"):
            y = dy.swapaxes(0, 1) @ cached(op, "values").swapaxes(1, 2)
        case back.MixBackward():
            y = to_cache(op.attention, inputs[1], dy)
        case back.HeadResultsBackward():
            weight = backend.weight(op.weight).reshape(-1, *op.shape)  # [width, heads, head width]
            y = (dy.swapaxes(0, 1) @ weight.swapaxes(0, 1)).swapaxes(0, 1)
        case back.SumHeadsBackward():
            y = dy[:, None].repeat(op.shape[0], axis=1)
        case back.HeadLinearBackward():
            weight = backend.weight(op.weight).reshape(op.shape[0], -1, op.shape[1])  # [heads, head width, width]
            y = (dy.swapaxes(0, 1) @ weight).swapaxes(0, 1)
        case back.RepeatBackward():
            y = dy.sum(1) if len(op.shape) == 1 else np.pad(dy, ((0, 0), (0, op.shape[0] - dy.shape[1]), (0, 0)))
        case _:
            raise NotImplementedError(type(op).__name__)
    return y
