"""SentencePiece's BPE, in the terms of the tokenizers library."""

import numpy as np
import tokenizers
from tokenizers import decoders, pre_tokenizers

SPACE = "▁"
PREPEND_SCHEMES = ("first", "always", "never")  # a space goes before the text, also after each added token, or nowhere
_LONGEST_PIECE = 512  # that SentencePiece can learn


def mark_words(tokenizer: tokenizers.Tokenizer, prepend_scheme: str) -> None:
    stages = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if prepend_scheme != "never":
        stages.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=prepend_scheme, split=False)
    tokenizer.decoder = decoders.Sequence(stages)


def derive_merges(pieces: list[str], scores: np.ndarray) -> list[tuple[str, str]]:
    """SentencePiece joins any two neighbours that make a piece, the best score first. So each such cut is a merge.

    Among equal scores the longer halves go first, as in transformers: a run of spaces then grows from its left.
    """
    lengths = np.fromiter(map(len, pieces), np.int32, len(pieces))
    letters = np.frombuffer("".join(pieces).encode("utf-32-le"), np.int32)
    owner = np.repeat(np.arange(len(pieces), dtype=np.int32), lengths)
    ends = np.cumsum(lengths)
    up_to = _match_pieces(letters, ends - lengths, lengths, step=1)
    from_on = _match_pieces(letters, ends - 1, lengths, step=-1)
    cuts = np.flatnonzero((up_to[:-1] >= 0) & (from_on[1:] >= 0) & (owner[:-1] == owner[1:]))
    whole, left, right = owner[cuts], up_to[cuts], from_on[cuts + 1]
    order = np.lexsort((-lengths[right], -lengths[left], -scores[whole]))
    texts = np.array(pieces, object)
    return list(zip(texts[left[order]], texts[right[order]], strict=True))


def _match_pieces(letters: np.ndarray, starts: np.ndarray, lengths: np.ndarray, step: int) -> np.ndarray:
    """For each letter, the piece that has been spelled on reaching it from its own piece's start, or else -1.

    All pieces walk down a trie together, a level at a time. Looking up each slice in a dict is several times slower.
    """
    matches = np.full(len(letters), -1, np.int32)
    walking, nodes = np.arange(len(starts)), np.zeros(len(starts), np.int64)
    for depth in range(min(lengths.max(initial=0), _LONGEST_PIECE)):
        places = starts[walking] + step * depth
        level, nodes = np.unique(nodes << 32 | letters[places], return_inverse=True)
        done = lengths[walking] == depth + 1
        piece_at = np.full(len(level), -1, np.int32)
        piece_at[nodes[done]] = walking[done]
        matches[places] = piece_at[nodes]
        walking, nodes = walking[~done], nodes[~done]
    return matches
