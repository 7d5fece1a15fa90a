"""A checkpoint's tokenizer."""

from codecs import utf_8_decode
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

import tokenizers

from kvtide.models.checkpoints.gguf.file import is_gguf
from kvtide.support.errors import InvalidRequestError, KvtideError
from kvtide.support.files import read_json, read_text
from kvtide.text.gguf import GgufVocabulary
from kvtide.text.quoting import MARK, QuotedEncoder
from kvtide.text.sentencepiece import mark_words
from kvtide.text.spelling import Spelling
from kvtide.text.stream import StopStrings, TextStream
from kvtide.text.template import ChatTemplate, Message, find_template, read_template

# Prose has about four characters a token. A text with more than this for each token of the context is counted in
# slices before it is encoded whole. A cut can split a token, so each slice's count is discounted.
_PLAUSIBLE_CHARS_PER_TOKEN = 6
_MOST_CHARS_PER_TOKEN, _MIN_MAX_CHARS = 16, 2**21
_SLICE_CHARS = 32_768
_TOKENS_PER_CUT = 64
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def max_chars(num_tokens: int) -> int:
    """No text that people write is longer, for so many tokens. Tokenizing takes 80 bytes for each character."""
    return max(_MIN_MAX_CHARS, _MOST_CHARS_PER_TOKEN * num_tokens)


