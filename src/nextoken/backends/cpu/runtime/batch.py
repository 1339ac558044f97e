"""A step's batch as the tables that the cpu kernels read."""

from nextoken.arrays import ceil_div
from nextoken.backends.batch import Batch
from nextoken.backends.cache import Kind
from nextoken.backends.cpu.layouts import PARTITION, SPAN_FIELDS

SPLIT_KV_TOKENS = 16  # up to so many tokens in a segment, each token's partitions are split among threads


class BatchTables:
    def __init__(self, batch: Batch, span: int) -> None:
        """`span` tokens go into one attention task."""
        tokens: list[int] = []  # TOKEN_FIELDS for each
        spans: list[int] = []  # SPAN_FIELDS for each
        sequences: list[int] = []  # SEQUENCE_FIELDS for each
        (pages, window_pages, _), partial = batch.blocks, 0
        for segment, (first, table) in zip(batch.segments, batch.starts, strict=True):
            ids, start, stop = segment.ids, segment.start, segment.stop
            count = len(ids)
            sequences += first, start, stop, stop - segment.draft_tokens, *(segment.blocks[Kind.STATES] or (0,))
            partitions, second = ceil_div(stop, PARTITION), segment.pair_start or stop
            splits = partitions if count <= SPLIT_KV_TOKENS else 1
            if segment.parents:
                for index, (token, ancestors) in enumerate(zip(ids, segment.ancestors, strict=True)):
                    position, own = start + ancestors.bit_count() - 1, partial + index * splits
                    tokens += token, position, start + index, start, ancestors, table, own, splits, 0
            else:
                for index, token in enumerate(ids):
                    slot = start + index
                    tokens += token, slot, slot, slot, 1, table, partial + index * splits, splits, slot >= second
            for index in range(0, count, span):
                size, own = min(span, count - index), partial + index * splits
                if splits == 1:
                    spans += first + index, size, 0, partitions, own, stop
                else:
                    for partition in range(splits):
                        spans += first + index, size, partition, partition + 1, own + partition, stop
            partial += count * splits
        self.tables = tokens, batch.picked, spans, pages, window_pages, sequences
        # In the order of `jobs.Domain`.
        tasks = len(spans) // len(SPAN_FIELDS)
        self.counts = batch.rows, len(batch.picked), tasks, partial, len(pages), len(batch.segments)
