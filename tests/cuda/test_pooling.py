import numpy as np
from support.encoders import write_modules
from support.tiny import write_tiny

import nextoken


def test_a_decoder_that_pools_needs_no_head(load, tmp_path):
    sizes = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    write_modules(write_tiny(tmp_path, "llama", **sizes), "Pooling", "Normalize", pooling_mode="mean")
    texts = ["abc", "hello"]
    expected = nextoken.load(tmp_path, backend="reference").embed(texts)
    np.testing.assert_allclose(load(tmp_path, precision="exact").embed(texts), expected, atol=1e-5)
