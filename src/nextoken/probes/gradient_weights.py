"""Weight gradients of the next-token loss, from each operation's input and the gradient of its result."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Real

import numpy as np

from nextoken.arrays import Floats
from nextoken.backends.base import Backend
from nextoken.checkpoint import Checkpoint
from nextoken.engine import Engine, Request
from nextoken.errors import OptionError, PromptError
from nextoken.graph import ops
from nextoken.graph.backward_ops import Metric
from nextoken.graph.weights import Tensor, Weights
from nextoken.probes.gradients import Backward, backward_request, require_backward, require_memory, run_backward
from nextoken.probes.trace import UnknownName
from nextoken.probes.weight_view import views
from nextoken.system import memory


class WeightGradients(Mapping[str, Floats]):
    """By the names and in the shapes of `Model.weights`. A tied head and embedding both show the sum of their two."""

    __eq__, __hash__ = object.__eq__, object.__hash__  # a mapping's own would compare arrays

    def __init__(self, checkpoint: Checkpoint, stored: Mapping[str, Floats], scores: list[Floats]) -> None:
        self._views, self._stored = dict(views(checkpoint)), stored
        self.scores = scores  # for each text, the log-probability of each token after its first
        self.loss = -float(np.concatenate(scores).mean())  # in nats for each token

    def __getitem__(self, name: str) -> Floats:
        if name not in self._views:
            raise UnknownName.among(self._views, name, "This model has no weight named")
        view = self._views[name]
        return view.arranged(self._stored[view.stored]) / np.float32(view.factor)

    def __iter__(self) -> Iterator[str]:
        return iter(self._views)

    def __len__(self) -> int:
        return len(self._views)

    def __repr__(self) -> str:
        return f"<Gradients of {len(self)} weights, at a loss of {self.loss:.4f}>"

    def applied_to(self, checkpoint: Checkpoint, backend: Backend, learning_rate: float) -> Checkpoint:
        """A copy whose weights are less `learning_rate` times their gradients. Sinusoidal positions are not learned."""
        if isinstance(learning_rate, bool) or not isinstance(learning_rate, Real) or not 0 < learning_rate < math.inf:
            raise OptionError(f"learning_rate must be a number above 0, not {learning_rate!r:.60}.", "learning_rate")
        if {name: array.shape for name, array in self._stored.items()} != checkpoint.plan.weights:
            raise OptionError("gradients are of a model of another shape. Take them from this one.", "gradients")
        memory.require("a copy", {"a copy": sum(gradient.nbytes for gradient in self._stored.values())})
        fixed = self._views["W_pos"].stored if checkpoint.architecture.positions == "sinusoidal" else None
        tensors = {}
        for name, gradient in self._stored.items():
            with np.errstate(all="ignore"):
                moved = backend.weight(name) - np.float32(0 if name == fixed else learning_rate) * gradient
            if not np.isfinite(moved).all():
                message = f"learning_rate {learning_rate} has made {name} overflow. Start again with a lower one."
                raise OptionError(message, "learning_rate")
            tensors[name] = Tensor.holding(moved)
        return replace(checkpoint, weights=Weights(tensors))


def take_weight_gradients(checkpoint: Checkpoint, engine: Engine, texts: Sequence[Request]) -> WeightGradients:
    require_backward(checkpoint, engine)
    if not texts or min(len(text.prompt) for text in texts) < 2:
        raise PromptError("The loss needs at least one text, and two tokens in each: one to read and one to predict.")
    plan = checkpoint.plan
    weighted = [op for op in plan.ops if isinstance(op, ops.Embed | ops.Affine | ops.Linear)]
    inputs = tuple(dict.fromkeys(name for op in weighted for name in op.inputs))
    results = [op.name for op in weighted]
    requests = [
        backward_request(checkpoint, replace(text, prompt=ids[:-1]), Metric(tuple(ids[1:])), results, inputs)
        for text in texts
        for ids in [text.prompt]
    ]
    sizes = [4 * math.prod(shape) for shape in plan.weights.values()]
    longest = max(requests, key=lambda request: len(request.prompt))
    cure = "Use shorter texts or a smaller model."
    require_memory(engine, longest, cure, copies=len(requests), besides=sum(sizes) + max(sizes))

    sums = {name: np.zeros(shape, np.float32) for name, shape in plan.weights.items()}
    scores = []
    for result in run_backward(engine, requests):
        scores.append(result.scores)
        for op in weighted:
            _accumulate(sums, op, result)
    for total in sums.values():
        total /= -sum(map(len, scores))  # from the sum of log-probabilities to the mean loss
    return WeightGradients(checkpoint, sums, scores)


def _accumulate(sums: Mapping[str, Floats], op: ops.Embed | ops.Affine | ops.Linear, result: Backward) -> None:
    dy, ids = result.gradient(op.name), result.request.prompt
    if isinstance(op, ops.Embed):
        np.add.at(sums[op.table], ids if op.by == "id" else np.arange(len(ids)), dy.reshape(len(ids), -1))
        return
    x = result.taps[op.inputs[0]]
    if isinstance(op, ops.Affine):  # every head shares the gain
        dy = dy.reshape(-1, op.shape[-1])
        sums[op.gain][:] += (dy * x.reshape(dy.shape)).sum(0)
    else:
        dy = dy.reshape(len(ids), -1)
        sums[op.weight][:] += dy.T @ x.reshape(len(ids), -1)
    if op.bias:
        sums[op.bias][:] += dy.sum(0)
