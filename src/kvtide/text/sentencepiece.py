"""SentencePiece's BPE, in the terms of the tokenizers library."""

from collections.abc import Iterable, Mapping
from itertools import repeat
from operator import itemgetter

import numpy as np
import tokenizers
from tokenizers import decoders, pre_tokenizers

SPACE = "▁"
PREPEND_SCHEMES = ("first", "always", "never")  # a space goes before the text, also after each added token, or nowhere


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
    texts, places = np.array(pieces, object), dict(zip(pieces, range(len(pieces)), strict=True))
    lengths = np.fromiter(map(len, pieces), np.int32, len(pieces))
    found = [np.empty((3, 0), np.int32)]
    for cut in np.unique(lengths).tolist():  # all pieces at once for each, which keeps the loops out of Python
        whole = np.flatnonzero(lengths > cut)
        left = _find(places, texts[whole], slice(cut))
        whole, left = whole[left >= 0], left[left >= 0]
        right = _find(places, texts[whole], slice(cut, None))
        found.append(np.array([whole, left, right], np.int32)[:, right >= 0])
    whole, left, right = np.concatenate(found, axis=1)
    order = np.lexsort((whole, -lengths[right], -lengths[left], -scores[whole]))
    return list(zip(texts[left[order]], texts[right[order]], strict=True))


def _find(places: Mapping[str, int], texts: Iterable[str], part: slice) -> np.ndarray:
    return np.fromiter(map(places.get, map(itemgetter(part), texts), repeat(-1)), np.int32)
