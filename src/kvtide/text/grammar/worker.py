"""The process in which llguidance runs: python -m kvtide.text.grammar.worker FOLDER VOCAB_SIZE END_TOKENS FD...

Each descriptor is a channel on which the server asks and then waits. What is kept here is only a cache: the server
can open any sample again from its grammar and its tokens.
"""

import json
import os
import resource
import sys
import threading
import time
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, grammar_from, regex_to_lark

from kvtide.text.grammar.messages import FAILED, MASK, UNKNOWN
from kvtide.text.grammar.schemas import loosen_schemas
from kvtide.text.tokenizer import Tokenizer

_MAX_BYTES = 4 * 2**30
_STACK_BYTES = 2**28  # llguidance recurses along a chain of rules; only what it touches is resident
_DRAFT_SECONDS = 0.005  # of work on the masks of tokens that are only guessed
_LIMITS = LLParserLimits(verbose_errors=False)


class _Vocabulary:
    """As llguidance wants it. The bytes are our own, so a grammar sees exactly the text that the client gets."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, end_tokens: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = end_tokens[0]
        self.tokens = [tokenizer.token_bytes(token) for token in range(size)]
        self.special_token_ids = sorted(
            token for token in {*tokenizer.special_ids.values(), *end_tokens} if token < size
        )
        self._special = frozenset(self.special_token_ids)
        self._byte_tokens = {data[0]: token for token, data in enumerate(self.tokens) if len(data) == 1}

    def __call__(self, data: bytes) -> list[int]:
        """The tokens for a text that the grammar dictates."""
        for lead in ("", "\n"):  # SentencePiece puts a space before the first word of a text
            ids = self._tokenizer.encode(lead + data.decode(), False)
            ids = ids[len(self._tokenizer.encode(lead, False)) :]
            if self._special.isdisjoint(ids) and b"".join(map(self._tokenizer.token_bytes, ids)) == data:
                return ids
        return [self._byte_tokens[byte] for byte in data if byte in self._byte_tokens]


class _Worker:
    def __init__(self, folder: Path, vocab_size: int, end_tokens: list[int]) -> None:
        self._vocabulary = _Vocabulary(Tokenizer(folder, chat_template="{{ 0 }}"), vocab_size, end_tokens)
        self._tokenizer = LLTokenizer(TokenizerWrapper(self._vocabulary), eos_token=end_tokens)
        self._samples: dict[int, LLMatcher] = {}
        self._compiled: defaultdict[str, Callable[..., LLMatcher]] = defaultdict(
            lambda: lru_cache(8)(self._compile)
        )  # by tenant, so that none evicts another's

    def serve(self, channel: Connection) -> None:
        try:
            while True:
                channel.send_bytes(self._answer(*json.loads(channel.recv_bytes())))
        finally:  # the server has ended, in whatever way
            os._exit(0)

    def _answer(
        self,
        ended: list[int],
        sample: int | None,
        source: list[Any] | None,
        tokens: list[int],
        guess: list[int],
        limit: int,
    ) -> bytes:
        for other in ended:
            self._samples.pop(other, None)
        try:
            matcher = self._open(*source) if source else self._samples.get(sample or 0)
        except (ValueError, RecursionError) as error:
            return FAILED + str(error).encode(errors="replace")
        if matcher is None:
            return UNKNOWN
        if sample:
            self._samples[sample] = matcher
        matcher.consume_tokens(tokens)
        mask = matcher.compute_bitmask()
        if matcher.is_error():
            return FAILED + matcher.get_error().encode()
        return MASK + _draft(matcher, mask, guess, limit)

    def _open(
        self, lark: str, regex: str | None, grammar: str | None, tenant: str, salt: str, begun: str, may_restart: bool
    ) -> LLMatcher:
        compiled = self._compiled[tenant](lark, regex, grammar, salt)
        matcher = compiled.deep_copy()
        if not begun or matcher.consume_tokens(self._vocabulary(begun.encode())):
            return matcher
        if not may_restart:
            raise ValueError("no reply that begins with the last message can meet it; change one or the other")
        return compiled.deep_copy()

    def _compile(self, lark: str, regex: str | None, grammar: str | None, _salt: str) -> LLMatcher:
        try:
            return self._matcher(lark, regex, grammar)
        except ValueError:
            return self._matcher(loosen_schemas(lark), regex, grammar and loosen_schemas(grammar))

    def _matcher(self, lark: str, regex: str | None, grammar: str | None) -> LLMatcher:
        grammars = [{"lark_grammar": lark}]
        if regex is not None or grammar is not None:
            inner = grammar_from("grammar", grammar or "") if regex is None else f"start: /{regex_to_lark(regex, 'd')}/"
            grammars.append({"lark_grammar": inner, "name": "inner"})
        matcher = LLMatcher(self._tokenizer, json.dumps({"grammars": grammars}), log_level=0, limits=_LIMITS)
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        return matcher


def _draft(matcher: LLMatcher, mask: bytes, guess: list[int], limit: int) -> bytes:
    """It works on a copy, since not every grammar can be rolled back, and none out of an error."""
    masks, tokens, forced = [mask], list[int](), list[bool]()
    deadline = time.thread_time() + _DRAFT_SECONDS
    while len(tokens) < limit and not matcher.is_stopped():
        if (token := _only_token(mask)) is not None:
            is_forced, guess = True, guess[1:] if guess[:1] == [token] else []
        elif guess and mask[guess[0] // 8] >> guess[0] % 8 & 1 and time.thread_time() < deadline:
            is_forced, token, guess = False, guess[0], guess[1:]
        else:
            break
        matcher = matcher if tokens else matcher.deep_copy()
        matcher.consume_token(token)
        mask = matcher.compute_bitmask()
        if matcher.is_error():
            break
        masks.append(mask)
        tokens.append(token)
        forced.append(is_forced)
    return b"".join([array("i", [len(tokens), *tokens, *forced]), *masks])


def _only_token(mask: bytes) -> int | None:
    words = np.frombuffer(mask, np.uint32)
    if np.count_nonzero(words) != 1 or (word := int(words.max())).bit_count() != 1:
        return None
    return 32 * int(words.argmax()) + word.bit_length() - 1


def main() -> None:
    folder, vocab_size, end_tokens, *descriptors = sys.argv[1:]
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_BYTES, _MAX_BYTES))
    worker = _Worker(Path(folder), int(vocab_size), json.loads(end_tokens))
    threading.stack_size(_STACK_BYTES)
    for descriptor in descriptors:
        threading.Thread(target=worker.serve, args=[Connection(int(descriptor))]).start()


if __name__ == "__main__":
    main()
