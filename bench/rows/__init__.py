"""The rows of the benchmark. Each is a function of a `Field`; docs/internals/benchmarks.md has the method."""

from bench.rows import footprint, quality, replies, throughput

ROWS = {
    "speed": throughput.speed,
    "depth": throughput.depth,
    "batch": throughput.batch,
    "replies": replies.replies,
    "speculation": replies.speculation,
    "avx2": throughput.avx2,
    "neighbour": throughput.neighbour,
    "start": footprint.start,
    "memory": footprint.memory,
    "quality": quality.quality,
}
