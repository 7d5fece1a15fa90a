"""The bytes that each token stands for. Text is their concatenation, so decoding a token needs no context."""

import json
import re
from collections.abc import Container

import tokenizers

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_MAX_ID = 2**32 - 1

# Byte-level vocabularies write a printable Latin-1 byte as itself, and number the others upwards from U+0100.
_PRINTABLE = (*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100))
_BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(0x100)) - set(_PRINTABLE)))
}


class Spelling(dict[int, bytes]):
    """Token id to bytes, filled on first use. Hidden ids, and ids that the tokenizer lacks, have none."""

    def __init__(self, tokenizer: tokenizers.Tokenizer, hidden: Container[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._hidden = hidden
        self._join = tokenizer.decoder.decode if tokenizer.decoder else " ".join
        description = json.loads(tokenizer.decoder.__getstate__()) if tokenizer.decoder else {}
        stages = {stage.get("type") for stage in description.get("decoders", [description])}
        self._byte_level = "ByteLevel" in stages
        self._byte_fallback = "ByteFallback" in stages
        # SentencePiece puts a space before the first word when it encodes, and takes it off when it decodes.
        self.drops_first_space = self._spell("▁a").startswith(b" ") and not self._join(["▁a"]).startswith(" ")

    def __missing__(self, token: int) -> bytes:
        piece = self._tokenizer.id_to_token(token) if 0 <= token <= _MAX_ID else None
        if piece is None:
            return b""
        spelled = self[token] = b"" if token in self._hidden else self._spell(piece)
        return spelled

    def _spell(self, piece: str) -> bytes:
        if self._byte_level:
            try:
                return bytes(_BYTE_OF_LETTER[letter] for letter in piece)
            except KeyError:  # an added token, which is stored as plain text
                return piece.encode()
        if self._byte_fallback and (byte := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        # After a word, so that the decoder does not treat the piece as the start of a text.
        return self._join(["a", piece]).removeprefix("a").encode()
