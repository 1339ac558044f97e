"""Prometheus metrics. Counts are added when a request ends, so they cost nothing for each token."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from nextoken.engine import Engine
from nextoken.server.driver import Ticket

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)


class Metrics:
    def __init__(self, engine: Engine) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("nextoken_requests", "Completion requests.", ["route", "status"], registry=registry)
        self._prompt = Counter("nextoken_prompt_tokens", "Prompt tokens accepted.", registry=registry)
        self._cached = Counter("nextoken_cached_tokens", "Prompt tokens found in the cache.", registry=registry)
        self._made = Counter("nextoken_completion_tokens", "Tokens generated.", registry=registry)
        self._first = Histogram("nextoken_first_token_seconds", "Until a token.", buckets=_SECONDS, registry=registry)
        self._whole = Histogram("nextoken_request_seconds", "Until the end.", buckets=_SECONDS, registry=registry)
        scheduler = engine.scheduler
        for name, meaning, read in (
            ("sequences_running", "Sequences in the batch.", lambda: len(scheduler.running)),
            (
                "sequences_waiting",
                "Sequences not yet in it.",
                lambda: sum(not s.done for s in scheduler.waiting.copy()),
            ),
            ("cache_pages_held", "Pages that running sequences hold.", lambda: scheduler.pool.held),
            ("cache_pages", "Pages that the cache can hold.", lambda: scheduler.pool.size),
        ):
            Gauge(f"nextoken_{name}", meaning, registry=registry).set_function(read)

    def record(self, ticket: Ticket, arrived: float, now: float) -> None:
        usage = ticket.completion.usage()
        self._prompt.inc(usage.prompt)
        self._cached.inc(usage.cached)
        self._made.inc(usage.generated)
        self._whole.observe(now - arrived)
        if ticket.first_token is not None:
            self._first.observe(ticket.first_token - arrived)
