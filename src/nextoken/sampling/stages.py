"""The arithmetic of choosing, one function a stage.

A *weight* is a probability that has not been divided by the total; the likeliest token weighs 1. Each filter returns
the positions that stay, in rising order, and gives a tie to the lower position. None sorts the whole vocabulary.
"""

from hashlib import blake2b

import numpy as np

from nextoken.arrays import Array, Floats, Ints

_BLOCK = 256
_BELOW_ONE = 1 - 2**-52


def softmax(logits: Array) -> Floats:
    """Probabilities along the last axis."""
    weights = _shifted(logits)
    np.exp(weights, out=weights)
    weights /= weights.sum(axis=-1, keepdims=True)
    return weights


def log_softmax(logits: Array) -> Floats:
    """Log-probabilities along the last axis."""
    shifted = _shifted(logits)
    shifted -= np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return shifted


def _shifted(logits: Array) -> Floats:
    shifted: Floats = np.subtract(logits, logits.max(axis=-1, keepdims=True), dtype=np.float32)
    return shifted


def penalise(scores: Floats, penalty: float) -> Floats:
    """Divide the positive scores by the penalty and multiply the negative ones."""
    penalty = _within_float32(penalty)
    return np.where(scores > 0, scores / penalty, scores * penalty)


def weigh(scores: Floats, best: float, temperature: float) -> Floats:
    """exp((score − best) / temperature). With the best score taken off first, no temperature overflows it."""
    weights = scores - best
    if temperature != 1:
        weights *= 1 / _within_float32(temperature)
    np.exp(weights, out=weights)
    return weights


def _within_float32(factor: float) -> float:
    return min(max(factor, 1e-37), 1e37)


def top_k(scores: Floats, k: int) -> Ints:
    """The k highest scores."""
    # Deal the scores into many more than k piles. The k-th highest of the piles' maxima is a floor that at least k
    # scores reach, and few others do.
    piles = max(1024, 8 * k)
    depth = len(scores) // piles
    maxima = scores[: depth * piles].reshape(depth, piles).max(axis=0) if depth > 1 else scores
    floor = _kth_highest(maxima, k)
    leaders = (scores >= floor if floor > -np.inf else scores > floor).nonzero()[0]
    if len(leaders) <= k:
        return leaders
    scores = scores[leaders]
    return leaders[_highest(scores, k, _kth_highest(scores, k))]


def top_p(weights: Floats, p: float) -> Ints:
    """The fewest tokens that hold a share p of the weight: the token that crosses p stays."""
    if len(weights) <= _BLOCK:
        return _nucleus(weights, p)
    total = float(_block_sums(weights).sum(dtype=np.float64))
    # All the tokens under the last floor together weigh less than 1 − p. A higher floor leaves fewer to sort.
    last_floor = (1 - p) * total / len(weights)
    for floor in (64 * last_floor, last_floor):
        leaders = (weights >= floor).nonzero()[0]
        heavy = weights[leaders]
        if heavy.sum() >= p * total:
            break
    return leaders[_nucleus(heavy, p, total)]


def _nucleus(weights: Floats, p: float, total: float | None = None) -> Ints:
    falling = np.sort(weights)[::-1]
    running = falling.astype(np.float64).cumsum()
    last = min(int(running.searchsorted(p * (total or running[-1]))), len(weights) - 1)
    return _highest(weights, last + 1, falling[last])


def min_p(weights: Floats, p: float) -> Ints:
    """The tokens at least p times as likely as the likeliest."""
    return (weights >= p).nonzero()[0]


def _kth_highest(values: Floats, k: int) -> float:
    values = values.copy()
    values.partition(len(values) - k)
    return float(values[-k])


def _highest(values: Floats, count: int, lowest: float) -> Ints:
    """Where the `count` highest values are, given the lowest of them."""
    kept = (values >= lowest).nonzero()[0]
    if len(kept) > count:
        tied = (values[kept] == lowest).nonzero()[0]
        return np.delete(kept, tied[count - len(kept) :])
    return kept


def uniform(seed: int, choice: int, position: int) -> float:
    """A number in [0, 1) that depends on these three alone: there is no generator whose state could drift."""
    digest = blake2b(b"%d %d %d" % (seed, choice, position), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53


def pick(weights: Floats, draw: float) -> int:
    """Lay the weights end to end on [0, 1) and say which one `draw` falls on."""
    if len(weights) <= 2 * _BLOCK:
        return _locate(weights, draw)[0]
    block, draw = _locate(_block_sums(weights), draw)  # sums are vectorised and running sums are not
    start = block * _BLOCK
    return start + _locate(weights[start : start + _BLOCK], draw)[0]


def _locate(weights: Floats, draw: float) -> tuple[int, float]:
    """The weight that `draw` falls on, and how far along that weight it falls."""
    ends = weights.astype(np.float64).cumsum()
    target = min(draw, _BELOW_ONE) * ends.item(-1)
    index = int(ends.searchsorted(target, "right"))
    start = ends.item(index - 1) if index else 0.0
    return index, (target - start) / (ends.item(index) - start)


def _block_sums(weights: Floats) -> Floats:
    return np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK))
