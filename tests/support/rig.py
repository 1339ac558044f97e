"""Run a few operations on the cpu back end, and hold each to the reference back end's arithmetic in float64."""

from dataclasses import replace

import numpy as np

from nextoken.backends import open_backend
from nextoken.backends.base import Segment
from nextoken.backends.cache import pages_for
from nextoken.backends.reference import evaluate
from nextoken.graph import ops
from nextoken.graph.plan import LOGITS
from nextoken.graph.recorder import Recorder
from nextoken.graph.weights import Codes, Grid, Tensor, Weights

GRIDS = {  # under GGUF's names, and some that no file has
    "7 bits": Grid(7, 32),
    "Q8_0": Grid(8, 32),
    "Q8_1": Grid(8, 32, minimum=True),
    "Q6_K": Grid(6, 16, span=256),
    "Q5_0": Grid(5, 32),
    "Q5_1": Grid(5, 32, minimum=True),
    "Q5_K": Grid(5, 32, minimum=True, span=256),
    "Q4_0": Grid(4, 32),
    "Q4_1": Grid(4, 32, minimum=True),
    "Q4_K": Grid(4, 32, minimum=True, span=256),
}


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def dense(rows, width, dtype="float32"):
    import ml_dtypes  # noqa: F401  (it teaches NumPy "bfloat16")

    return Tensor.holding((normal(rows, width, seed=1) * width**-0.5).astype(dtype))


def coded(rows, width, grid):
    """Random codes and signed scales. The first row holds only the lowest code, and the second only the highest."""
    draw, terms = np.random.default_rng(2), 2 if grid.minimum else 1
    codes = draw.integers(0, 1 << grid.bits, (rows, width), np.uint8)
    codes[0], codes[1] = 0, (1 << grid.bits) - 1
    factors = (normal(rows, width // (grid.span or grid.group), terms) / 100).astype(np.float16)
    factors[2] *= 1e-3  # subnormal
    steps = draw.integers(-128, 128, (rows, width // grid.group, terms), np.int8) if grid.span else None

    def read(start, stop):
        return Codes(grid, codes[start:stop], factors[start:stop], None if steps is None else steps[start:stop])

    return Tensor((rows, width), grid, read)


class Rig(Recorder):
    """Record operations on `given` values, then `open` it and `run` steps. Weights that are not set are random."""

    def __init__(self, positions):
        super().__init__()
        self.positions, self.tensors = positions, {}

    def given(self, name, rows):
        """A value that holds `rows[position]`. Tables of positions are never quantized."""
        self.tensors[name] = Tensor.holding(np.ascontiguousarray(rows.reshape(self.positions, -1), np.float32))
        flat = self.embed(f"{name}.flat", name, self.positions, rows[0].size, by="position")
        return self._record(ops.Alias(name, (flat,), rows.shape[1:]))

    def matmul(self, name, x, tensor, bias=False):
        self.tensors[name] = tensor
        return self.linear(name, x, name, tensor.shape[:1], bias)

    def mask(self, name, x, keep):
        return self._record(ops.Mask(name, (x, keep), self._shape(x)))

    def attention(self, name, q, k, v, spec, layer=0):
        keys = self.kv_write(f"{name}.keys", self.given(f"{name}.k", k), layer, spec, "keys")
        values = self.kv_write(f"{name}.values", self.given(f"{name}.v", v), layer, spec, "values")
        return self.attend(name, self.given(f"{name}.q", q), keys, values, layer, spec)

    def open(self, precision="exact", threads=2):
        """A back end expects an embedding and a head, so small ones are added."""
        self.embed("head.ids", "head.ids", 1000, 8, by="id")
        self.matmul(LOGITS, self.given("head.x", normal(self.positions, 8)), dense(1000, 8))
        plan = self.plan()
        for name, shape in plan.weights.items():
            self.tensors.setdefault(name, Tensor.holding(normal(*shape, seed=len(self.tensors))))
        options = {"backend": "cpu", "precision": precision, "threads": threads, "cache_bytes": 32 << 20}
        self.backend = open_backend(plan, Weights(self.tensors), self.positions, **options)
        self.tapped = replace(plan, taps=tuple(op.name for op in plan.ops if op.width))
        self.pages = list(range(pages_for(self.positions) * 2))[::-2]  # neither adjacent nor in order
        return self

    def run(self, start=0, stop=None):
        """Every value at those positions. A token's id is its position."""
        ids = list(range(start, self.positions if stop is None else stop))
        self.segment = Segment(ids, start, (self.pages, self.pages, ()), len(ids))
        self.values = self.backend.step(self.tapped, [self.segment])[0].taps
        return self.values

    def expected(self, name):
        """What the reference makes of the inputs that the operation had in the last run."""
        op = self.tapped.named[name]
        inputs = [self.values[source].astype(np.float64) for source in op.inputs if source in self.values]
        with np.errstate(all="ignore"):
            return evaluate(op, inputs, self.segment, self.backend)

    def check(self, *names, tolerance=3e-6):
        for name in names:
            assert_near(self.values[name], self.expected(name), tolerance, name)


def assert_near(got, expected, tolerance, name=""):
    """To within a share of each token's largest number."""
    assert got.shape == expected.shape, name
    got, expected = got.reshape(len(got), -1), expected.reshape(len(got), -1)
    errors = np.abs(got - expected).max(1) / (np.abs(expected).max(1) + 1e-30)
    assert errors.max() <= tolerance, f"{name}: off by {errors.max():.2g} at token {errors.argmax()}"


def assert_same_bits(got, expected, name=""):
    assert np.isfinite(expected).all(), name
    np.testing.assert_array_equal(got.view(np.uint32), expected.view(np.uint32), name, strict=True)
