"""A block's key names its tokens, every token before them, and the namespace they were computed in."""

import hashlib
import json
from array import array
from collections.abc import Sequence

KEY_BYTES = 16


def root_key(*namespace: str) -> bytes:
    # JSON keeps ("ab", "c") apart from ("a", "bc").
    return hashlib.blake2b(json.dumps(namespace).encode(), digest_size=KEY_BYTES, person=b"root").digest()


def block_key(parent: bytes, tokens: Sequence[int]) -> bytes:
    return hashlib.blake2b(parent + array("i", tokens).tobytes(), digest_size=KEY_BYTES).digest()
