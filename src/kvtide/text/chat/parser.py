"""Takes a reply apart into reasoning, text and tool calls as it arrives. How it is cut into chunks changes nothing."""

import json
import re
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

import orjson

from kvtide.text.chat.conversation import Call
from kvtide.text.chat.formats import THINK, CallFormat, ThoughtFormat

T = TypeVar("T")
_Reading = Generator[None, None, T]  # yields whenever it needs more of the reply
Thinking = Literal["never", "maybe", "begun"]  # begun: the prompt has opened the tag

_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([^"\\\x00-\x1f]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*')
_NAME = re.compile(r"[\w.:/-]*")
_SPACE = re.compile(r"\s*")


class Piece(NamedTuple):
    kind: Literal["reasoning", "text", "call", "arguments"]  # a call's text is its name, and its arguments follow
    text: str


@dataclass(frozen=True, kw_only=True)
class Expectation:
    """What a reply to one request may hold."""

    thinking: Thinking = "maybe"
    thought: ThoughtFormat = THINK
    calls: CallFormat | None = None
    names: frozenset[str] = frozenset()  # JSON without an opener is a call only if it names one of these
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
        self.is_reasoning = expected.thinking == "begun"
        self._expected = expected
        self._checked = checked
        self._rest = ""
        self._ended = False
        self._taken: list[str] = []  # since the last thing that was given out
        self._pieces: list[Piece] = []
        self._reading: _Reading[None] | None = self._reply()

    def feed(self, text: str, is_last: bool = False) -> Sequence[Piece]:
        if self._reading is None:  # all that remains is text
            return (Piece("text", text),) if text else ()
        self._rest += text
        self._ended = is_last
        try:
            next(self._reading)
        except StopIteration:
            self._reading = None
        pieces, self._pieces = self._pieces, []
        return pieces

    def _reply(self) -> _Reading[None]:
        if self._expected.thinking != "never":
            yield from self._thought(self._expected.thought)
        if calls := self._expected.calls:
            if calls.is_bare:
                yield from self._calls(calls, is_announced=False)
            elif calls.first_opener and (yield from self._accept(calls.first_opener)):
                yield from self._calls(calls, is_announced=True)
            while (yield from self._give_until(calls.opener, "text")):
                yield from self._calls(calls, is_announced=True)
        text = "".join(self._taken) + self._rest
        if not (self.num_calls and text.isspace()):
            self._give("text", text)

    def _thought(self, form: ThoughtFormat) -> _Reading[None]:
        """Read all that comes before the answer."""
        if self._expected.thinking == "begun" or (yield from self._accept(form.opener)):
            self.is_reasoning = True
            yield from self._space()
            self._taken.clear()
            yield from self._give_until(form.closer, "reasoning")
            self.is_reasoning = False
            yield from self._accept(form.bridge)
            self._taken.clear()
        first, last = form.answer_head
        if first and (yield from self._accept(first)):
            while last not in self._rest and not self._ended:
                yield
            self._rest = self._rest.split(last, 1)[-1]
            self._taken.clear()
        elif first and self._ended and any(tag.startswith(self._rest) for tag in (form.opener, form.bridge, first)):
            self._rest = ""  # the token limit has cut a tag off

    def _calls(self, form: CallFormat, is_announced: bool) -> _Reading[None]:
        """Read the calls that follow an opener. What is left in `_taken` is text."""
        if not form.has_json_head:
            yield from self._named_call()
            return
        is_list = is_announced and (yield from self._accept("["))
        if not (yield from self._json_call(is_announced)):
            return
        while (yield from self._accept(",")) or (yield from self._accept(";")):
            if not (yield from self._json_call(is_announced)):
                return
        for ending in ("]" if is_list else "", form.closer):
            if ending and (yield from self._accept(ending)):
                self._taken.clear()
        yield from self._space()
        while any(tag != self._rest and tag.startswith(self._rest) for tag in form.markers):
            if self._ended:  # the token limit has cut a tag off
                self._rest = ""
                return
            yield

    def _json_call(self, is_announced: bool) -> _Reading[bool]:
        yield from self._space()
        if not self._rest.startswith("{"):
            return False
        scanner, start = _Scanner(), len(self._taken)
        yield from self._scan(scanner, until_depth=2)
        head = _HEAD.fullmatch("".join(self._taken[start:]), endpos=scanner.length - 1) if scanner.depth == 2 else None
        if head and not self._checked and (is_announced or head[1] in self._expected.names):
            self._begin_call(head[1], "{")
            yield from self._scan(scanner, until_depth=1, as_arguments=True)
            yield from self._scan(scanner, until_depth=0)
            self._taken.clear()
            return True
        yield from self._scan(scanner, until_depth=0)
        call = _read_call("".join(self._taken[start:]))
        if not call or not (is_announced or call[0] in self._expected.names):
            return False
        self._begin_call(*call)
        return True

    def _named_call(self) -> _Reading[None]:
        yield from self._space()
        name = yield from self._run_of(_NAME)
        if (yield from self._accept("[CALL_ID]")):
            yield from self._run_of(_NAME)
        yield from self._accept("[ARGS]")
        yield from self._space()
        if not name or not self._rest.startswith("{"):
            return
        start = len(self._taken)
        if not self._checked:
            self._begin_call(name, "")
        yield from self._scan(_Scanner(), until_depth=0, as_arguments=not self._checked)
        if self._checked and _read_object(arguments := "".join(self._taken[start:])) is not None:
            self._begin_call(name, arguments)

    def _begin_call(self, name: str, arguments: str) -> None:
        self._taken.clear()
        self.num_calls += 1
        self._give("call", name)
        self._give("arguments", arguments)

    def _scan(self, scanner: "_Scanner", until_depth: int, as_arguments: bool = False) -> _Reading[None]:
        while not scanner.is_over:
            length, has_arrived = scanner.advance(self._rest, until_depth)
            text = self._take(length)
            if as_arguments:
                self._taken.pop()
                self._give("arguments", text)
            if has_arrived or scanner.is_over or self._ended:
                return
            yield

    def _give_until(self, marker: str, kind: Literal["reasoning", "text"]) -> _Reading[bool]:
        """Take the marker too, if it comes. White space before it is taken and not given."""
        while True:
            found = self._rest.find(marker)
            text = self._rest[: found if found >= 0 else None if self._ended else _certain_length(self._rest, marker)]
            self._take(len(text))
            text = "".join(self._taken)
            self._give(kind, text.rstrip())
            self._taken[:] = [text[len(text.rstrip()) :]]
            if found >= 0:
                self._take(len(marker))
            if found >= 0 or self._ended:
                return found >= 0
            yield

    def _accept(self, literal: str) -> _Reading[bool]:
        """Take white space, and then the literal if that is what comes."""
        yield from self._space()
        while len(self._rest) < len(literal) and literal.startswith(self._rest) and not self._ended:
            yield
        return self._rest.startswith(literal) and bool(self._take(len(literal)))

    def _space(self) -> _Reading[str]:
        return self._run_of(_SPACE)

    def _run_of(self, pattern: re.Pattern[str]) -> _Reading[str]:
        run = ""
        while True:
            match = pattern.match(self._rest)
            run += self._take(match.end() if match else 0)
            if self._rest or self._ended:
                return run
            yield

    def _take(self, length: int) -> str:
        text, self._rest = self._rest[:length], self._rest[length:]
        self._taken.append(text)
        return text

    def _give(self, kind: Literal["reasoning", "text", "call", "arguments"], text: str) -> None:
        is_surplus = kind in ("call", "arguments") and self.num_calls > 1 and not self._expected.parallel
        if text and not is_surplus:
            self._pieces.append(Piece(kind, text))


class _Scanner:
    """Follows the nesting of one JSON object."""

    def __init__(self) -> None:
        self.depth = 0
        self.length = 0
        self.is_over = False
        self._in_string = False
        self._is_escaped = False

    def advance(self, text: str, until_depth: int) -> tuple[int, bool]:
        """How much of the text it read, and whether that ends in a brace that leads to the depth."""
        length, has_arrived = 0, False
        for letter in text:
            if self._in_string:
                self._in_string = self._is_escaped or letter != '"'
                self._is_escaped = letter == "\\" and not self._is_escaped
            elif letter == "<":  # the closing tag: the model has left a brace out
                self.is_over = True
                break
            elif letter in "{}":
                self.depth += 1 if letter == "{" else -1
                self.is_over, has_arrived = self.depth == 0, self.depth == until_depth
            else:
                self._in_string = letter == '"'
            length += 1
            if has_arrived or self.is_over:
                break
        self.length += length
        return length, has_arrived


def _certain_length(text: str, marker: str) -> int:
    """How much of the text cannot be the beginning of the marker."""
    start = text.rfind(marker[0], max(0, len(text) - len(marker) + 1))
    return start if start >= 0 and marker.startswith(text[start:]) else len(text)


def _read_object(text: str) -> dict[str, object] | None:
    try:
        value = orjson.loads(text)
        orjson.dumps(value)  # it reads deeper nesting than it writes
    except (orjson.JSONDecodeError, orjson.JSONEncodeError):
        return None
    return value if isinstance(value, dict) else None


def _read_call(text: str) -> tuple[str, str] | None:
    """A name and its arguments, in any order. Those may be absent, or JSON within a string."""
    call = _read_object(text) or {}
    name, arguments = call.get("name"), call.get("arguments", call.get("parameters")) or {}
    if isinstance(arguments, str):
        arguments = _read_object(arguments)
    if isinstance(name, str) and name and isinstance(arguments, dict):
        return name, json.dumps(arguments, ensure_ascii=False)
    return None
