"""The thread that steps the engines, and tells the event loop when a response has something to send."""

import asyncio
import logging
import math
import threading
from collections.abc import Iterable
from time import perf_counter

from nextoken.engine import Engine
from nextoken.server.work import Work

# Waking the event loop and the client takes a core from the kernels. So after a stream's first token, those that
# follow within this many seconds of each other leave in one write.
FLUSH_INTERVAL = 0.02
STUCK_SECONDS = 300  # several times the longest step of a large model on a slow machine


class EngineDownError(Exception):
    """The thread that steps the engine has died, or is stuck in a step."""


class Ticket:
    """Work under way. `news` is set when it is done or, for a stream, has more to send."""

    def __init__(self, work: Work) -> None:
        self.work = work
        self.news = asyncio.Event()
        self.loop = asyncio.get_running_loop()
        self.first_token: float | None = None  # when it was chosen


class Driver:
    """Engines take turns, so that each step has all the cores. Those that are busy get equal time."""

    def __init__(self, engines: Iterable[Engine]) -> None:
        self._spent = dict.fromkeys(engines, 0.0)  # seconds in steps
        self._tickets: tuple[Ticket, ...] = ()  # only the event loop replaces it
        self._wanted = threading.Event()
        self._closing = self._dead = False
        self._step_began = math.inf  # while a step is under way
        self._thread = threading.Thread(target=self._run, name="nextoken-engine", daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        return not self._dead and perf_counter() - self._step_began < STUCK_SECONDS

    def start(self, work: Work) -> Ticket:
        ticket = Ticket(work)
        work.submit(guarded=True)
        self._tickets += (ticket,)
        self._wanted.set()
        if not self.alive:  # after the ticket is listed, so that a dying thread cannot miss it
            self.end(ticket)
            raise EngineDownError
        return ticket

    def end(self, ticket: Ticket) -> None:
        """Whatever is left of its work stops."""
        ticket.work.cancel()
        self._tickets = tuple(other for other in self._tickets if other is not ticket)

    def close(self) -> None:
        self._closing = True
        self._wanted.set()
        self._thread.join()

    def _run(self) -> None:
        try:
            self._drive()
        except BaseException:  # such as a panic in native code
            self._dead = True
            logging.getLogger("nextoken").exception("The engine's thread has died")
            for ticket in self._tickets:
                for sequence in ticket.work.sequences:
                    sequence.error = EngineDownError()
                ticket.loop.call_soon_threadsafe(ticket.news.set)

    def _drive(self) -> None:
        while not self._closing:
            self._wanted.wait()
            self._wanted.clear()
            flushed = 0.0
            while (engine := self._next()) and not self._closing:
                self._step_began = perf_counter()
                try:
                    engine.step()
                except Exception:  # the engine has ended the sequences that it was running
                    logging.getLogger("nextoken").exception("A step failed")
                now = perf_counter()
                self._spent[engine] += now - self._step_began
                self._step_began = math.inf
                if due := now - flushed >= FLUSH_INTERVAL:
                    flushed = now
                self._report(now, due)
            self._report(perf_counter(), True)  # a short one may have been done before it had its ticket

    def _next(self) -> Engine | None:
        """The busy engine that has had the least time. An idle one saves none up."""
        spent = self._spent
        chosen = min((engine for engine in spent if engine.busy), key=spent.__getitem__, default=None)
        if chosen:
            for engine in spent:
                spent[engine] = max(spent[engine], spent[chosen])
        return chosen

    def _report(self, now: float, due: bool) -> None:
        ready = []
        for ticket in self._tickets:
            work = ticket.work
            if first := ticket.first_token is None and work.begun:
                ticket.first_token = now
            if not ticket.news.is_set() and ((work.stream and (first or (due and work.begun))) or work.done):
                ready.append(ticket)
        if ready and not self._closing:
            ready[0].loop.call_soon_threadsafe(_announce, ready)


def _announce(tickets: list[Ticket]) -> None:
    for ticket in tickets:
        ticket.news.set()
