"""Reads tool calls in any format, and gives their arguments as JSON."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Literal

from kvtide.text.chat.cursor import TOOL_NAME, Cursor, Reading, loosely
from kvtide.text.chat.elements import read_elements
from kvtide.text.chat.formats import NAME, TAG, CallFormat, Parameters
from kvtide.text.chat.values import Schema, from_text, member_of, read_json, read_literal, retyped, to_json, types_of

_QUOTED_NAME = r'[^"\\\x00-\x1f]{1,256}'
_TAGGED_KEY = r'[^<>"\n]{1,256}'
_BARE_KEY = r"""[^\s<>"'=:,(){}][^\n<>"'=:,(){}]{0,255}"""
_JSON_QUOTES = ('"',)
_PYTHON_QUOTES = ('"', "'", '"""', "'''")


class CallReader:
    """A call is given as soon as its name is known. With `checked`, it waits until it is complete and valid.

    `settle` is called when all that the cursor has taken is accounted for. What remains taken was no call.
    """

    def __init__(
        self,
        cursor: Cursor,
        form: CallFormat,
        tools: Mapping[str, Schema],
        give: Callable[[Literal["call", "arguments"], str], object],
        settle: Callable[[], object],
        checked: bool,
    ) -> None:
        self._cursor, self._form, self._tools = cursor, form, tools
        self._give, self._settle, self._checked = give, settle, checked
        self._arguments: list[str] = []
        self._types: dict[tuple[str, str], frozenset[str]] = {}

    def read(self, is_announced: bool) -> Reading[bool]:
        """All from an opener, which is taken, to the end of its calls. Returns whether all of it was calls.

        If no opener has announced them, only the names of tools make calls.
        """
        cursor, form = self._cursor, self._form
        separators, ends = [form.between], [form.after]
        if "".join(form.between.split()) == "".join((form.after + form.before).split()):
            separators = []  # each call has an opener of its own
        is_led = yield from cursor.accept(loosely(form.before.removeprefix(form.opener)))
        if form.is_object:  # with or without a list around them
            if is_announced:
                yield from cursor.accept(loosely("["))
            separators += [",", ";"]
            ends += ["]" + form.after, "]", form.after.strip().removeprefix("]")]
        elif not is_led:
            return False
        while (yield from self._call(is_announced)):
            if (yield from self._accept_any(separators)):
                continue
            if form.between.isspace() and form.is_object and (yield from cursor.look(loosely("{"))):
                continue
            yield from self._accept_any(ends)
            self._settle()
            yield from cursor.space()
            if (yield from cursor.ends_within([*separators, *ends, *form.openers])):
                cursor.take()
                self._settle()
            return True
        return False

    def _accept_any(self, texts: list[str]) -> Reading[bool]:
        for text in texts:
            if text.strip() and (yield from self._cursor.accept(loosely(text))):
                return True
        return False

    def _call(self, is_announced: bool) -> Reading[bool]:
        cursor, form = self._cursor, self._form
        head = yield from self._head()
        if not head:
            return form.is_object and (yield from self._loose_object(is_announced))
        name = head[1]
        if not (is_announced or name in self._tools):
            return False
        if not (yield from self._has_arguments()):
            if not form.is_object:
                return False
            return (yield from self._loose_object(is_announced, begun=head[0]))
        self._arguments.clear()
        if not self._checked:
            self._give("call", name)
        is_whole = yield from (self._parameters(name, form.parameters) if form.parameters else self._object(name))
        if is_whole and form.is_object:
            if (yield from cursor.look(loosely(","))):  # further members, such as an id
                yield from cursor.balanced("}", _JSON_QUOTES, len)
            yield from cursor.accept(loosely("}"))
        if not self._checked:
            if is_whole or cursor.is_spent or not form.parameters:
                self._settle()
            return is_whole or not form.parameters
        with suppress(ValueError):
            if is_whole:
                read_json(arguments := "".join(self._arguments))
                return self._give_whole(name, arguments)
        return False

    def _head(self) -> Reading[re.Match[str] | None]:
        first, second = self._form.head
        name = _QUOTED_NAME if self._form.is_object else TOOL_NAME
        head = yield from self._cursor.accept(loosely(first, name, second))
        # An id or a content type is optional.
        if not head and not self._form.parameters and TAG.search(second) and NAME not in second:
            head = yield from self._cursor.accept(loosely(first, name + "+", second, skips=True))
        return head

    def _has_arguments(self) -> Reading[bool]:
        cursor, each = self._cursor, self._form.parameters
        if not each:
            yield from cursor.space()
            return (yield from cursor.peek()) == "{"
        for pattern in (loosely(self._form.tail), *(loosely(*key) for key in _keys(each))):
            if (yield from cursor.look(pattern)):
                return True
        return False

    def _loose_object(self, is_announced: bool, begun: str = "") -> Reading[bool]:
        """A name and its arguments, in any order. Those may be absent, or JSON within a string."""
        parts = [begun]
        if not begun:
            if not (yield from self._cursor.accept(loosely("{"))):
                return False
            parts = ["{"]
        if (yield from self._cursor.balanced("}", _JSON_QUOTES, parts.append)) == "}":
            parts.append(self._cursor.take(1))
        name_keys, argument_keys = (re.findall(r'"(\w+)"', text)[-1:] for text in self._form.head)
        with suppress(ValueError):
            call = read_json("".join(parts))
            name = next(filter(None, map(call.get, [*name_keys, "name"])), None)
            arguments: object = next(filter(None, map(call.get, [*argument_keys, "arguments", "parameters"])), {})
            if isinstance(arguments, str):
                arguments = read_json(arguments)
            if isinstance(name, str) and isinstance(arguments, dict) and (is_announced or name in self._tools):
                typed = {key: retyped(value, self._types_of(name, key)) for key, value in arguments.items()}
                return self._give_whole(name, to_json(typed))
        return False

    def _object(self, name: str) -> Reading[bool]:
        """JSON is given as it is written, but for a value that has the wrong type."""
        cursor = self._cursor
        self._add(cursor.take(1))
        while True:
            key: list[str] = []
            stop = yield from cursor.balanced(":,", _JSON_QUOTES, key.append)
            self._add("".join(key))
            if stop == ":":
                self._add(cursor.take(1) + (yield from cursor.space()))
                stop = yield from self._member(self._types_of(name, "".join(key).strip()[1:-1]))
            if stop not in (",", "}"):
                return False
            self._add(cursor.take(1))
            if stop == "}":
                return True

    def _member(self, types: frozenset[str]) -> Reading[str]:
        is_string = (yield from self._cursor.peek()) == '"'
        if not types or is_string == ("string" in types):
            return (yield from self._cursor.balanced(",", _JSON_QUOTES, self._add))
        parts: list[str] = []
        stop = yield from self._cursor.balanced(",", _JSON_QUOTES, parts.append)
        text = "".join(parts)
        with suppress(ValueError):
            value = read_json(text)
            if (typed := retyped(value, types)) is not value:
                text = to_json(typed)
        self._add(text)
        return stop

    def _parameters(self, name: str, each: Parameters) -> Reading[bool]:
        cursor, tail = self._cursor, self._form.tail
        as_string, as_other = (loosely(*key) for key in _keys(each))
        self._add("{")
        comma = ""
        while not (yield from cursor.accept(loosely(tail))):
            key = yield from cursor.accept(as_string)
            is_marked = bool(key) and each.marks_strings and not each.escapes
            if not (key := key or (yield from cursor.accept(as_other))):
                return False
            argument = key[1].strip()
            self._add(f"{comma}{to_json(argument)}: ")
            comma, types = ", ", self._types_of(name, argument)
            if each.nests and types != {"string"}:
                is_whole = yield from self._element(each, argument, self._tools.get(name, {}))
            elif is_marked or each.other[1]:
                is_whole = yield from self._delimited(each.named(argument), is_marked, types)
            else:
                is_whole = yield from self._literal(each, types)
            if not is_whole:
                return False
            yield from cursor.accept(loosely(each.separator))
        self._add("}")
        return True

    def _delimited(self, each: Parameters, is_marked: bool, types: frozenset[str]) -> Reading[bool]:
        """A value that is written as it is. Its closer ends it only if the call goes on from there."""
        cursor = self._cursor
        opener, closer = each.string if is_marked else each.other
        yield from cursor.accept_exactly(opener[len(opener.rstrip()) :])
        if (yield from cursor.accept_exactly(each.fence[0])):
            closer, is_marked = each.fence[1] + closer, True
        streams = (not types or "string" in types) if is_marked else types == {"string"}
        parts: list[str] = []
        sink = (lambda text: self._add(to_json(text)[1:-1])) if streams else parts.append
        if streams:
            self._add('"')
        sequels = [closer + self._form.tail, closer + each.separator + each.key]
        while marker := (yield from cursor.until((closer, closer.strip()), sink)):
            for sequel in sequels:
                if (yield from cursor.look(loosely(sequel))) or (yield from cursor.ends_within([sequel])):
                    cursor.take(len(marker))
                    text = "".join(parts)
                    self._add('"' if streams else to_json((retyped if is_marked else from_text)(text, types)))
                    return True
            sink(cursor.take(len(marker)))
        return False

    def _element(self, each: Parameters, key: str, root: Schema) -> Reading[bool]:
        """A value that may hold others, even of its own name."""
        opener, closer = each.key + key + each.other[0], each.named(key).other[1]
        parts, depth = list[str](), 1
        while marker := (yield from self._cursor.until((opener, closer), parts.append)):
            self._cursor.take(len(marker))
            if not (depth := depth + (-1 if marker == closer else 1)):
                self._add(to_json(read_elements("".join(parts), each, member_of(key, root, root), root)))
                return True
            parts.append(marker)
        return False

    def _literal(self, each: Parameters, types: frozenset[str]) -> Reading[bool]:
        quote, parts = "" if each.escapes else each.string[1], list[str]()
        quotes = (quote, *_JSON_QUOTES) if quote else _PYTHON_QUOTES
        if (yield from self._cursor.balanced(",", quotes, parts.append)) not in (",", self._form.tail.strip()):
            return False
        text = "".join(parts).strip()
        try:
            value = retyped(read_literal(text, quote), types)
        except ValueError:  # some templates quote no string, and some escape nothing in one
            if not text or (types and "string" not in types):
                return False
            value = text[1:-1] if text[0] == text[-1] and text[0] in quotes else text
        self._add(to_json(value))
        return True

    def _types_of(self, name: str, key: str) -> frozenset[str]:
        if (name, key) not in self._types:
            root = self._tools.get(name, {})
            self._types[name, key] = types_of(member_of(key, root, root), root)
        return self._types[name, key]

    def _add(self, arguments: str) -> None:
        if self._checked:
            self._arguments.append(arguments)
        else:
            self._give("arguments", arguments)
            self._settle()

    def _give_whole(self, name: str, arguments: str) -> bool:
        self._give("call", name)
        self._give("arguments", arguments)
        self._settle()
        return True


def _keys(each: Parameters) -> list[tuple[str, str, str]]:
    """What comes before a string that is written as it is, and before any other value."""
    word = _TAGGED_KEY if each.key else _BARE_KEY
    return [(each.key, word, (each.other if each.escapes else each.string)[0]), (each.key, word, each.other[0])]
