"""The plan as a table of vector kernels that one native call walks on every thread."""

from nextoken.backends.base import Backend, Progress
from nextoken.plan import Plan
from nextoken.weights import Weights


def open_cpu(plan: Plan, weights: Weights, *_: int | str | Progress | None) -> Backend:
    raise NotImplementedError("the cpu back end")
