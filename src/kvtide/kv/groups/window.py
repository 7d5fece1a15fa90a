"""Layers that read only their last rows. Blocks behind the window are given back while the sequence runs."""

from array import array
from collections.abc import Mapping

from kvtide.contract.layout import BLOCK_TOKENS, blocks_for
from kvtide.contract.step import NO_BLOCK
from kvtide.kv.groups.bounded import Lender
from kvtide.kv.pool import BlockKind
from kvtide.kv.snapshots.layout import blocks_in_window, first_in_window


class WindowRows:
    """blocks  |-- NO_BLOCK --|-- full, and published --|-- its own --|"""

    def __init__(self, part: int, window: int, lender: Lender) -> None:
        self.part = part
        self.blocks = array("i")
        self._window, self._lender = window, lender
        self._first = self._boundary = 0

    @property
    def held(self) -> list[int]:
        return self.blocks[self._first :].tolist()

    def blocks_to_start(self, boundary: int, num_tokens: int) -> int:
        return self._least(boundary, num_tokens) - boundary

    def blocks_missing(self, num_tokens: int) -> int:
        """To have room for the next token, and for as many of the others as a window takes."""
        return max(0, self._least(self._boundary, num_tokens) - len(self.blocks))

    def start(self, boundary: int, num_tokens: int) -> None:
        self.blocks = array("i", [NO_BLOCK]) * boundary
        self._first = self._boundary = boundary
        self.extend(self.blocks_missing(num_tokens))

    def resume(self, boundary: int, snapshot: Mapping[tuple[int, int], int]) -> None:
        self._first = first_in_window(boundary, self._window)
        for index in range(self._first, boundary):
            self.blocks[index] = snapshot[self.part, index]

    def extend(self, count: int) -> None:
        if count > 0:
            self.blocks.extend(self._lender.take(count, BlockKind.window))

    def advance(self, num_computed: int, num_tokens: int) -> None:
        while self._boundary < num_computed // BLOCK_TOKENS:
            self.blocks[self._boundary] = self._lender.publish(self.part, self._boundary, self.blocks[self._boundary])
            self._boundary += 1
        while len(self.blocks) > blocks_for(num_tokens):  # of rejected drafts
            self._lender.give_back([self.blocks.pop()])

    def keep(self, boundary: int) -> bool:
        return True

    def trim(self) -> None:
        if (first := first_in_window(self._boundary, self._window)) > self._first:
            self._lender.give_back(self.blocks[self._first : first])
            self.blocks[self._first : first] = array("i", [NO_BLOCK]) * (first - self._first)
            self._first = first

    def release(self) -> None:
        self._lender.give_back(self.held)
        self.blocks, self._first = array("i"), 0

    def _least(self, boundary: int, num_tokens: int) -> int:
        return min(blocks_for(num_tokens), first_in_window(boundary, self._window) + blocks_in_window(self._window))
