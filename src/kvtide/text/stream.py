"""Incremental decoding with stop strings."""

from codecs import utf_8_decode
from collections.abc import Mapping, Sequence


class StopStrings:
    """Finds stop strings in a growing text. One instance serves all samples of a request."""

    def __init__(self, strings: Sequence[str], tokens: Mapping[int, str]) -> None:
        self._strings = tuple(strings)
        self.initials = frozenset(string[0] for string in strings)
        self.tokens = tokens  # special tokens named as stop strings: their text is hidden, so it could never match

    def find(self, text: str, num_seen: int) -> tuple[int, str] | None:
        """The first stop string to end beyond `num_seen`, after its start. Going by ends makes chunking irrelevant."""
        spans = [
            (start + len(string), start, string)
            for string in self._strings
            if (start := text.find(string, max(0, num_seen - len(string) + 1))) >= 0
        ]
        return min(spans)[1:] if spans else None

    def certain_length(self, text: str) -> int:
        """How much of the text can never become part of a stop string."""
        for start, letter in enumerate(text):
            if letter in self.initials:
                tail = text[start:]
                if any(string.startswith(tail) for string in self._strings):
                    return start
        return len(text)


class StopScanner:
    """Follows one text up to its first stop string. It holds back what may yet become one."""

    __slots__ = ("_held", "_stop", "found")

    def __init__(self, stop: StopStrings) -> None:
        self._stop = stop
        self._held = ""
        self.found: str | None = None

    def push(self, text: str, may_stop: bool) -> str:
        if not self._held and self._stop.initials.isdisjoint(text):
            return text
        text = self._held + text
        if may_stop and (found := self._stop.find(text, len(self._held))):
            start, self.found = found
            self._held = ""
            return text[:start]
        length = self._stop.certain_length(text)
        self._held = text[length:]
        return text[:length]

    def flush(self) -> str:
        text, self._held = self._held, ""
        return text


class TextStream:
    """One sample's text. It holds back an unfinished character, and text that may yet become a stop string."""

    __slots__ = ("_drop_space", "_scanner", "_spelling", "_stop", "_unfinished", "stop_string", "stopped")

    def __init__(self, spelling: Mapping[int, bytes], stop: StopStrings, unfinished: bytes, drop_space: bool) -> None:
        self._spelling = spelling
        self._stop = stop
        self._scanner = StopScanner(stop)
        self._unfinished = unfinished
        self._drop_space = drop_space
        self.stopped = False
        self.stop_string: str | None = None

    @property
    def is_between_characters(self) -> bool:
        return not self._unfinished

    def push(self, token: int, may_stop: bool) -> str:
        """Return the text that is now certain. Stop strings count only while `may_stop`."""
        if self.stopped:
            return ""
        data = self._spelling[token]
        if not data:
            self.stopped = may_stop and token in self._stop.tokens
            if not self.stopped:
                return ""
            self.stop_string = self._stop.tokens[token]
            return self.flush()
        if self._drop_space:
            self._drop_space = False
            data = data.removeprefix(b" ")
        data = self._unfinished + data
        text, num_used = utf_8_decode(data, "replace", False)
        self._unfinished = data[num_used:]
        text = self._scanner.push(text, may_stop)
        if self._scanner.found:
            self.stopped, self.stop_string = True, self._scanner.found
        return text

    def flush(self) -> str:
        """Return the text that was held back. A character that the last token left unfinished is not text."""
        return self._scanner.flush()
