"""Compiles grammars with llguidance, and masks the logits of the tokens that would break one."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import count
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, WeakSet, finalize

import numpy as np

from nextoken.arrays import Floats
from nextoken.chat.grammar.worker import OutOfTimeError, StoppedError, Worker, check_wanted
from nextoken.errors import CapacityError, Code, NextokenError, OptionError
from nextoken.text import Tokenizer

# Budgets, in processor time. A reply's masks draw on a reserve, which each token tops up.
COMPILE_SECONDS = 3.0
RESERVE_SECONDS, TOKEN_SECONDS = 0.5, 0.05
SLOW_SECONDS = 0.002  # for one mask; most take a twentieth of this

COMPILES_AT_ONCE = 2
BUSY_WORKERS = 4  # the most that serve replies; a grammar that is slow to compile gets its own while there are fewer
QUICK_SECONDS = 0.05  # a grammar that compiles within this is compiled again, in a worker that already serves replies
REMEMBERED = 16  # grammars that no reply is using, in each worker; and refusals

# For each byte of a mask, the most that its eight logits may be.
_CEILINGS = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, np.inf, -np.inf).astype(np.float32)
_SPECIAL = b"\xff"  # llguidance's mark on a token that is not text


_keys = count()

T = TypeVar("T")


@dataclass
class _Account:
    """Shared by the choices of one request, so that a fault is paid for once."""

    reserve: float = RESERVE_SECONDS
    fault: str = ""
    unchecked: str = ""  # why values cannot be validated


class Grammar:
    """One reply's place in a grammar: a `sampling.Constraint`. A new worker can take it up from its tokens."""

    def __init__(self, host: "_Host", lark: str) -> None:
        self.lark = lark
        self.tokens: list[int] = []
        self.finished = False
        self._host, self._account = host, _Account()
        self._mask, self._slow = b"", False
        with host.roster:
            host.users.add(self)

    def __copy__(self) -> "Grammar":
        twin = Grammar(self._host, self.lark)
        vars(twin).update(vars(self), tokens=self.tokens.copy())
        return twin

    @property
    def resting(self) -> bool:
        """Slow masks are followed by as long a pause, so together they take half of the engine's time at most."""
        return self._slow and time.monotonic() < self._host.rested_at

    def mask(self, logits: Floats) -> None:
        if fault := self._account.fault:
            raise _too_complex(fault)
        allowed = np.frombuffer(self._mask, np.uint8)
        np.minimum(logits, _CEILINGS.take(allowed, axis=0).ravel()[: len(logits)], out=logits)

    def accept(self, token: int) -> None:
        self.tokens.append(token)
        self.look_ahead()

    def validate(self, schema: str, text: str, what: str) -> None:
        """Check a finished value, for the sake of what a grammar cannot enforce. Both are JSON texts."""
        account = self._account
        try:
            violation = account.unchecked or self._host.validate(schema, text)
        except (OutOfTimeError, StoppedError):
            account.unchecked = f"checking a value overruns the limit of {RESERVE_SECONDS:g} seconds, or of memory"
        if account.unchecked:
            raise _too_complex(account.unchecked)
        if violation:
            message = f"{what} breaks its schema: {violation}. State that rule in the prompt, or try another seed."
            raise NextokenError(message, code=Code.SCHEMA_VIOLATION)

    def look_ahead(self) -> None:
        """Work out the next mask. A fault waits for `mask`, since the reply may end here."""
        account = self._account
        if account.fault:
            return
        try:
            (self.finished, self._mask, account.fault), spent = self._host.advance(self, account.reserve)
            if spent > account.reserve and not self.finished:
                raise OutOfTimeError
        except OutOfTimeError:
            account.fault = (
                f"its masks take longer than the limit of {TOKEN_SECONDS * 1000:g} ms a token, "
                f"with {RESERVE_SECONDS:g} seconds in reserve"
            )
        except (StoppedError, _RefusedError) as error:
            account.fault = str(error)
        else:
            account.reserve = min(account.reserve - spent + TOKEN_SECONDS, RESERVE_SECONDS)
            self._slow = spent > SLOW_SECONDS
            if self._slow:
                self._host.rested_at = max(self._host.rested_at, time.monotonic() - spent) + 2 * spent


