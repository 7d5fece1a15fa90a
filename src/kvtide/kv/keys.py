"""A block's key names its tokens, every token before them, and the namespace they were computed in."""

import hashlib
import json
from array import array
from collections.abc import Sequence

KEY_BYTES = 16
KEY_VERSION = "1"  # raise it whenever the same model and tokens come to mean other bytes in a block


def root_key(*namespace: str) -> bytes:
    # JSON keeps ("ab", "c") apart from ("a", "bc").
    return _digest(json.dumps([KEY_VERSION, *namespace]).encode(), person=b"root")


def block_key(parent: bytes, tokens: Sequence[int]) -> bytes:
    return _digest(parent + array("i", tokens).tobytes())


def derived_key(key: bytes, detail: bytes) -> bytes:
    """For what else follows from a key than the next block of tokens."""
    return _digest(bytes([len(key)]) + key + detail, person=b"derived")


def part_key(key: bytes, part: int) -> bytes:
    """For another part of the cache than the first group, at the same tokens. Doing it twice gives the key back."""
    return (int.from_bytes(key) ^ part).to_bytes(KEY_BYTES)


def encoded_key(key: bytes, codec: str) -> bytes:
    """The key in a tier. Each codec has its own, so a lossy record can never pass for an exact one."""
    return _digest(key + codec.encode(), person=b"codec")


def inexact(key: bytes) -> bytes:
    """The key in the pool of a block that went through a lossy codec, or was computed after one that did."""
    return key + b"~"


def is_inexact(key: bytes | None) -> bool:
    return key is not None and len(key) > KEY_BYTES


def _digest(data: bytes, person: bytes = b"") -> bytes:
    return hashlib.blake2b(data, digest_size=KEY_BYTES, person=person).digest()
