"""Takes a reply apart into reasoning, text and tool calls as it arrives. How it is cut into chunks changes nothing."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Literal, NamedTuple

from kvtide.text.chat.calls import CallReader
from kvtide.text.chat.conversation import Call
from kvtide.text.chat.cursor import Cursor, Reading, loosely
from kvtide.text.chat.formats import THINK, CallFormat, ThoughtFormat, atoms
from kvtide.text.chat.values import Schema

Thinking = Literal["never", "maybe", "begun"]  # begun: the prompt has opened the tag
Kind = Literal["reasoning", "text", "call", "arguments"]


class Piece(NamedTuple):
    kind: Kind  # a call's text is its name, and its arguments follow, as JSON
    text: str


@dataclass(frozen=True, kw_only=True)
class Expectation:
    """What a reply to one request may hold."""

    thinking: Thinking = "maybe"
    thought: ThoughtFormat = THINK
    calls: CallFormat | None = None
    tools: Mapping[str, Schema] = field(default_factory=dict)  # the parameters of each that may be called
    parallel: bool = True  # if not, calls after the first are dropped


class Answer(NamedTuple):
    reasoning: str
    text: str
    calls: list[Call]


def assemble(pieces: Iterable[Piece], call_id: Callable[[int], str]) -> Answer:
    texts: dict[str, list[str]] = {"reasoning": [], "text": []}
    calls: list[list[str]] = []
    for kind, text in pieces:
        if kind == "call":
            texts["arguments"] = [text]
            calls.append(texts["arguments"])
        else:
            texts[kind].append(text)
    joined = [Call(call_id(number), name, "".join(arguments)) for number, (name, *arguments) in enumerate(calls)]
    return Answer("".join(texts["reasoning"]), "".join(texts["text"]), joined)


class ReplyParser:
    """For one sample. What looks like a call and is none comes out as text, so nothing is lost.

    A call is given out as soon as its name is known. With `checked`, it waits until it is complete and valid.
    """

    def __init__(self, expected: Expectation, *, checked: bool = False) -> None:
        self.num_calls = 0
        self.is_reasoning = expected.thinking == "begun"  # from the end of the opener to that of the closer
        self._expected = expected
        self._checked = checked
        self._cursor = Cursor()
        self._pieces: list[Piece] = []
        self._reading: Reading[None] | None = self._reply()

    def feed(self, text: str, is_last: bool = False) -> Sequence[Piece]:
        if self._reading is None:  # all that remains is text
            return (Piece("text", text),) if text else ()
        self._cursor.feed(text, is_last)
        try:
            next(self._reading)
        except StopIteration:
            self._reading = None
        pieces, self._pieces = self._pieces, []
        return pieces if len(pieces) < 2 else _merged(pieces)

    def _reply(self) -> Reading[None]:
        cursor, thought, may_think = self._cursor, self._expected.thought, self._expected.thinking != "never"
        ends = tuple(filter(None, (thought.bridge and thought.closer, thought.answer_tail))) if may_think else ()
        if may_think and thought.lead and (yield from cursor.accept(loosely(thought.lead))):
            cursor.taken.clear()
        while True:
            if may_think:
                yield from self._thought(thought)
            if may_think and thought.bridge:
                yield from self._channel(thought)
            if not (end := (yield from self._answer(ends))):
                break
            yield from self._end_message(end)
        cursor.take()
        text = "".join(cursor.taken)
        if not (self.num_calls and text.isspace()):
            self._give("text", text)

    def _thought(self, form: ThoughtFormat) -> Reading[None]:
        cursor = self._cursor
        yield from cursor.space()
        while self.is_reasoning or (yield from cursor.accept(loosely(form.opener))):
            self.is_reasoning = True
            yield from cursor.space()
            cursor.taken.clear()
            if not (yield from self._reasoning(form.closer)):
                cursor.taken.clear()
                return
            self.is_reasoning = False
            yield from self._end_message(form.closer)
            if not form.bridge:
                return
        if form.may_only_close and (yield from cursor.accept_exactly(form.closer)):
            cursor.taken.clear()

    def _reasoning(self, closer: str) -> Reading[bool]:
        """Up to the closer, if that comes. If it never does, the calls with which the reasoning ends are meant."""
        cursor, form = self._cursor, self._expected.calls
        say = partial(self._say, "reasoning", cursor)
        marker = yield from cursor.until((closer, *(form.openers if form else ())), say)
        if not form or marker in (closer, ""):
            return bool(marker)
        inner, calls = Cursor(), list[Piece]()
        inner.taken += cursor.taken
        drafts = self._drafts(inner, form, calls)

        def feed(text: str, is_last: bool = False) -> None:
            inner.feed(text, is_last)
            next(drafts, None)

        marker = yield from cursor.until((closer,), feed)
        feed("", is_last=True)
        if marker or not calls:
            self._say("reasoning", inner)
        else:
            self.is_reasoning = False
            for piece in calls:
                self._give(*piece)
        return bool(marker)

    def _drafts(self, cursor: Cursor, form: CallFormat, calls: list[Piece]) -> Reading[None]:
        """Keeps in `calls` those that no more reasoning has followed. Their text stays taken."""

        def go_on(text: str) -> None:
            if not text.isspace():
                calls.clear()
                self._say("reasoning", cursor)

        reader = CallReader(cursor, form, self._expected.tools, lambda *p: calls.append(Piece(*p)), tuple, True)
        while opener := (yield from cursor.until(form.openers, go_on)):
            cursor.take(len(opener))
            if not (yield from reader.read(is_announced=True)):
                go_on(opener)

    def _end_message(self, end: str) -> Reading[None]:
        cursor = self._cursor
        cursor.take(len(end))
        yield from cursor.accept(loosely(self._expected.thought.bridge))
        yield from cursor.space()
        cursor.taken.clear()

    def _channel(self, form: ThoughtFormat) -> Reading[None]:
        """Drop the head of a message of text, or what the token limit has left of one."""
        cursor, name = self._cursor, "".join(atoms(form.answer_head)[:-1])
        for head in (loosely(name, "", form.answer_head, skips=True), loosely(form.preamble_head)):
            if (yield from cursor.accept(head)):
                cursor.taken.clear()
                return
        if (yield from cursor.ends_within([form.opener, form.bridge, form.answer_head, form.preamble_head])):
            cursor.take()
            cursor.taken.clear()

    def _answer(self, ends: tuple[str, ...]) -> Reading[str]:
        """Text and calls, up to one of the `ends`, which it returns. Stops early once all the rest must be text."""
        cursor, form, say = self._cursor, self._expected.calls, partial(self._say, "text", self._cursor)
        if not form:
            return (yield from cursor.until(ends, say)) if ends else ""
        reader = CallReader(cursor, form, self._expected.tools, self._give, cursor.taken.clear, self._checked)
        if form.is_bare:
            yield from reader.read(is_announced=False)
        elif form.first_opener and (yield from cursor.accept(loosely(form.first_opener))):
            yield from reader.read(is_announced=True)
        while True:
            self._say("text", cursor)
            marker = yield from cursor.until((*form.openers, *ends), say)
            if not marker or marker in ends:
                return marker
            cursor.take(len(marker))
            yield from reader.read(is_announced=True)

    def _say(self, kind: Kind, cursor: Cursor, latest: str = "") -> None:
        """Give what is taken. White space at its end waits, since it is dropped before a marker."""
        if not latest.isspace():
            text = "".join(cursor.taken)
            self._give(kind, body := text.rstrip())
            cursor.taken[:] = [text[len(body) :]]

    def _give(self, kind: Kind, text: str) -> None:
        self.num_calls += kind == "call"
        is_surplus = kind in ("call", "arguments") and self.num_calls > 1 and not self._expected.parallel
        if text and not is_surplus:
            self._pieces.append(Piece(kind, text))


def _merged(pieces: list[Piece]) -> list[Piece]:
    """Two calls never meet: each has arguments."""
    return [Piece(kind, "".join(text for _, text in run)) for kind, run in groupby(pieces, lambda piece: piece.kind)]
