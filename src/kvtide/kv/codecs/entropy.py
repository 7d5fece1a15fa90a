"""Small integers in few bytes, by Zstandard's Huffman coder, which decodes about a byte a nanosecond."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import zstandard
from numpy.typing import NDArray

Octets = NDArray[np.uint8]
Integers = NDArray[np.int16]

MAX_INTEGER = 2**15 - 1
_ZERO, _SMALL_ZERO, _ESCAPE = 8, 2, 0  # as codes of 4 bits, of 2 bits, and of either
_FOURS = (np.arange(256)[:, None] >> np.arange(0, 8, 2) & 3).astype(np.uint8).view(np.uint32)[:, 0]  # a byte's codes


def compress(parts: Sequence[NDArray[Any]]) -> bytes:
    """One frame of the parts end to end, in which each gets a Huffman table of its own."""
    # These numbers repeat only by chance, and such a match costs more than it saves: look for as few as possible.
    search = zstandard.ZstdCompressionParameters(strategy=zstandard.STRATEGY_FAST, min_match=7, hash_log=6)
    stream = zstandard.ZstdCompressor(compression_params=search).compressobj(sum(part.nbytes for part in parts))
    pieces = [stream.compress(part.tobytes()) + stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK) for part in parts]
    return b"".join([*pieces, stream.flush()])


def decompress(frame: memoryview, least: int, most: int) -> Octets:
    """Raises ValueError, before allocating anything, unless the frame holds from `least` to `most` bytes."""
    try:
        if not least <= zstandard.frame_content_size(frame) <= most:
            raise ValueError("the frame claims a wrong size")
        return np.frombuffer(zstandard.ZstdDecompressor().decompress(frame, allow_extra_data=False), np.uint8)
    except zstandard.ZstdError as error:
        raise ValueError(str(error)) from None


def max_frame_bytes(content_bytes: int) -> int:
    return content_bytes + content_bytes // 128 + 512


def pair(nibbles: Octets) -> Octets:
    """Two to a byte, the first in the low half. Coded one by one, none could take less than a bit."""
    both: NDArray[np.uint16]
    both = np.append(nibbles, np.uint8(0)).view("<u2") if nibbles.size % 2 else nibbles.reshape(-1).view("<u2")
    return (both | both >> 4).astype(np.uint8)


def unpair(pairs: Octets) -> Octets:
    both = pairs.astype("<u2")
    both |= both << 4
    both &= 0x0F0F
    return both.view(np.uint8)


def planes(numbers: NDArray[Any]) -> list[Octets]:
    """The low and the high bytes of 16-bit numbers, which compress better apart."""
    return list(np.ascontiguousarray(numbers).reshape(-1).view(np.uint8).reshape(-1, 2).T)


def from_planes(data: Octets) -> Integers:
    low, high = data.reshape(2, -1)
    return high.astype(np.int16) << 8 | low


def split_integers(integers: Integers, cuts: Sequence[int] = (), num_small: int = 0) -> list[Octets]:
    """Parts for `compress`: a nibble for each, cut at these places, and then those beyond ±7 in full.

    The last `num_small`, a multiple of 4, get two bits, and follow in full beyond ±1. Most of them should be zero.
    """
    integers = integers.reshape(-1)
    wide, small = np.split(integers, [len(integers) - num_small])
    is_large = np.concatenate([np.abs(wide) >= _ZERO, np.abs(small) >= _SMALL_ZERO])
    codes = np.concatenate([wide + _ZERO, small + _SMALL_ZERO]).astype(np.uint8)
    codes[is_large] = _ESCAPE
    large = integers[is_large]
    zigzag = large << 1 ^ large >> 15  # the sign goes last
    nibbles = pair(codes[: len(wide)])
    low, high = codes[len(wide) :].reshape(-1, 2).T
    packed = np.concatenate([nibbles, pair(low | high << np.uint8(2))])
    places = [cut // 2 if cut < len(wide) else len(nibbles) + (cut - len(wide)) // 4 for cut in cuts]
    return [*np.split(packed, places), *planes(zigzag)]


def join_integers(data: Octets, count: int, num_small: int = 0) -> Integers:
    """Undoes `split_integers`. Raises ValueError unless `data` holds just `count` of them."""
    num_wide = count - num_small
    num_pairs = -(-num_wide // 2)
    pairs, fours, rest = np.split(data, [num_pairs, num_pairs + num_small // 4])
    codes = np.concatenate([unpair(pairs)[:num_wide], _FOURS.take(fours).view(np.uint8)])
    places = np.flatnonzero(codes == _ESCAPE)
    if len(codes) != count or len(rest) != 2 * len(places):
        raise ValueError("the integers have a wrong size")
    integers = codes.astype(np.int16)
    integers[:num_wide] -= _ZERO
    integers[num_wide:] -= _SMALL_ZERO
    large = from_planes(rest)
    integers[places] = (large >> 1 & MAX_INTEGER) ^ -(large & 1)
    return integers


def max_integer_bytes(count: int) -> int:
    return -(-count // 2) + 2 * count
