"""The rules of one grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping
from typing import Any

from kvtide.support.errors import InvalidRequestError
from kvtide.text.chat.formats import ID, NAME

MAX_CHARS = 2**20
ANYTHING = "/(?s:.*)/"

ANY_KEY = r"/[a-zA-Z_][\w-]*/"


class Rules:
    """`special_ids` has the format's tokens that a grammar can only name by their number. `field` is for errors."""

    def __init__(self, special_ids: Mapping[str, int], field: str) -> None:
        self._field = field
        self._names: dict[str, str] = {}  # by the rule's body
        self._lines: list[str] = []
        self._size = 0
        self._symbols = {token: f"<[{number}]>" for token, number in special_ids.items()}
        self._symbols |= {ID: "/[0-9a-zA-Z]{1,9}/", NAME: ANY_KEY}
        self._symbol = re.compile(f"({'|'.join(map(re.escape, sorted(self._symbols, key=len, reverse=True)))})")

    def lark(self, start: str) -> str:
        self.count(start)
        return "\n".join([f"start: {start}", *self._lines])

    def count(self, text: str) -> None:
        self._size += len(text)
        if self._size > MAX_CHARS:
            message = f"{self._field} makes a grammar of more than {MAX_CHARS:,} characters"
            raise InvalidRequestError(message, self._field.split()[0])

    def define(self, stem: str, body: str, options: str = "") -> str:
        """Returns the rule's name. A stem in capitals makes a terminal."""
        self.count(body)  # also if it is known: that bounds the work for a schema whose references repeat
        if (key := stem + body) not in self._names:
            self._names[key] = f"{stem}{len(self._lines)}"
            self._lines.append(f"{self._names[key]}{options}: {body}")
        return self._names[key]

    def json(self, schema: Mapping[str, Any], style: Mapping[str, object], field: str) -> str:
        try:
            body = json.dumps({**schema, "x-guidance": style}, allow_nan=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidRequestError(f"{field} has a schema that is not JSON: {error}", field) from error
        return self.define("json", f"%json {body}")

    def literal(self, text: str) -> str:
        """Of a format's own text."""
        return " ".join(self._symbols.get(part) or quoted(part) for part in self._symbol.split(text) if part)

    def text_through(self, text: str, marker: str) -> str:
        """What a terminal matches, up to the end of the first marker."""
        plain = self._symbol.split(marker)[0]
        if plain == marker:
            return self.define("lazy", f"{text} {quoted(marker)}", "[lazy]")
        lead = self.define("LEAD", f"{text} {quoted(plain)}") if plain else text  # no text holds a special token
        return f"{lead} {self.literal(marker.removeprefix(plain))}"


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def either(*options: str) -> str:
    return f"({' | '.join(dict.fromkeys(options))})"
