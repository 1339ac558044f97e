"""What a back end needs in order to start a sequence's next step before the sampler has chosen its token.

The back end guesses the token and checks its guess against the next segment that it is given. The sampler is not
involved, so running ahead cannot change a reply.
"""

from nextoken.backends.base import Ahead
from nextoken.engine.pages import PagePool
from nextoken.engine.sequence import Sequence
from nextoken.sampling import stages

MOST_CANDIDATES = 1024


def prepare_ahead(sequence: Sequence, pool: PagePool) -> Ahead | None:
    """None if no step will follow, or its token is hard to guess, or the cache has no room for it."""
    sampler, settings, length = sequence.sampler, sequence.request.sampling, len(sequence.tokens)
    adjusted = settings.logit_bias or settings.presence_penalty or settings.frequency_penalty or sampler.constraint
    candidates = 1 if settings.greedy else settings.top_k
    if sequence.observed or adjusted or not 0 < candidates <= MOST_CANDIDATES:
        return None
    if length + 1 >= sequence.limit or not pool.grow(sequence.table, length + 1):
        return None
    draw = 0.0 if settings.greedy else stages.uniform(settings.seed or 0, sampler.choice, sampler.position)
    filters = candidates, settings.top_p, settings.min_p
    return Ahead(sampler.size, settings.repetition_penalty, settings.temperature or 1.0, *filters, draw)