def _too_complex(fault: str) -> CapacityError:
    message = f"The grammar cannot go on: {fault}. Simplify the schema or regex."
    return CapacityError(message, code=Code.GRAMMAR_TOO_COMPLEX)


class _RefusedError(Exception):
    """Why a grammar does not compile."""


@dataclass
class _Compiled:
    key: int
    seconds: float


@dataclass
class _Place:
    """A matcher in a worker: a copy of a compiled grammar, and how many of its reply's tokens it has taken."""

    key: int
    compiled: _Compiled
    taken: int = 0


class _Host:
    """A worker and the record of what it holds. A worker that has ended is replaced when it is next needed."""

    def __init__(self, vocabulary: tuple[str, list[bytes], list[int]]) -> None:
        self.users: WeakSet[Grammar] = WeakSet()
        self.rested_at = 0.0  # when replies with slow masks may share a step again
        self._vocabulary = vocabulary
        self.reset()

    def reset(self) -> None:
        self.claimed = False  # for a grammar's first compile
        self.roster = threading.Lock()  # guards `users`; unlike `_turn`, it is never held for long
        self._turn = threading.Lock()
        self._hold(None)

    def _hold(self, worker: Worker | None) -> None:
        self.compiled: dict[str, _Compiled] = {}
        self._places: WeakKeyDictionary[Grammar, _Place] = WeakKeyDictionary()
        self._dropped: deque[int] = deque()
        self._worker = worker

    def compile(self, lark: str) -> _Compiled:
        return self._in_turn(lambda: self._compile(lark))

    def advance(self, grammar: Grammar, seconds: float) -> tuple[tuple[bool, bytes, str], float]:
        """Bring a grammar's matcher up to its last token. Taking up a reply again is not charged to it."""
        return self._in_turn(lambda: self._advance(grammar, seconds))

    def validate(self, schema: str, text: str) -> str:
        def work() -> str:
            self._revive()
            return str(self._call("validate", (schema, text), RESERVE_SECONDS)[0])

        return self._in_turn(work)

    def _revive(self) -> None:
        if not (self._worker and self._worker.alive):
            self._hold(Worker(self._vocabulary))

    def _in_turn(self, work: Callable[[], T]) -> T:
        """Work that loses a used worker gets a new one, since other grammars may have filled its memory."""
        with self._turn:
            used = self._worker is not None and self._worker.alive
            try:
                return work()
            except StoppedError:
                if not used:
                    raise
                return work()

    def _advance(self, grammar: Grammar, seconds: float) -> tuple[tuple[bool, bytes, str], float]:
        compiled, tokens = self._compile(grammar.lark), grammar.tokens
        place = self._places.get(grammar)
        if place is None or place.compiled is not compiled:
            place = self._places[grammar] = _Place(next(_keys), compiled)
            finalize(grammar, self._dropped.append, place.key)
            if len(tokens) > 1:
                self._call("advance", (place.key, compiled.key, tokens[:-1]), COMPILE_SECONDS)
                place.taken = len(tokens) - 1
        news, place.taken = tokens[place.taken :], len(tokens)
        (finished, mask, fault), spent = self._call("advance", (place.key, compiled.key, news), seconds)
        if fault:  # copies share a lexer, which stays broken once one of them has passed its limits
            self._forget(grammar.lark)
        return (finished, mask, fault), spent

    def _compile(self, lark: str) -> _Compiled:
        self._revive()
        if lark not in self.compiled:
            with self.roster:
                used = {user.lark for user in self.users}
            for stale in [other for other in self.compiled if other not in used][: 1 - REMEMBERED]:
                self._forget(stale)
            try:
                fault, seconds = self._call("compile", (key := next(_keys), lark), COMPILE_SECONDS)
            except OutOfTimeError:
                raise _RefusedError(
                    f"compiling it takes longer than the limit of {COMPILE_SECONDS:g} seconds. Simplify it"
                ) from None
            if fault:
                self._dropped.append(key)
                raise _RefusedError(fault)
            self.compiled[lark] = _Compiled(key, seconds)
        return self.compiled[lark]

    def _forget(self, lark: str) -> None:
        self._dropped.append(self.compiled.pop(lark).key)

    def _call(self, method: str, arguments: tuple[Any, ...], seconds: float) -> tuple[Any, float]:
        assert self._worker
        dropped = [self._dropped.popleft() for _ in range(len(self._dropped))]
        return self._worker.call(method, arguments, dropped, seconds)


