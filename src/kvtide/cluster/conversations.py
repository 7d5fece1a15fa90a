"""The latest fingerprints that went to one replica."""

from bisect import bisect_left

from kvtide.cluster.fingerprint import DIGITS

_MOST_CONVERSATIONS = 5000


class Conversations:
    def __init__(self) -> None:
        self._sorted: list[str] = []  # so the longest match is a neighbour
        self._by_age: dict[str, None] = {}

    def match(self, fingerprint: str) -> int:
        """The length of the longest known prefix, in whole turns or pieces."""
        at = bisect_left(self._sorted, fingerprint)
        neighbours = self._sorted[max(0, at - 1) : at + 1]
        return max((_common_length(fingerprint, each) for each in neighbours), default=0)

    def add(self, fingerprint: str) -> None:
        if (earlier := fingerprint[: self.match(fingerprint)]) in self._by_age:
            self._remove(earlier)  # a turn stands for those before it
        self._sorted.insert(bisect_left(self._sorted, fingerprint), fingerprint)
        self._by_age[fingerprint] = None
        if len(self._by_age) > _MOST_CONVERSATIONS:
            self._remove(next(iter(self._by_age)))

    def _remove(self, fingerprint: str) -> None:
        del self._sorted[bisect_left(self._sorted, fingerprint)], self._by_age[fingerprint]


def _common_length(one: str, other: str) -> int:
    starts = range(0, len(one), DIGITS)
    return next((at for at in starts if one[at : at + DIGITS] != other[at : at + DIGITS]), len(one))
