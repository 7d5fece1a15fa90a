"""Reads a text that is still arriving. Nothing is read twice but a bounded look ahead, so time is linear."""

import re
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeVar

from kvtide.text.chat.formats import ID, NAME, TAG, atoms

T = TypeVar("T")
Reading = Generator[None, None, T]  # yields whenever it needs more of the text
Sink = Callable[[str], object]

TOOL_NAME = r"[\w.:/-]{1,256}"
_SLOTS = {ID: r"[\w-]{1,64}", NAME: TOOL_NAME}
_SPACE = re.compile(r"\s*")
_GAP = r"\s{0,64}+"


class Pattern(NamedTuple):
    whole: re.Pattern[str]
    begun: re.Pattern[str]  # matches all that is left of a text, if more of it could change the answer


@lru_cache(1024)
def loosely(first: str, word: str = "", second: str = "", *, skips: bool = False) -> Pattern:
    """Of a format's text with any white space, or of two around a `word`: a bounded regex, which is group 1.

    With `skips`, some other text may stand for all that comes before the last tag.
    """
    steps = [*_steps(first), *([_GAP, f"({word})"] if word else [])]
    if skips:
        steps += [r"(?![\w.-])[^{]{0,64}?", *_steps(TAG.findall(second)[-1])]
    else:
        steps += _steps(second)
    is_closed = bool(steps) and len(steps[-1]) <= 2  # by a character, after which nothing can change the match
    begun = "".join(rf"(?:{step}|\Z)" for step in steps[: len(steps) - is_closed]) + r"\Z"
    return Pattern(re.compile("".join(steps)), re.compile(begun if steps else "(?!)"))


def _steps(text: str) -> Iterator[str]:
    for atom in atoms(text):
        if not atom.isspace():
            yield _GAP
            yield from [_SLOTS[atom]] if atom in _SLOTS else map(re.escape, atom)


@lru_cache(1024)
def _any_of(markers: tuple[str, ...]) -> tuple[Pattern, int]:
    whole = "|".join(map(re.escape, sorted(markers, key=len, reverse=True)))
    begun = "|".join({re.escape(marker[:end]) for marker in markers for end in range(1, len(marker))})
    return Pattern(re.compile(whole or "(?!)"), re.compile(rf"(?:{begun})?\Z")), max(map(len, markers), default=0)


class Cursor:
    def __init__(self) -> None:
        self.ended = False
        self.taken: list[str] = []  # what has been read, until the reader clears it
        self._text = ""
        self._at = 0

    def feed(self, text: str, is_last: bool) -> None:
        self._text, self._at, self.ended = self._text[self._at :] + text, 0, is_last

    @property
    def is_spent(self) -> bool:
        return self.ended and self._at == len(self._text)

    def take(self, length: int | None = None) -> str:
        """Without a length, all that has arrived."""
        text = self._text[self._at : None if length is None else self._at + length]
        self._at += len(text)
        self.taken.append(text)
        return text

    def peek(self, length: int = 1) -> Reading[str]:
        while len(self._text) - self._at < length and not self.ended:
            yield
        return self._text[self._at : self._at + length]

    def space(self) -> Reading[str]:
        runs = []
        while True:
            match = _SPACE.match(self._text, self._at)
            runs.append(self.take(len(match[0]) if match else 0))
            if self._at < len(self._text) or self.ended:
                return "".join(runs)
            yield

    def look(self, pattern: Pattern) -> Reading[re.Match[str] | None]:
        while not self.ended and pattern.begun.match(self._text, self._at):
            yield
        return pattern.whole.match(self._text, self._at)

    def accept(self, pattern: Pattern) -> Reading[re.Match[str] | None]:
        if match := (yield from self.look(pattern)):
            self.take(len(match[0]))
        return match

    def accept_exactly(self, text: str) -> Reading[bool]:
        return bool(text and (yield from self.accept(_any_of((text,))[0])))

    def ends_within(self, texts: Sequence[str]) -> Reading[bool]:
        """Whether all that is left is a part of one of these, as when the token limit cuts a tag off."""
        for pattern in map(loosely, filter(None, texts)):
            if not (yield from self.look(pattern)) and pattern.begun.match(self._text, self._at):
                return True
        return False

    def until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Take all before the first marker and hand it to the sink. Returns the marker, or nothing at the end."""
        pattern, longest = _any_of(markers)
        while True:
            end = certain = len(self._text)
            if not self.ended and (begun := pattern.begun.search(self._text, max(self._at, end - longest))):
                certain = begun.start()
            found = pattern.whole.search(self._text, self._at)
            if (stop := min(found.start(), certain) if found else certain) > self._at:
                sink(self.take(stop - self._at))
            if found and found.start() < certain:
                return found[0]
            if self.ended:
                return ""
            yield

    def balanced(self, stops: str, quotes: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Like `until`, for the first of these characters that is outside all strings and brackets.

        It also stops at a tag, or at a bracket that closes nothing: the model has then left something out.
        """
        depth, markers = 0, (*quotes, *"<([{}])", *stops)
        while marker := (yield from self.until(markers, sink)):
            if marker == "<" or (not depth and marker not in (*quotes, *"([{")):
                break
            sink(self.take(len(marker)))
            if marker in quotes:
                yield from self._string(marker, sink)
            else:
                depth += (marker in "([{") - (marker in "}])")
        return marker

    def _string(self, quote: str, sink: Sink) -> Reading[None]:
        markers = (quote, "\\") if quote[0] in "\"'" else (quote,)
        while (marker := (yield from self.until(markers, sink))) == "\\":
            sink(self.take(len((yield from self.peek(2)))))
        sink(self.take(len(marker)))