class Compiler:
    """Compiles Lark grammars for one vocabulary, and remembers the latest.

    A grammar is first compiled in a worker that serves no reply, so one that fails or is slow holds up no step.
    """

    def __init__(self, tokenizer: Tokenizer, markup: Collection[str] = ()) -> None:
        """`markup` names the special tokens that a grammar may write as text."""
        self._vocabulary = _vocabulary(tokenizer, markup)
        self._hosts: list[_Host] = []
        self._refused: dict[str, str] = {}
        self.reset()
        _compilers.add(self)

    def reset(self) -> None:
        """Start without workers, as a forked process must."""
        self._lock, self._slots = threading.Lock(), threading.Semaphore(COMPILES_AT_ONCE)
        for host in self._hosts:
            host.reset()

    def __call__(self, lark: str, option: str) -> Grammar:
        try:
            grammar = self._known(lark) or self._compile(lark)
        except _RefusedError as error:
            raise OptionError(f"{option} cannot be used: {error}.", option) from None
        grammar.look_ahead()
        return grammar

    def _known(self, lark: str) -> Grammar | None:
        with self._lock:
            if lark in self._refused:
                raise _RefusedError(self._refused[lark])
            for host in sorted(self._hosts, key=lambda host: not host.users):
                if not host.claimed and (compiled := host.compiled.get(lark)):
                    return self._settle(host, lark, compiled)
        return None

    def _compile(self, lark: str) -> Grammar:
        with self._slots:
            check_wanted()
            if grammar := self._known(lark):  # another thread compiled it meanwhile
                return grammar
            with self._lock:
                host = next((host for host in self._hosts if not (host.users or host.claimed)), None)
                if host is None:
                    self._hosts.append(host := _Host(self._vocabulary))
                host.claimed = True
            try:
                compiled = host.compile(lark)
                with self._lock:
                    return self._settle(host, lark, compiled)
            except (StoppedError, _RefusedError) as error:
                with self._lock:
                    self._refused = dict([*self._refused.items(), (lark, str(error))][-REMEMBERED:])
                raise _RefusedError(str(error)) from None
            finally:
                host.claimed = False

    def _settle(self, host: _Host, lark: str, compiled: _Compiled) -> Grammar:
        """A reply's grammar, in the host that has compiled it unless enough hosts serve replies already."""
        busy = [other for other in self._hosts if other.users and not other.claimed]
        if not host.users and len(busy) >= (1 if compiled.seconds < QUICK_SECONDS else BUSY_WORKERS):
            host = busy[0]
        return Grammar(host, lark)


def _vocabulary(tokenizer: Tokenizer, markup: Collection[str]) -> tuple[str, list[bytes], list[int]]:
    """What `Matchers` is made from. The tokens' bytes are the ones that a reply's text is made of."""
    added = tokenizer.inner.get_added_tokens_decoder()
    special = {id for id, token in added.items() if token.special and token.content not in markup}
    special |= tokenizer.end_ids
    spellings = enumerate(map(tokenizer.token_bytes, range(tokenizer.size)))
    tokens = [_SPECIAL + data if id in special or not data else data for id, data in spellings]
    ends = sorted(tokenizer.end_ids) or [len(tokens)]
    if not tokenizer.end_ids:  # llguidance needs one; this one is past the logits, so it is never chosen
        tokens.append(_SPECIAL + b"<end>")
    tokens += sorted({bytes([byte]) for byte in range(255)} - set(tokens))  # so are bytes that it lacks
    return tokenizer.inner.to_str(), tokens, ends


_compilers: WeakSet[Compiler] = WeakSet()


def _after_fork() -> None:
    for compiler in _compilers:
        compiler.reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
