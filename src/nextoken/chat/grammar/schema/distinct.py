"""`uniqueItems` for strings and numbers, which no grammar can hold: masks the tokens that would repeat an item."""

import re
from bisect import bisect_left
from functools import cache, cached_property

import llguidance

# The capture on the bracket that opens such an array. The prefix makes llguidance record every one.
CAPTURE = "__LIST_APPEND:distinct"
MAX_ITEMS = 256  # repeats of older items than these are left to the validator

_ITEM = re.compile(rb' ?("(?:[^"\\]|\\.)*"|[^",\]]+)([,\]])')
_PROBES = [*b"0123456789", *range(32, 127)]


class Spellings:
    """A vocabulary's tokens, by their bytes."""

    def __init__(self, tokens: list[bytes]) -> None:
        self.tokens = tokens

    @cached_property
    def _sorted(self) -> list[tuple[bytes, int]]:
        return sorted((data, id) for id, data in enumerate(self.tokens))

    @cached_property
    def of_byte(self) -> dict[int, int]:
        return {data[0]: id for data, id in self._sorted if len(data) == 1}

    def starting(self, start: bytes) -> list[int]:
        first, last = (bisect_left(self._sorted, (edge,)) for edge in (start, start + b"\xff"))
        return [id for _, id in self._sorted[first:last]]


class DistinctMatcher:
    """A matcher, and the items of the array that it is in, if they must differ."""

    def __init__(self, matcher: llguidance.LLMatcher, spellings: Spellings) -> None:
        self.matcher, self._spellings = matcher, spellings
        self._captures = 0
        self._items: list[bytes] = []
        self._tail: bytes | None = None  # the text after the latest item's comma; None outside such an array

    def consume(self, token: int) -> None:
        self.matcher.consume_token(token)
        data = self._spellings.tokens[token]
        captures = sum(name == CAPTURE for name, _ in self.matcher.get_captures()) if b"[" in data else 0
        if captures > self._captures:
            self._captures, self._items, self._tail = captures, [], data.rpartition(b"[")[2]
        elif self._tail is not None:  # a bracket that the grammar dictates is captured early, at an outer bracket
            self._tail = (self._tail + data).lstrip(b"[")
        if self._tail and self._tail.startswith(b"]"):
            self._tail = None
        while self._tail and (item := _ITEM.match(self._tail)):
            self._items = [*self._items[1 - MAX_ITEMS :], item[1]]
            self._tail = self._tail[item.end() :] if item[2] == b"," else None

    def mask(self) -> bytes:
        """If every token would repeat an item then none is masked, and the validator will say so."""
        mask = self.matcher.compute_bitmask()
        if self._tail is None or not self._items or self.matcher.is_error():
            return mask
        narrowed = bytearray(mask)
        for start in self._dead_ends(self._tail):
            for id in self._spellings.starting(start):
                narrowed[id >> 3] &= ~(1 << (id & 7))
        return bytes(narrowed) if any(narrowed) else mask

    def _dead_ends(self, tail: bytes) -> set[bytes]:
        """The shortest continuations from which the grammar leads only to a repeat."""
        ends = (b" " + item + end for item in self._items for end in ([b""] if item[:1] == b'"' else [b",", b"]"]))
        repeats = {end[len(tail) :] for end in ends if end.startswith(tail)}
        starts = {repeat[:size] for repeat in repeats for size in range(len(repeat) + 1)}

        @cache
        def dead(text: bytes) -> bool:
            if text in repeats:
                return True
            ids = [self._spellings.of_byte[byte] for byte in text]
            onward = []
            for byte in _PROBES:
                if (longer := text + bytes([byte])) in starts:
                    onward.append(longer)
                elif self.matcher.validate_tokens([*ids, self._spellings.of_byte[byte]]) > len(ids):
                    return False
            return all(map(dead, onward))

        found = set()
        for repeat in repeats:
            while len(repeat) > 1 and dead(repeat[:-1]):
                repeat = repeat[:-1]
            found.add(repeat)
        return found - {b""}
