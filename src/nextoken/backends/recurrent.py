"""The reference for recurrent layers, in NumPy: a short convolution and the gated delta rule, a token at a time."""

import numpy as np

from nextoken.arrays import Array, Floats
from nextoken.backends.base import Backend
from nextoken.graph import ops


def blank(op: ops.Recurrence) -> Floats:
    """The state before the first token."""
    return np.zeros(op.state_shape, np.float32)


def advance(op: ops.Recurrence, state: Floats, inputs: list[Floats], backend: Backend) -> tuple[Floats, Array]:
    """One token's inputs and the state before it → the state after it and its output."""
    if isinstance(op, ops.Convolve):
        recent = np.vstack([state, inputs[0].ravel()])  # [length, channels], oldest first
        blended = (recent * backend.weight(op.weight).T).sum(0) + (backend.weight(op.bias) if op.bias else 0.0)
        return recent[1:], blended.reshape(op.shape)

    assert isinstance(op, ops.DeltaRule)
    q, k, v, beta, decay = inputs
    heads = np.arange(len(v))
    shared = heads % len(k) if op.interleaved else heads // (len(v) // len(k))
    q, k = q[shared], k[shared]
    state = state * decay[:, None, None]  # [heads, key width, value width]
    correction = (v - np.einsum("hk,hkv->hv", k, state)) * beta[:, None]
    state = state + k[:, :, None] * correction[:, None, :]
    return state, np.einsum("hk,hkv->hv", q, state)
