"""Recurrent layers, which have one state for the whole prefix."""

from collections.abc import Mapping

from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.kv.groups.bounded import Lender
from kvtide.kv.pool import BlockKind


class StateBlocks:
    """The state after a sequence's computed tokens is in a saved copy if there is one for that place, or else live.

    A step writes the copies at the boundaries that it passes, so they are never copied and never change. The latest is
    held in case the sequence ends or is preempted before the next.
    """

    def __init__(self, parts: range, lender: Lender) -> None:
        self._parts, self._lender = parts, lender
        self._live: list[int] = []
        self._saved: dict[int, list[int]] = {}  # by position, in order; those beyond the computed tokens are planned
        self._published: set[int] = set()
        self._num_computed = 0

    @property
    def held(self) -> list[int]:
        return self._live + [block for blocks in self._saved.values() for block in blocks]

    def blocks_to_start(self, boundary: int, num_tokens: int) -> int:
        return len(self._parts)

    def start(self, boundary: int, num_tokens: int) -> None:
        self._live = self._lender.take(len(self._parts), BlockKind.state)
        self._num_computed = boundary * BLOCK_TOKENS

    def resume(self, boundary: int, snapshot: Mapping[tuple[int, int], int]) -> None:
        if boundary:
            self._saved[boundary * BLOCK_TOKENS] = [snapshot[part, boundary - 1] for part in self._parts]
            self._published.add(boundary * BLOCK_TOKENS)

    def plan(self, boundary: int, spare: int) -> None:
        """Have the next step save the state at a boundary, if that leaves `spare` blocks free."""
        if self._lender.num_free < len(self._parts) + spare:
            self._drop([position for position in self._saved if position < self._num_computed])
        if self._lender.num_free >= len(self._parts) + spare:
            self._saved[boundary * BLOCK_TOKENS] = self._lender.take(len(self._parts), BlockKind.snapshot)

    def source(self, position: int) -> list[int] | None:
        """For a step that starts here."""
        return self._saved.get(position, self._live) if position else None

    def targets(self, start: int, stop: int) -> dict[int, list[int]]:
        """For a step that computes these known tokens, by the position that follows each."""
        return {stop: self._live} | {at: blocks for at, blocks in self._saved.items() if start < at <= stop}

    def advance(self, num_computed: int, num_tokens: int) -> None:
        self._num_computed = num_computed

    def keep(self, boundary: int) -> bool:
        position = boundary * BLOCK_TOKENS
        if (blocks := self._saved.get(position)) and position not in self._published:
            pairs = zip(self._parts, blocks, strict=True)
            self._saved[position] = [self._lender.publish(part, boundary - 1, block) for part, block in pairs]
            self._published.add(position)
        return bool(blocks)

    def trim(self) -> None:
        if len(self._saved) > 1:
            self._drop([position for position in self._saved if position <= self._num_computed][:-1])

    def release(self) -> None:
        self._drop(list(self._saved))
        self._lender.give_back(self._live)
        self._live = []

    def _drop(self, positions: list[int]) -> None:
        for position in positions:
            self._lender.give_back(self._saved.pop(position))
            self._published.discard(position)
