"""What the entropy-coded codecs share: the payload's frame, and the rows that are kept exact.

A payload is 32 bits that mark the exact rows, and a Zstandard frame of the codec's body and then those rows.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from kvtide.contract.layout import BLOCK_TOKENS, FIRST_ROWS, BlockLayout
from kvtide.contract.step import Floats
from kvtide.kv.codecs import entropy
from kvtide.kv.codecs.base import Block
from kvtide.kv.codecs.channels import Channels
from kvtide.kv.codecs.entropy import Octets
from kvtide.kv.codecs.halves import Bits, sides

Marks = NDArray[np.bool_]
Body = TypeVar("Body")

_MARK_BYTES = BLOCK_TOKENS // 8


class FramedCodec(ABC, Generic[Body]):
    name: str
    is_lossless = False
    min_batch = 1

    def __init__(self, layout: BlockLayout, frequencies: Floats, identity: str, max_body_bytes: int) -> None:
        self.identity = identity
        self.max_payload_bytes = _MARK_BYTES + entropy.max_frame_bytes(max_body_bytes + layout.block_bytes)
        self._layout = layout
        self._frequencies = frequencies
        self._max_body_bytes = max_body_bytes
        self._num_pages = layout.num_layers * layout.num_kv_heads
        self._shape = (self._num_pages, 2, layout.head_dim)  # of a token's numbers

    def encode(self, blocks: Sequence[Block], indices: Sequence[int]) -> list[memoryview]:
        if not blocks:
            return []
        bits = np.stack(blocks).view(np.int16).reshape(len(blocks), self._num_pages, 2, -1)
        is_exact = np.zeros((len(blocks), BLOCK_TOKENS), np.bool_)
        is_exact[np.equal(indices, 0), :FIRST_ROWS] = True  # they draw much of all attention, and look like no others
        payloads, channels = [], Channels(self._frequencies, indices)
        for block, body, marks in zip(bits, self._encode(bits, channels, is_exact), is_exact, strict=True):
            rows = np.stack([side[:, marks].swapaxes(0, 1) for side in sides(block)])
            frame = entropy.compress([*body, *entropy.planes(rows)])
            payloads.append(memoryview(np.packbits(marks).tobytes() + frame))
        return payloads

    def decode(self, payloads: Sequence[memoryview], indices: Sequence[int]) -> list[Block | None]:
        blocks: list[Block | None] = [None] * len(payloads)
        if opened := {at: parts for at, payload in enumerate(payloads) if (parts := self._open(payload))}:
            bits = np.empty((len(opened), self._num_pages, 2, BLOCK_TOKENS * self._layout.head_dim), np.int16)
            channels = Channels(self._frequencies, [indices[at] for at in opened])
            self._restore([body for body, _, _ in opened.values()], channels, bits)
            for block, (at, (_, marks, rows)) in zip(bits, opened.items(), strict=True):
                for side, exact in zip(sides(block), rows, strict=True):
                    side[:, marks] = exact.swapaxes(0, 1)
                blocks[at] = block.view(np.float16).reshape(self._layout.shape)
        return blocks

    def _open(self, payload: memoryview) -> tuple[Body, Marks, Bits] | None:
        marks = np.unpackbits(np.frombuffer(payload[:_MARK_BYTES], np.uint8)).view(np.bool_)
        num_rows = int(marks.sum())
        row_bytes = num_rows * self._layout.block_bytes // BLOCK_TOKENS
        try:
            data = entropy.decompress(payload[_MARK_BYTES:], row_bytes, row_bytes + self._max_body_bytes)
            body = self._parse(data[: len(data) - row_bytes])
        except ValueError:
            return None
        rows = entropy.from_planes(data[len(data) - row_bytes :])
        return body, marks, rows.reshape(2, num_rows, self._num_pages, self._layout.head_dim)

    @abstractmethod
    def _encode(self, bits: Bits, channels: Channels, is_exact: Marks) -> list[list[Octets]]:
        """Each block's body, in parts that differ in their statistics. It may mark more rows in `is_exact`."""

    @abstractmethod
    def _parse(self, data: Octets) -> Body:
        """Raises ValueError unless `_restore` can take the result."""

    @abstractmethod
    def _restore(self, bodies: list[Body], channels: Channels, bits: Bits) -> None: ...


def by_block(numbers: Floats, is_exact: Marks) -> Floats:
    """[blocks, pages, 2, head_dim, BLOCK_TOKENS] of channels. Exact rows repeat the last, to widen no range."""
    runs = np.moveaxis(numbers.reshape(*numbers.shape[:3], -1, BLOCK_TOKENS), 3, 0)
    for block, row in np.argwhere(is_exact):
        runs[block, ..., row] = runs[block, ..., -1]
    return runs