class Tokenizer:
    """Of a folder or a GGUF file. Safe to share between threads. `chat_template` is a path or the template itself."""

    def __init__(self, folder: Path, chat_template: str | None = None) -> None:
        self.folder = folder
        vocabulary = GgufVocabulary(folder) if is_gguf(folder) else _FolderVocabulary(folder)
        self._tokenizer = vocabulary.build()
        self.named_tokens = named = vocabulary.named_tokens
        added = self._tokenizer.get_added_tokens_decoder()
        self.added_ids = {token.content: token_id for token_id, token in added.items()}
        self.special_ids = {token.content: token_id for token_id, token in added.items() if token.special}
        self._padding = vocabulary.padding
        self._with_special = Spelling(self._tokenizer, self._padding)
        self._spellings: dict[frozenset[str], Spelling] = {}  # by the special tokens that they show
        ends = map(self._tokenizer.token_to_id, vocabulary.end_tokens)
        self.eos_token_ids = frozenset(token for token in ends if token is not None)
        source = vocabulary.template("default") if chat_template is None else read_template(chat_template)
        self.template = None if source is None else ChatTemplate(source, named)
        source = None if chat_template else vocabulary.template("tool_use")
        self.tool_template = None if source is None else ChatTemplate(source, named)

    def encode(self, text: str, add_special_tokens: bool = True, *, context_length: int | None = None) -> list[int]:
        """With `context_length`, a text that is far too long is refused without encoding all of it."""
        return self._encode(text, add_special_tokens, context_length, "prompt")

    def encode_rendered(self, text: str, context_length: int | None = None) -> list[int]:
        """Of what a template wrote, with BOS if it wants one. A control token that is quoted in it stays text."""
        plain = text.replace(MARK, "")
        ids = self._encode(plain, False, context_length, "messages")
        return ids if self._quoted.is_faithful(text, plain, ids) else self._quoted.encode(text)

    def encode_exactly(self, text: str) -> list[int]:
        """For a text within a reply: without the space that SentencePiece puts before the first word."""
        ids = self._ids(text, False)
        if b"".join(map(self.token_bytes, ids)) == text.encode():
            return ids
        return self._ids("\n" + text, False)[len(self._ids("\n", False)) :]

    def with_special_tokens(self, ids: list[int]) -> list[int]:
        """Between those that `encode` would put around a text, such as BOS."""
        sample = self._tokenizer.encode("a")
        places = [at for at, sequence in enumerate(sample.sequence_ids) if sequence is not None]
        return [*sample.ids[: places[0]], *ids, *sample.ids[places[-1] + 1 :]]

    def render_chat(
        self,
        messages: Sequence[Message],
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> str:
        """`continue_final_message` leaves the last message open, and then no generation prompt is added."""
        variables = template_kwargs or {}
        template = (self.tool_template if variables.get("tools") else None) or self.template
        if template is None:
            raise InvalidRequestError(
                "this model has no chat template; give it one with --chat-template, or send a plain prompt", "messages"
            )
        if not messages or not all(isinstance(message, Mapping) for message in messages):
            raise InvalidRequestError("messages must be a non-empty list of objects with role and content", "messages")
        if continue_final_message:
            return template.render_unfinished(messages, variables)
        return template.render(messages, add_generation_prompt, variables)

    def offsets(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The index in `text` at which each token of `encode(text)` begins."""
        _check_unicode(text, "prompt")
        starts, reached = [], 0
        for start, end in self._tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)[0].offsets:
            # Some tokenizers leave a token's leading space out of its span. An added BOS or EOS has an empty one.
            starts.append(min(start, reached) if end else reached)
            reached = max(reached, end)
        return starts

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        """Equal to what a stream gives: a character that the last token leaves unfinished is left out."""
        spelling = self._spelling(skip_special_tokens)
        data = b"".join([spelling[token] for token in ids])
        return utf_8_decode(data.removeprefix(b" ") if spelling.drops_first_space else data, "replace", False)[0]

    def token_id(self, piece: str) -> int | None:
        token: int | None = self._tokenizer.token_to_id(piece)
        return token

    def piece(self, token: int) -> str | None:
        """A token as the vocabulary writes it."""
        piece: str | None = self._tokenizer.id_to_token(token)
        return piece

    def token_bytes(self, token: int) -> bytes:
        """What a token stands for within a text. It may be a part of a character."""
        return self._with_special[token]

    def stream_factory(
        self,
        prompt: Sequence[int],
        stop: Sequence[str],
        *,
        continues_prompt: bool,
        skip_special_tokens: bool = True,
        shown: frozenset[str] = frozenset(),
        scans_text: bool = True,
    ) -> Callable[[], TextStream]:
        """With `continues_prompt`, the text joins on to the prompt's; without, it stands alone, as a chat's does.

        The special tokens in `shown` are not skipped. Without `scans_text`, only a skipped one can be a stop string.
        """
        spelling = self._spelling(skip_special_tokens, shown)
        before = b""
        if continues_prompt:
            # An unfinished character has at most three bytes, so it lies within the last three tokens that have any.
            before = b"".join(reversed([*islice(filter(None, map(spelling.__getitem__, reversed(prompt))), 3)]))
        unfinished = before[utf_8_decode(before, "replace", False)[1] :]
        tokens = {self.special_ids[string]: string for string in stop if string in self.special_ids}
        stops = StopStrings(stop if scans_text else (), tokens)
        return partial(TextStream, spelling, stops, unfinished, spelling.drops_first_space and not before)

    @cached_property
    def _quoted(self) -> QuotedEncoder:
        return QuotedEncoder(self._tokenizer)

    def _spelling(self, skip_special_tokens: bool, shown: frozenset[str] = frozenset()) -> Spelling:
        if not skip_special_tokens:
            return self._with_special
        if shown not in self._spellings:
            hidden = {token for text, token in self.special_ids.items() if text not in shown}
            self._spellings[shown] = Spelling(self._tokenizer, hidden | self._padding)
        return self._spellings[shown]

    def _encode(self, text: str, add_special_tokens: bool, context_length: int | None, field: str) -> list[int]:
        _check_unicode(text, field)
        if context_length is not None and self._surely_exceeds(text, context_length):
            raise InvalidRequestError(
                f"This model's maximum context length is {context_length} tokens, but the prompt has more "
                f"({len(text):,} characters). Shorten it.",
                field,
                "context_length_exceeded",
            )
        return self._ids(text, add_special_tokens)

    def _surely_exceeds(self, text: str, num_tokens: int) -> bool:
        if len(text) <= max(_SLICE_CHARS, _PLAUSIBLE_CHARS_PER_TOKEN * num_tokens):
            return False
        if len(text) > max_chars(num_tokens):
            return True
        count = 0
        for start in range(0, len(text), _SLICE_CHARS):
            count += len(self._ids(text[start : start + _SLICE_CHARS], False)) - _TOKENS_PER_CUT
            if count > num_tokens:
                return True
        return False

    def _ids(self, text: str, add_special_tokens: bool) -> list[int]:
        # Unlike encode(), the batch form releases the GIL, and skips the offsets.
        ids: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids


class _FolderVocabulary:
    padding: frozenset[int] = frozenset()

    def __init__(self, folder: Path) -> None:
        self._folder, self._config = folder, _read_optional(folder / "tokenizer_config.json")
        older = _read_optional(folder / "special_tokens_map.json")
        self.named_tokens = _named_tokens(older) | _named_tokens(self._config)
        self.end_tokens = {text for name, text in self.named_tokens.items() if name == "eos_token"}

    def template(self, name: str) -> str | None:
        return find_template(self._folder, self._config, name)

    def build(self) -> tokenizers.Tokenizer:
        tokenizer = _load(self._folder / "tokenizer.json")
        _mark_words_as_configured(tokenizer, self._config)
        _add_listed_tokens(tokenizer, self._config, self.named_tokens.values(), self._folder)
        return tokenizer


def _load(path: Path) -> tokenizers.Tokenizer:
    if not path.exists():
        raise KvtideError(f"{path.parent} has no tokenizer.json; save the tokenizer there with transformers")
    source = read_text(path)
    try:
        tokenizer: tokenizers.Tokenizer = tokenizers.Tokenizer.from_str(source)
    except Exception as error:  # the library raises nothing narrower
        raise KvtideError(f"{path} is not a valid tokenizer ({error}); download it again") from error
    # Settings left over from training would silently cut or pad prompts.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _mark_words_as_configured(tokenizer: tokenizers.Tokenizer, config: Mapping[str, Any]) -> None:
    """Older Llama and Mistral files put a space after every special token. transformers goes by the config instead."""
    is_llama = config.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast")
    if not is_llama or not getattr(tokenizer.model, "byte_fallback", False):  # some byte-level ones claim the class
        return
    scheme = "never" if config.get("add_prefix_space") is False else "always" if config.get("legacy") else "first"
    mark_words(tokenizer, scheme)


def _add_listed_tokens(
    tokenizer: tokenizers.Tokenizer, config: Mapping[str, Any], named: Collection[str], folder: Path
) -> None:
    """A fine-tune may list its tokens only in tokenizer_config.json. As in transformers, that file wins."""
    path, known = folder / "tokenizer_config.json", tokenizer.get_added_tokens_decoder()
    try:
        listed = {
            int(at): tokenizers.AddedToken(entry["content"], **{name: entry[name] for name in _FLAGS if name in entry})
            for at, entry in (config.get("added_tokens_decoder") or {}).items()
        }
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise KvtideError(f"{path}: added_tokens_decoder must map ids to tokens; download it again") from error
    new = {at: token for at, token in sorted(listed.items()) if repr(known.get(at)) != repr(token)}
    for token in new.values():
        token.special |= token.content in named
    tokenizer.add_tokens([*new.values()])
    for at, token in new.items():
        if (found := tokenizer.token_to_id(token.content)) != at:
            raise KvtideError(
                f"{path} gives {token.content!r} the id {at}, but with tokenizer.json it has {found}; "
                "save the tokenizer again with transformers"
            )
    present = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    extra = config.get("additional_special_tokens") or config.get("extra_special_tokens")
    rest = [text for text in (*named, *(extra if isinstance(extra, list) else ())) if isinstance(text, str)]
    # One that the vocabulary lacks would get an id that the model has never seen.
    tokenizer.add_special_tokens(
        [text for text in rest if text not in present and tokenizer.token_to_id(text) is not None]
    )


def _read_optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    """`bos_token` and its like, each written as a string or as an object with a `content`."""
    contents = {name: value.get("content") if isinstance(value, dict) else value for name, value in config.items()}
    return {name: text for name, text in contents.items() if name.endswith("_token") and isinstance(text, str)}


def _check_unicode(text: str, field: str) -> None:
    if not isinstance(text, str):
        raise InvalidRequestError(f"{field} must be a string, not {type(text).__name__}", field)
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequestError(
            f"{field} is not valid Unicode: it holds a lone surrogate, U+{ord(text[error.start]):04X}; "
            "send UTF-8 text with whole characters",
            field,
        ) from error
