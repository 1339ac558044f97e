"""Models with random weights that exist only in memory, and a way to run code beside them in another process."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path
from unittest import mock

import numpy as np
from support.rig import normal

import nextoken
from nextoken.architecture import (
    Architecture,
    Attention,
    Block,
    Experts,
    FeedForward,
    GatedDelta,
    Norm,
    ShortConvolution,
)
from nextoken.backends.base import Segment
from nextoken.checkpoint import Checkpoint
from nextoken.graph.rope import geometric
from nextoken.graph.weights import Tensor, Weights
from nextoken.text import Tokenizer
from nextoken.transformer import forward

VOCABULARY = 211
_ROTARY = geometric(1e4, 6)
_GATED = FeedForward(100, "silu", gated=True)
_PLAIN = Block(Attention(6, 2, 20, 0.3, qkv_bias=True, out_bias=True), FeedForward(100, "gelu_tanh", bias=True))

# Most share their widths, and so their kernels.
ARCHITECTURES = {
    "rotary": Architecture(
        "llama",
        VOCABULARY,
        width=100,
        context=1024,
        blocks=(
            Block(Attention(6, 2, 20, 0.3, _ROTARY, window=70, qk_norm=True), _GATED),
            Block(Attention(6, 2, 20, 0.3, _ROTARY), _GATED),
        ),
        norm=Norm(centre=False, epsilon=1e-5),
        layout="sandwich",
    ),
    "learned": Architecture(
        "gpt2",
        VOCABULARY,
        width=100,
        context=1024,
        blocks=(_PLAIN, _PLAIN),
        norm=Norm(centre=True, epsilon=1e-5, bias=True),
        positions="learned",
        tied=True,
    ),
    "hybrid": Architecture(
        "hybrid",
        VOCABULARY,
        width=100,
        context=1024,
        blocks=(
            Block(ShortConvolution(3), Experts(5, 2, 100, "silu", rescaled=True)),
            Block(GatedDelta(4, 2, 20, 20, 4, "silu"), _GATED),
        ),
        norm=Norm(centre=False, epsilon=1e-5),
    ),
}


def load(name="rotary", fingerprint=None, change=lambda arrays: None, **options):
    """`nextoken.load`, of one of `ARCHITECTURES`. `change` may edit the weights first."""
    architecture = ARCHITECTURES[name]
    plan = forward(architecture)
    arrays = {
        weight: normal(*shape, seed=seed) * (0.15 if len(shape) > 1 else 0.3) + weight.endswith("gain")
        for seed, (weight, shape) in enumerate(plan.weights.items())
    }
    change(arrays)
    tensors = {weight: Tensor.holding(array) for weight, array in arrays.items()}
    weights = Weights(tensors, fingerprint and (lambda: fingerprint))
    words = [f"w{number}" for number in range(VOCABULARY)]
    checkpoint = Checkpoint(name, architecture, plan, weights, Tokenizer.from_words(words, words[-1]))
    with mock.patch("nextoken.loading.open_checkpoint", return_value=checkpoint):
        return nextoken.load(name, **{"backend": "cpu"} | options)


def ids(count, seed=0):
    return np.random.default_rng(seed).integers(1, VOCABULARY - 1, count).tolist()


def segment(tokens, start, pages, outputs=1, **options):
    """With the same numbers for both kinds of page."""
    return Segment(tokens, start, (pages, pages, [0]), outputs, **options)


def run_script(script):
    """Its output, if it ends cleanly. It starts with `ids`, `load` and `segment` imported."""
    paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    source = f"from support.synthetic import ids, load, segment\n{textwrap.dedent(script)}"
    done = subprocess.run(
        [sys.executable, "-X", "faulthandler", "-W", "ignore::DeprecationWarning", "-c", source],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert (done.returncode, done.stderr) == (0, ""), f"exit status {done.returncode}:\n{done.stderr}"
    return done.stdout.strip()
