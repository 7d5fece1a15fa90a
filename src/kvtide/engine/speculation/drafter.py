"""One sequence's guesses, and the measured odds that they are right."""

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from kvtide.engine.speculation.history import History

REACH = 2**15  # of its own tokens that a sequence searches. A search costs far less than attending to them.
_LONG = 16  # a match of this length ends the search for a better one
_RESUMABLE, _EDIT = 4, 32  # the least match that is worth resuming, and the most tokens that an edit may add or skip
_MOST_DELAY = 5  # tokens between two searches
_LEVELS = [min(length, 2 + (length - 1).bit_length()) for length in range(65)]  # 0, 1, 2, 3, 4, 5-8, 9-16, ...
_SEQUENCE_RATE, _ENGINE_RATE = 0.15, 0.1  # of learning


class Source(IntEnum):
    OWN = 0  # the longest match in the sequence's prompt and reply
    HISTORY = 1  # the same in earlier requests
    RESUMED = 2  # just beyond where a match broke off, as after an edit


Logits = list[list[float]]  # of the odds that a guess is right, by its source and the level of its match's length


def first_logits() -> Logits:
    """Until they are measured."""
    found = [-3, -2, -1, -0.5, 0, 0.75, 1.5, 2, 2.5]
    return [found, found.copy(), [-1, -0.5, 0, 0.5, 1, 1.25, 1.5, 2, 2.5]]


class Guess(NamedTuple):
    tokens: list[int]
    odds: list[float]  # that each is right, if those before it are


NO_GUESS = Guess([], [])


@dataclass(slots=True)
class _Match:
    text: str | None  # None is the sequence's own, which grows
    at: int  # where the guess stands
    length: int


class Drafter:
    """It guesses whether it drafts or not, so it learns its odds, by online logistic regression, without any row."""

    def __init__(
        self, prompt: str, root: bytes, history: History | None, logits: Logits, max_tokens: int, reach: int | None
    ) -> None:
        """`prompt` is the end of one. All of an engine's drafters learn the same `logits`."""
        self.max_tokens = max_tokens
        self.text = prompt
        self._root = root
        self._history = history
        self._reach = min(reach or REACH, REACH)
        self._logits = logits
        self._bias = 0.0  # how much more this sequence repeats than others
        self._matches: dict[Source, _Match] = {}
        self._broken: _Match | None = None  # its length counts the tokens since
        self._num_unsearched = 0  # of its last tokens

    def guess(self, least_odds: float) -> Guess:
        """As far as all of it is right with at least these odds."""
        # A new match is short, and of little use while rows are dear. It can be found as well a few tokens later.
        if self._num_unsearched > (0 if self._broken else int(_MOST_DELAY * least_odds)):
            self._search()
        best, source = 0.0, None
        for each, match in self._matches.items():
            if (first := self._odds(each, match.length)) > best:
                best, source = first, each
        if source is None or best < least_odds:
            return NO_GUESS
        match, product, odds = self._matches[source], 1.0, []
        for length in range(match.length, match.length + self.max_tokens):
            if (product := product * (chance := self._odds(source, length))) < least_odds:
                break
            odds.append(chance)
        text = (match.text or self.text)[match.at : match.at + len(odds)]
        if match.text is None and text:  # a match that runs into the present is a loop
            text = (text * (len(odds) // len(text) + 1))[: len(odds)]
        return Guess([*map(ord, text)], odds[: len(text)])

    def observe(self, token: int) -> None:
        character = chr(token)
        self.text += character
        self._num_unsearched += 1
        for source, match in [*self._matches.items()]:
            is_right = (match.text or self.text)[match.at] == character
            surprise = is_right - self._odds(source, match.length)
            self._logits[source][_level(match.length)] += _ENGINE_RATE * surprise
            self._bias += _SEQUENCE_RATE * surprise
            if is_right:
                match.at, match.length = match.at + 1, match.length + 1
            elif match.length >= _RESUMABLE:
                self._broken = _Match(match.text, match.at, 0)
            if not is_right or match.at == len(match.text or self.text):
                del self._matches[source]
        if broken := self._broken:
            broken.length += 1
            self._broken = broken if broken.length <= _EDIT else None
        if len(self.text) > 2 * self._reach:
            self.text = self.text[-self._reach :]
            self._drop_matches()

    def remember(self, num_new: int, tenant: str) -> None:
        """Let later requests draft from its last tokens."""
        if self._history and num_new:
            self._history.add(self.text, len(self.text) - num_new, self._root, tenant)

    def leave_history(self) -> None:
        """From here on, it neither reads the history nor adds to it."""
        self._history = None
        self._drop_matches()

    def _drop_matches(self) -> None:
        self._matches, self._broken = {}, None

    def _odds(self, source: Source, length: int) -> float:
        return (1 + math.tanh((self._logits[source][_level(length)] + self._bias) / 2)) / 2  # the logistic function

    def _search(self) -> None:
        """A match that still holds is still its source's best."""
        text, matches, self._num_unsearched = self.text, self._matches, 0
        if any(match.length >= _LONG for match in matches.values()):
            return
        if Source.OWN not in matches:
            at, length = len(text) - 1, 0
            while length < _LONG and (start := text.rfind(text[-length - 1 :], 0, at)) >= 0:  # one pass in all
                length += 1
                at = start + length
            if length:
                matches[Source.OWN] = self._match(None, at, length)
        if Source.HISTORY not in matches and self._history and (found := self._history.find(text, self._root)):
            matches[Source.HISTORY] = self._match(*found)
        if Source.RESUMED not in matches and (broken := self._broken):
            where = broken.text or text
            at = where.find(text[-1], broken.at, broken.at + _EDIT) + 1 or (broken.length == 1 and broken.at + 1)
            if 0 < at < len(where):
                matches[Source.RESUMED] = self._match(broken.text, at)

    def _match(self, text: str | None, at: int, length: int = 0) -> _Match:
        own, other = self.text, text or self.text
        most = min(at, len(own), len(_LEVELS))
        while length < most and other[at - length - 1] == own[-length - 1]:
            length += 1
        return _Match(text, at, length)


def _level(length: int) -> int:
    return _LEVELS[length] if length < len(_LEVELS) else _LEVELS[-1]
