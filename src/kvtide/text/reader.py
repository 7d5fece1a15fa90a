"""Reads one sample of a chat while it is written: its parts, where a stop string ends it, and its thinking budget."""

import logging
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from kvtide.text.chat.parser import Expectation, Piece, ReplyParser
from kvtide.text.stream import StopScanner, StopStrings, TextStream

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ReaderConfig:
    """What the samples of one request share."""

    new_stream: Callable[[], TextStream]
    expected: Expectation
    stop: StopStrings  # for the visible text
    checked: bool = False  # as for ReplyParser
    include_reasoning: bool = True
    budget: int | None = None  # tokens of reasoning, without its tags
    closing_tokens: Sequence[int] = ()  # forced once the budget is spent


class ReplyReader:
    """The engine's `Reader`."""

    def __init__(self, config: ReaderConfig) -> None:
        self._config = config
        self._stream = config.new_stream()
        self._parser: ReplyParser | None = ReplyParser(config.expected, checked=config.checked)
        self._scanner = StopScanner(config.stop)
        self._may_stop = True
        self._pieces: list[Piece] = []
        self._num_reasoned = 0  # since the last take
        self._budget_left = None if config.expected.thinking == "never" else config.budget
        self._num_forced = 0

    @property
    def stop_string(self) -> str | None:
        return self._scanner.found or self._stream.stop_string

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    @property
    def forced_token(self) -> int | None:
        if self._budget_left is None or self._budget_left > 0:
            return None
        # A grammar would not take the tag in the middle of a character.
        is_due = self._num_forced or (self._is_reasoning and self._stream.is_between_characters)
        return self._config.closing_tokens[self._num_forced] if is_due else None

    @property
    def num_unforced(self) -> int:
        return sys.maxsize if self._budget_left is None else max(self._budget_left, 0)

    def push(self, token: int, may_stop: bool) -> str:
        is_forced, was_reasoning = self.forced_token is not None, self._is_reasoning
        self._may_stop = may_stop
        text = self._stream.push(token, may_stop)
        self._read(text, is_last=self._stream.stopped)
        if is_forced:
            self._num_forced += 1
            if self._num_forced == len(self._config.closing_tokens):
                self._num_forced = 0  # a model that writes a series of messages may reason again
                if self._is_reasoning:  # the tag did not close it, and would not the next time
                    self._budget_left = None
        elif was_reasoning and self._is_reasoning:
            self._num_reasoned += 1
            if self._budget_left is not None:
                self._budget_left -= 1
        return text

    def flush(self) -> str:
        text = self._stream.flush()
        self._read(text, is_last=True)
        return text

    def take(self) -> tuple[list[Piece], int]:
        taken = self._pieces, self._num_reasoned
        self._pieces, self._num_reasoned = [], 0
        return taken

    @property
    def _is_reasoning(self) -> bool:
        return self._parser is not None and self._parser.is_reasoning

    def _read(self, text: str, is_last: bool) -> None:
        for piece in self._parse(text, is_last):
            if piece.kind != "reasoning" and not (self._is_reasoning or self._num_forced):
                self._budget_left = None
            if piece.kind == "text":
                self._show(self._scanner.push(piece.text, self._may_stop))
                if self._scanner.found:
                    return
            elif piece.kind != "reasoning" or self._config.include_reasoning:
                self._show(self._scanner.flush())
                self._pieces.append(piece)
        if is_last:
            self._show(self._scanner.flush())

    def _parse(self, text: str, is_last: bool) -> Iterable[Piece]:
        if self._parser:
            try:
                return self._parser.feed(text, is_last)
            except Exception:  # this is the engine's thread, and one reply must not end all others
                logger.exception("a reply could not be parsed, so the rest of it is given as text")
                self._parser = None
        return (Piece("text", text),)

    def _show(self, text: str) -> None:
        if text:
            self._pieces.append(Piece("text", text))
