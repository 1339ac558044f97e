"""What the tests of the probes share."""

import numpy as np


def some_ids(model, count, seed=0):
    return np.random.default_rng(seed).integers(0, min(model.tokenizer.size, 256), count).tolist()


def assert_near(got, wanted, tolerance=1e-4, name=""):
    """Within a share of the largest finite value, with infinities in the same places."""
    wanted = np.asarray(wanted)
    assert np.shape(got) == wanted.shape, name
    largest = np.abs(wanted[np.isfinite(wanted)]).max()
    np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * max(largest, 1), err_msg=name)


def assert_same(model, got, wanted):
    """Bit for bit on `cpu`. NumPy's sums depend on how many rows they are given, so `reference` can only be near."""
    if model.engine.backend.name == "reference":
        assert_near(got, wanted, 2e-5)
    else:
        np.testing.assert_array_equal(got, wanted)
