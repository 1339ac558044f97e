"""Batch jobs: JSON Lines in, JSON Lines out, in one process or on Ray."""
