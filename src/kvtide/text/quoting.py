"""Keeps users' text from spelling control tokens, which only a chat template may write.

Before a template runs, a mark goes into each control token in what it is given. Afterwards the marks come out, and
only the tokens without one count as tokens. A prompt that quotes none is tokenized as if none of this were here.
"""

import re
import secrets
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property
from itertools import groupby
from typing import Any, cast

import tokenizers

from kvtide.support.errors import InvalidRequestError

# Digits pass unchanged through JSON, repr and changes of case. The first is unlike the others, so two cannot overlap.
MARK = "95107362840217643058"

_SLICE_CHARS = 2**16  # a search holds the GIL
_MAX_MARKS = 2**18  # in one string
# Templates compare and look up these, so they must stay as they are.
_KEYWORDS = frozenset({"type", "function", "name", "description", "parameters", "properties", "arguments", "id"})


class Quoter:
    def __init__(self, controls: Collection[str]) -> None:
        self._whole = _any_of({*controls, MARK})
        self._longest = max(map(len, (*controls, MARK)))
        # A template may complete a token: by writing two strings in a row, or by putting one between < and >.
        bracketed = [token for token in controls if len(token) > 2 and not token[0].isalnum()]
        self._heads = {token[:end] for token in bracketed for end in range(1, len(token))}
        self._opener = _any_of({token[0] for token in bracketed})
        self._inside = _any_of({token[1:-1] for token in bracketed})
        self._closers = {"", *(token[-1] for token in bracketed)}

    def quote(self, value: Any) -> Any:
        """Of a string, or of all strings and keys in a JSON value."""
        if isinstance(value, str):
            places = sorted({*self._places(value)})
            return MARK.join(value[start:stop] for start, stop in zip([0, *places], [*places, None], strict=True))
        if isinstance(value, Mapping):
            return {self.quote(key): self.quote(item) for key, item in value.items()}
        return [*map(self.quote, value)] if isinstance(value, list | tuple) else value

    def _places(self, text: str) -> Iterator[int]:
        count = 0
        for start in range(0, len(text), _SLICE_CHARS):
            found = self._whole.search(text, start, stop := start + _SLICE_CHARS + self._longest)
            while found:
                yield found.start() + 1
                found, count = self._whole.search(text, found.start() + 1, stop), count + 1
            if count > _MAX_MARKS:
                message = f"a message or a tool quotes control tokens more than {_MAX_MARKS:,} times. Shorten it."
                raise InvalidRequestError(message, "messages", "context_length_exceeded")
        found = self._inside.match(text)
        if found and text[found.end() : found.end() + 1] in self._closers and text not in _KEYWORDS:
            yield found.end()
        end = len(text.rstrip())
        for found in self._opener.finditer(text, max(0, end - self._longest), end):
            if text[found.start() : end] in self._heads:
                yield found.end()


class QuotedEncoder:
    """A twin of a tokenizer, with the same vocabulary in memory, whose added tokens go by secret names."""

    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._added = tokenizer.get_added_tokens_decoder()
        self._pattern = _any_of({token.content for token in self._added.values()})
        # The normalizer may turn other text into these, as NFKC does with full-width brackets.
        is_normalized = tokenizer.normalizer is not None
        self._loose = {at for at, token in self._added.items() if token.special and token.normalized and is_normalized}

    def is_faithful(self, marked: str, plain: str, ids: list[int]) -> bool:
        """Whether the usual `ids` of the text without its marks have only the tokens that the template wrote."""
        if marked == plain and not self._loose:
            return True
        written = self._pattern.findall(marked)
        loose = {self._added[token].content for token in self._loose}
        is_spelled = sum(token in self._loose for token in ids) <= sum(token in loose for token in written)
        return is_spelled and written == self._pattern.findall(plain)

    def encode(self, marked: str) -> list[int]:
        twin, aliases, meanings = self._twin
        text = self._pattern.sub(lambda found: aliases[found[0]], marked).replace(MARK, "")
        ids = twin.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return [meant for token in ids for meant in meanings.get(token, (token,))]

    @cached_property
    def _twin(self) -> tuple[tokenizers.Tokenizer, dict[str, str], dict[int, list[int]]]:
        model, secret = self._tokenizer.model, secrets.token_hex(16)
        twin = tokenizers.Tokenizer(model)
        twin.normalizer, twin.pre_tokenizer = self._tokenizer.normalizer, self._tokenizer.pre_tokenizer
        aliases = {token.content: f"<{secret}{at}>" for at, token in self._added.items()}
        twin.add_tokens(
            [
                tokenizers.AddedToken(
                    aliases[token.content], lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
                )
                for token in self._added.values()
            ]
        )
        # Where merges can build a control token from plain text, it is taken apart again.
        meanings = {
            at: [piece.id for letter in token.content for piece in model.tokenize(letter)]
            for at, token in self._added.items()
            if token.special and model.id_to_token(at) == token.content
        }
        meanings |= {cast(int, twin.token_to_id(aliases[token.content])): [at] for at, token in self._added.items()}
        return twin, aliases, meanings


def _any_of(words: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest. As a trie, so that a search costs no more for thousands of words than for three."""

    def branches(words: list[str]) -> str:
        options = [
            re.escape(first) + branches([word[1:] for word in same]) if first else ""
            for first, same in groupby(words, lambda word: word[:1])
        ]
        return options[0] if len(options) == 1 else f"(?:{'|'.join(reversed(options)) if options else '(?!)'})"

    return re.compile(branches(sorted(words)))
