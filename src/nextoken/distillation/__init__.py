"""Self-distillation of a draft head: the model writes a corpus, and the head learns to foresee it.

No request is ever learned from, so nothing that one user sends reaches another through a head.
"""

import tempfile
from collections.abc import Callable
from functools import partial
from io import BytesIO

import numpy as np

from nextoken.arrays import Floats, Ints
from nextoken.backends.base import Progress
from nextoken.distillation import training
from nextoken.distillation.corpus import Corpus
from nextoken.engine.builder import RequestMaker
from nextoken.engine.speculative.head import DraftHead, HeadWeights
from nextoken.errors import CapacityError, OptionError
from nextoken.graph.plan import Plan
from nextoken.system import disk_cache

TOKENS = 200_000  # in the corpus; acceptance still rises with more
RECIPE = 1  # raise it when a head must be trained again. A digest of the source would cost minutes at every release.


def draft_head(plan: Plan, identity: str, writer: Callable[[], RequestMaker], progress: Progress | None) -> DraftHead:
    """From the disk cache, or else trained and put there. `writer` loads the model that writes the corpus."""
    assert plan.head
    file = disk_cache.path("weights", "head", identity, RECIPE, TOKENS)
    if (data := disk_cache.read(file)) is None:
        np.savez(saved := BytesIO(), allow_pickle=False, **_distil(plan, writer, progress or (lambda *_: None)))
        disk_cache.write(file, [data := saved.getvalue()])
    return DraftHead(np.load(BytesIO(data)), plan.head.inputs[0])


def _distil(plan: Plan, writer: Callable[[], RequestMaker], progress: Progress) -> HeadWeights:
    head, maker = plan.head, writer()
    assert head

    def unembedding(tokens: Ints) -> Floats:
        return np.concatenate([maker.engine.backend.weight(head.weight, token, token + 1) for token in tokens])

    try:
        with tempfile.TemporaryFile() as file:
            corpus = Corpus(file, TOKENS, plan.weights[head.weight][1])
            corpus.write(maker, head.inputs[0], partial(progress, "Writing text for the draft head"))
            if corpus.filled < TOKENS:
                raise OptionError("The model's context is too short to train a draft head. Leave draft out.", "draft")
            return training.train(corpus, unembedding, partial(progress, "Training the draft head"))
    except OSError as error:
        cause = f"Training a draft head needs a temporary file in {tempfile.gettempdir()} ({error.strerror})"
        raise CapacityError(f"{cause}. Free some space there, or set TMPDIR.") from None
