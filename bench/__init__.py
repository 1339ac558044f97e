"""Benchmarks: nextoken beside other engines on the same model and threads. See docs/internals/benchmarks.md."""
