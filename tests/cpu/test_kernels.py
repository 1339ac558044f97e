"""Each kernel against the reference, on awkward shapes, under every instruction set."""

from itertools import pairwise

import numpy as np
import pytest
from support.bfloat import multiply_in_bfloat16
from support.rig import GRIDS, Rig, assert_near, assert_same_bits, coded, dense, normal
from support.synthetic import ids, load

from nextoken.architecture import Attention, Norm
from nextoken.backends.reference import ACTIVATIONS
from nextoken.graph.rope import geometric, scaled
from nextoken.graph.weights import Tensor

pytestmark = pytest.mark.usefixtures("isa")

TOKENS = 100
COUNTS = [*range(1, 15), 25, 96, 97]  # every register tile, and either side of a cache tile
SPECIALS = [np.nan, np.inf, -np.inf]


def check_matmul(rig, name, tolerance):
    """It is right for a long step, and a token's result is the same to the bit in any shorter one."""
    whole = rig.run()[name]
    rig.check(name, tolerance=tolerance)
    for count in COUNTS:
        assert_same_bits(rig.run(TOKENS - count)[name], whole[-count:], f"{count} tokens")


def on_the_grid(width):
    """Activations that 8 bits hold exactly. The first two tokens' are all at one end of the range."""
    x = np.random.default_rng(width).integers(-127, 128, (TOKENS, width)).astype(np.float32)
    x[:, ::16], x[0], x[1] = 127, 127, -127
    return x * np.repeat(2.0 ** np.rint(normal(TOKENS, width // 32)), 32, axis=1)


@pytest.mark.parametrize(
    ("dtype", "rows", "width"),
    [
        ("float32", 1, 8),
        ("float32", 257, 20),
        ("float16", 33, 100),
        ("bfloat16", 101, 576),
        ("bfloat16", 17, 7),
    ],
)
def test_dense_matmul_and_embedding(dtype, rows, width):
    rig, weight = Rig(TOKENS), dense(rows, width, dtype)
    rig.matmul("y", rig.given("x", normal(TOKENS, width)), weight, bias=True)
    check_matmul(rig.open(), "y", 3e-6 if rows > 1 else 1e-4)
    assert_same_bits(rig.backend.weight("y"), weight.floats())
    assert_same_bits(rig.backend.weight("y", rows - 1), weight.floats(rows - 1))


@pytest.mark.parametrize(("dtype", "rows", "width"), [("float32", 257, 20), ("float16", 17, 7), ("bfloat16", 101, 576)])
@pytest.mark.parametrize("paired", [True, False])
def test_bf16_rounds_weights_and_for_a_dot_product_inputs_too(monkeypatch, paired, dtype, rows, width):
    multiply_in_bfloat16(monkeypatch, paired)
    rig, weight, x = Rig(TOKENS), dense(rows, width, dtype), normal(TOKENS, width)
    x[0, :2] = 1 + 2**-8, 1 + 3 * 2**-8  # ties
    rig.matmul("y", rig.given("x", x), weight)
    check_matmul(rig.open("bf16"), "y", 0.02)
    rounded, weight = (array.astype("bfloat16").astype(np.float32) for array in (x, weight.floats()))
    assert_same_bits(rig.backend.weight("y"), weight)
    assert_near(rig.run()["y"], (rounded if paired else x).astype(np.float64) @ weight.T, 3e-6)


@pytest.mark.filterwarnings("ignore:invalid value")  # signalling NaNs are among them
def test_every_float16_is_widened_exactly():
    halves = np.resize(np.arange(1 << 16, dtype=np.uint16), (656, 100)).view(np.float16)
    rig = Rig(1)
    rig.matmul("y", rig.given("x", normal(1, 100)), Tensor.holding(halves))
    np.testing.assert_array_equal(rig.open().backend.weight("y"), halves.astype(np.float32))


@pytest.mark.parametrize("grid", GRIDS.values(), ids=GRIDS)
def test_quantized_matmul_and_embedding(grid):
    width = 512 if grid.span else 96
    rig, weight = Rig(TOKENS), coded(45, width, grid)
    rig.matmul("y", rig.given("x", on_the_grid(width)), weight)
    assert_near(rig.open("q8").backend.weight("y"), weight.floats(), 2e-7)
    check_matmul(rig, "y", 5e-6)


@pytest.mark.parametrize(
    ("precision", "width", "loss"), [("q8", 20, 0.02), ("q8", 576, 0.02), ("q6", 100, 0.04), ("q4", 100, 0.25)]
)
def test_matmul_of_weights_quantized_at_load(monkeypatch, precision, width, loss):
    monkeypatch.setattr("nextoken.quant.calibration.Calibration.run", lambda _: None)  # it needs a whole model
    rig, weight = Rig(TOKENS), dense(77, width)
    rig.matmul("y", rig.given("x", normal(TOKENS, width) * 10.0 ** (3 * normal(TOKENS, 1))), weight, bias=False)
    check_matmul(rig.open(precision), "y", 0.02)
    assert_near(rig.backend.weight("y"), weight.floats(), loss)


@pytest.mark.parametrize(
    ("precision", "weight"),
    [*((name, dense(45, 20)) for name in ("exact", "bf16", "q8")), ("q8", coded(45, 96, GRIDS["Q4_1"]))],
    ids=["dense", "paired", "quantized", "with a minimum"],
)
def test_a_matmul_passes_on_nan_and_infinity_in_their_own_tokens(monkeypatch, precision, weight):
    multiply_in_bfloat16(monkeypatch)
    x = normal(6, weight.shape[1])
    x[:3, -1], x[3] = SPECIALS, 0
    rig = Rig(6)
    rig.matmul("y", rig.given("x", x), weight)
    y = rig.open(precision).run()["y"]
    assert not np.isfinite(y[:3]).any()
    assert np.abs(y[3]).max() < 1e-20
    assert_near(y[4:], rig.expected("y")[4:], 0.02)


@pytest.mark.parametrize(
    ("shape", "norm"),
    [
        ((8,), Norm(centre=True, epsilon=1e-2, gain=False, epsilon_outside=True)),
        ((100,), Norm(centre=True, epsilon=1e-5, bias=True)),
        ((576,), Norm(centre=False, epsilon=1e-5)),
        ((3, 20), Norm(centre=False, epsilon=1e-2, gain_offset=1.0)),
    ],
    ids=str,
)
def test_norm(shape, norm):
    x = normal(TOKENS, *shape) + 3
    x[1], x[2], x[3] = 0, x[2] * 1e15, x[3] * 1e-15
    x.reshape(TOKENS, -1)[0, -1] = np.nan
    rig = Rig(TOKENS)
    result = rig.norm("norm", rig.given("x", x), norm)
    rig.open().run(1)
    rig.check("norm.hook_scale", "norm.hook_normalized", result)
    np.testing.assert_array_equal(np.isnan(rig.run(0, 2)["norm.hook_scale"]), np.isnan(rig.expected("norm.hook_scale")))
    assert np.isnan(rig.values[result][0]).any()


@pytest.mark.parametrize(("width", "turned"), [(8, 8), (20, 6), (72, 36), (256, 256)])
def test_rope(width, turned):
    rig = Rig(300)
    rig.rotate("y", rig.given("x", normal(300, 3, width)), scaled(geometric(1e4, turned), 2.0, gain=1.2))
    rig.open()
    for start, stop in pairwise([0, 1, 256, 257, 300]):
        rig.run(start, stop)
        rig.check("y")


@pytest.mark.parametrize("function", ACTIVATIONS)
def test_activation(function):
    sizes = np.concatenate([[0, 1e-40, 1e-20, 87, 89, 104, 1e4, 1e10, 1e20], np.linspace(0, 20, 441)])
    rig = Rig(10)
    x = np.concatenate([sizes, -sizes, np.resize(SPECIALS, 100)]).reshape(10, 100)
    rig.activate("y", rig.given("x", x), function)
    y, expected = rig.open().run()["y"], rig.expected("y")
    np.testing.assert_allclose(y[:9], expected[:9], rtol=2e-6, atol=5e-7)
    assert np.isnan(y[9, 0])
    assert y[9, 1] == expected[9, 1]


@pytest.mark.parametrize("width", [1, 20, 72, 4100])
def test_elementwise(width):
    rig, x = Rig(19), normal(19, width)
    x[:3, -1] = SPECIALS
    a, b = rig.given("a", x), rig.given("b", normal(19, width, seed=1))
    keep = rig.given("keep", (normal(19, width, seed=2) > 0) & np.isfinite(x))
    names = rig.add("sum", a, b), rig.multiply("product", a, b), rig.scale("half", a, 0.5), rig.mask("masked", a, keep)
    values = rig.open().run()
    for name in names:
        np.testing.assert_array_equal(values[name], rig.expected(name))


ATTENTIONS = [  # the window is not compiled in, so each kernel is tried with several
    Attention(heads=1, kv_heads=1, head_width=8, scale=1.0),
    Attention(heads=6, kv_heads=2, head_width=20, scale=0.4),
    Attention(heads=7, kv_heads=1, head_width=72, scale=0.2),
    Attention(heads=2, kv_heads=2, head_width=256, scale=0.1),
]
CUTS = [0, 1, 2, 63, 64, 65, 128, 250, 255, 256, 257, 259, 275, 505, 520, 521]  # around pages and partitions


def attention_inputs(spec, positions):
    heads = spec.heads, spec.kv_heads, spec.kv_heads
    return [normal(positions, count, spec.head_width, seed=seed) for seed, count in enumerate(heads)]


@pytest.mark.parametrize("spec", ATTENTIONS, ids=lambda spec: f"{spec.heads}x{spec.head_width}")
@pytest.mark.parametrize(("precision", "stored", "tolerance"), [("exact", 0, 1e-5), ("q8", 1e-3, 4e-3)])
def test_attention(spec, precision, stored, tolerance):
    rig, (q, k, v) = Rig(CUTS[-1]), attention_inputs(spec, CUTS[-1])
    windows = [None, 1, 65, 257] if spec.head_width < 64 else [None]
    names = [
        rig.attention(f"window {window}", q, k, v, Attention(**vars(spec) | {"window": window}), layer)
        for layer, window in enumerate(windows)
    ]
    rig.open(precision, threads=3)
    pieces = [rig.run(start, stop) for start, stop in pairwise(CUTS)]
    whole = rig.run()
    rig.check(*names, tolerance=tolerance)
    for name in names:
        assert_same_bits(np.concatenate([piece[name] for piece in pieces]), whole[name], name)
    for part, rows in (("keys", k), ("values", v)):
        assert_near(rig.backend.kv_read(rig.tapped.named[names[0]], part, rig.segment), rows, stored, part)


@pytest.mark.parametrize(("precision", "tolerance"), [("exact", 1e-5), ("q8", 5e-3)])
@pytest.mark.parametrize(
    ("query", "key", "value"),
    [(1, 1, 1), (1, -1, -1), (0, 0, 0), (100, 100, 1e20), (1e-25, 1e-25, 1e-20)],
    ids=["aligned", "opposed", "zero", "huge", "tiny"],
)
def test_attention_sums_do_not_overflow(precision, tolerance, query, key, value):
    """Equal numbers throughout give the largest integer sums, and weights that all round the same way."""
    spec, rig = ATTENTIONS[3], Rig(300)
    rig.attention("z", *(np.full((300, 2, 256), number) for number in (query, key, value)), spec)
    np.testing.assert_allclose(rig.open(precision).run()["z"], np.full((300, 2, 256), value), rtol=tolerance)


@pytest.mark.parametrize("precision", ["exact", "q8"])
@pytest.mark.parametrize("part", range(3), ids=["query", "key", "value"])
def test_attention_passes_on_nan(precision, part):
    spec, rig = ATTENTIONS[1], Rig(300)
    inputs = attention_inputs(spec, 300)
    inputs[part][70 if part else -1, 0, -1] = np.nan
    rig.attention("z", *inputs, spec)
    rig.open(precision).run(0, 299)
    heads = np.isnan(rig.run(299)["z"][0]).any(-1)
    assert heads.tolist() == [True, bool(part), bool(part), False, False, False]


def test_recurrent_layers_and_experts_in_a_whole_model():
    """At a lossy precision a router's close call may go the other way, so there only the typical token is held."""
    prompt = ids(TOKENS)
    expected = load("hybrid", backend="reference").logits(prompt)
    assert_near(load("hybrid").logits(prompt), expected, 2e-4)
    assert np.median(np.abs(load("hybrid", precision="q8").logits(prompt) - expected)) < 0.1 * expected.std()
