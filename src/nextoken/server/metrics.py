"""Prometheus metrics. Counts are added when a request ends, so they cost nothing for each token."""

from collections.abc import Callable, Mapping
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from nextoken.engine.scheduler import Scheduler
from nextoken.model import Model
from nextoken.server.driver import Ticket

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)
_GAUGES: dict[str, tuple[str, Callable[[Scheduler], int]]] = {
    "sequences_running": ("Sequences in the batch.", lambda scheduler: len(scheduler.running)),
    "sequences_waiting": (
        "Sequences not yet in it.",
        lambda scheduler: sum(not sequence.done for sequence in scheduler.waiting.copy()),
    ),
    "cache_pages_held": ("Pages that running sequences hold.", lambda scheduler: scheduler.pool.held),
    "cache_pages": ("Pages that the cache can hold.", lambda scheduler: scheduler.pool.size),
}


class Metrics:
    def __init__(self, models: Mapping[str, Model]) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("nextoken_requests", "POST requests.", ["route", "status"], registry=registry)
        count = partial(Counter, labelnames=["model"], registry=registry)
        time = partial(Histogram, labelnames=["model"], registry=registry, buckets=_SECONDS)
        self._prompt = count("nextoken_prompt_tokens", "Prompt tokens accepted.")
        self._cached = count("nextoken_cached_tokens", "Prompt tokens found in the cache.")
        self._made = count("nextoken_completion_tokens", "Tokens generated.")
        self._first = time("nextoken_first_token_seconds", "Until a token.")
        self._whole = time("nextoken_request_seconds", "Until the end.")
        gauges = [
            (Gauge(f"nextoken_{name}", meaning, ["model"], registry=registry), read)
            for name, (meaning, read) in _GAUGES.items()
        ]
        for name, model in models.items():
            for metric in (self._prompt, self._cached, self._made, self._first, self._whole):
                metric.labels(name)  # so that it shows before the first request
            for gauge, read in gauges:
                gauge.labels(name).set_function(partial(read, model.engine.scheduler))

    def record(self, model: str, ticket: Ticket, arrived: float, now: float) -> None:
        usage = ticket.work.usage()
        self._prompt.labels(model).inc(usage.prompt)
        self._cached.labels(model).inc(usage.cached)
        self._made.labels(model).inc(usage.generated)
        self._whole.labels(model).observe(now - arrived)
        if ticket.first_token is not None:
            self._first.labels(model).observe(ticket.first_token - arrived)
