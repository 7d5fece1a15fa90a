"""Finished requests' tokens, indexed by what precedes each: the global tree of SuffixDecoding (arXiv 2411.04975).

Unlike that tree, it is a hash table of a few suffix lengths, and knows each suffix's latest place, not its counts. So
its size is fixed, adding a text is a few array operations, and old text leaves by being overwritten.

Tokens are held as text, one character a token, for the speed of `str`'s searches and slices.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

CAPACITY = 2**18  # tokens
MAX_PASSAGE = CAPACITY // 16  # so that no one request pushes out much, or holds up a step
_SUFFIX_LENGTHS = (2, 4, 8, 16)  # each twice the last
_UNIT = 32  # tokens: a passage takes whole units, so that a place names its passage
_BASE = 0x9E3779B97F4A7C15
_MASK = 2**64 - 1


def as_text(tokens: Iterable[int]) -> str:
    return "".join(map(chr, tokens))


class _Passage(NamedTuple):
    text: str
    start: int  # its place in the ring
    root: bytes
    tenant: str


class History:
    """`root` names a namespace of the cache, and a text is found only in the one that it was added to."""

    def __init__(self, capacity: int = CAPACITY) -> None:
        """`capacity` is a power of two."""
        self._capacity = capacity
        self._passages: list[_Passage | None] = [None] * (capacity // _UNIT)
        self._places = np.zeros(len(_SUFFIX_LENGTHS) * capacity, np.int32)  # by hash; any may be stale or another's
        self._place_at = self._places.data
        self._shift = 65 - len(self._places).bit_length()
        self._next = 0

    def add(self, text: str, start: int, root: bytes, tenant: str) -> None:
        """Index the text from `start` on."""
        text = text[max(0, start - _SUFFIX_LENGTHS[-1], len(text) - min(MAX_PASSAGE, self._capacity)) :]
        passage, num_units = _Passage(text, self._next, root, tenant), -(-len(text) // _UNIT)
        for unit in range(self._next // _UNIT, self._next // _UNIT + num_units):
            self._passages[unit % len(self._passages)] = passage
        self._next = (self._next + num_units * _UNIT) % self._capacity
        places = (passage.start + np.arange(len(text), dtype=np.int32)) % self._capacity
        hashes = np.frombuffer(text[:-1].encode("utf-32-le", "surrogatepass"), np.uint32).astype(np.uint64) + 1
        for length in _SUFFIX_LENGTHS:
            half = length // 2
            hashes = hashes[:-half] * np.uint64(pow(_BASE, half, 2**64)) + hashes[half:]
            self._places[(hashes * np.uint64(_multiplier(root)) >> self._shift).view(np.int64)] = places[length:]

    def find(self, text: str, root: bytes) -> tuple[str, int] | None:
        """A passage, and the place in it that follows the longest indexed suffix of the text."""
        found, value, power, hashed, multiplier = None, 0, 1, 0, _multiplier(root)
        for length in _SUFFIX_LENGTHS:
            suffix = text[-length:]
            for token in reversed(suffix[: length - hashed]):
                value, power = value + (ord(token) + 1) * power, power * _BASE & _MASK
            hashed, place = length, self._place_at[(value * multiplier & _MASK) >> self._shift]
            passage = self._passages[place // _UNIT]
            if passage and passage.root == root:
                at = (place - passage.start) % self._capacity
                if at < len(passage.text) and passage.text.endswith(suffix, 0, at):
                    found = passage.text, at
                    continue
            if length > _SUFFIX_LENGTHS[0]:  # the shortest gets a second chance, as its slot may have been taken
                break
        return found

    def forget(self, tenant: str) -> None:
        self._passages = [None if passage and passage.tenant == tenant else passage for passage in self._passages]


def _multiplier(root: bytes) -> int:
    """Python keys this hash with a secret, so no tenant can tell which slots another's text takes."""
    return hash(root) & _MASK | 1
