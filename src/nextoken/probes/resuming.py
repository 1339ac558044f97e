"""Run the model from a value in its middle. Nothing before that value is computed, and nothing is left in the cache."""

from collections.abc import Iterator
from contextlib import contextmanager

from nextoken.engine import Engine
from nextoken.engine.kv.pages import PagePool, PageTable
from nextoken.errors import CapacityError


@contextmanager
def borrowed(engine: Engine) -> Iterator[tuple[PagePool, list[PageTable]]]:
    """The back end for one step, with the page pool. Tables that are put in the list are released afterwards."""
    with engine:
        pool, tables = engine.scheduler.pool, list[PageTable]()
        try:
            yield pool, tables
        finally:
            for table in tables:
                pool.close(table, (), 0)


def cache_is_full() -> CapacityError:
    return CapacityError("The cache has no room for this probe. Raise cache_bytes, or let running streams finish.")
