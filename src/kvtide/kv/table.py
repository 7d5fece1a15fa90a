import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import NamedTuple, Self

from kvtide.contract import sketches
from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.kv.keys import block_key, derived_key
from kvtide.support.errors import InvalidRequestError


@dataclass(frozen=True, kw_only=True)
class CacheOptions:
    """What one request asks of the cache."""

    exact: bool = False  # refuse blocks that were stored lossily, and skip no page
    store: bool = True  # let the tiers keep its blocks
    retention: str | None = None  # a policy that drops rows, or "none"; None leaves it to the operator
    budget: int | None = None  # the most rows a head keeps, on average; likewise
    read_budget: int | None = None  # the most rows a head reads for a generated token, on average, or 0; likewise

    def __post_init__(self) -> None:
        for name, is_valid, kind in (
            ("exact", isinstance(self.exact, bool), "true or false"),
            ("store", isinstance(self.store, bool), "true or false"),
            ("retention", isinstance(self.retention, str | None), "a policy's name"),
            ("budget", _is_optional_integer(self.budget), "an integer"),
            ("read_budget", _is_optional_integer(self.read_budget), "an integer"),
        ):
            if not is_valid:
                raise InvalidRequestError(f"kv_cache.{name} must be {kind}, not {getattr(self, name)!r}", "kv_cache")
        if self.read_budget and self.read_budget < sketches.LEAST_ROWS:
            raise InvalidRequestError(
                f"kv_cache.read_budget must be at least {sketches.LEAST_ROWS}, not {self.read_budget}: "
                f"{sketches.WHY_LEAST}; 0 reads all rows",
                "kv_cache.read_budget",
            )


def _is_optional_integer(value: object) -> bool:
    return isinstance(value, Integral | None) and not isinstance(value, bool)


class Piece(NamedTuple):
    """What one block holds, as a tier must know it."""

    key: bytes
    part: int  # as in CacheLayout
    depth: int  # the blocks of tokens before it
    parent: bytes | None  # the key of a block without which it is of no use
    is_compacted: bool = (
        False  # its sequence has dropped rows, so `depth` tells neither their heads nor their positions
    )


@dataclass(slots=True, eq=False)
class BlockTable:
    """One sequence's map from logical to physical blocks. Only BlockManager changes it; its owner appends tokens.

    tokens  |-- in full blocks, never rewritten --|-- in a block of its own --|-- not computed yet --|
                                                                         num_computed           len(tokens)
    """

    tokens: list[int]
    root: bytes
    tenant: bytes
    options: CacheOptions = field(default_factory=CacheOptions)
    salt: str = ""  # that `root` was made with
    may_announce: bool = False  # its tokens are known, and may go out in KV events
    is_warming: bool = False  # nobody waits for it: it fills the cache for requests to come
    is_first_run: bool = True  # a request's use of its blocks counts once: not for each sample, or after a preemption
    is_private: bool = False  # it neither finds blocks nor publishes them
    num_dropped: int = 0  # if not 0, its first blocks are packed, and a later token's position is its row plus this
    blocks: list[int] = field(default_factory=list)
    num_computed: int = 0  # whether here, or earlier and found again
    num_reused: int = 0  # tokens that its first run found in the pool or in a tier
    num_loaded: dict[int, int] = field(default_factory=dict)  # those of them from each level of tier
    reused_until: int = 0  # the end of the last tokens that it found instead of computing
    lossy_until: int = 0  # likewise for inexact ones; all that it computes after them is inexact too
    read_pages: int = 0  # if not 0, its read budget, which holds for the tokens from `skips_from` on
    skips_from: int = sys.maxsize  # never within its prompt
    pieces: Sequence[Piece] = ()  # if it only serves to load these, which form no chain
    _keys: list[bytes] = field(default_factory=list)

    @classmethod
    def for_warming(cls, tenant: bytes, keys: list[bytes]) -> Self:
        """A table that can be loaded but never computed: its tokens are not known."""
        return cls([0] * (len(keys) * BLOCK_TOKENS), b"", tenant, is_warming=True, is_first_run=False, _keys=keys)

    @classmethod
    def for_pieces(cls, tenant: bytes, pieces: Sequence[Piece]) -> Self:
        return replace(cls.for_warming(tenant, [piece.key for piece in pieces]), pieces=pieces)

    def piece(self, index: int) -> Piece:
        """Any thread may ask about a block whose key is known."""
        if self.pieces:
            return self.pieces[index]
        return Piece(self.key_at(index), 0, index, self.key_at(index - 1) if index else None, self.num_dropped > 0)

    def key_at(self, index: int) -> bytes:
        return (self._keys if index < len(self._keys) else self.keys())[index]

    def restart(self) -> None:
        """It has given back its blocks."""
        self.blocks = []
        self.num_computed = self.reused_until = self.lossy_until = 0
        self.is_first_run = False

    def fork(self) -> Self:
        """For one sample, from a table that has never been admitted."""
        return replace(self, tokens=self.tokens.copy(), blocks=[], num_loaded={}, _keys=self._keys.copy())

    @property
    def wasted_slots(self) -> int:
        """The room in its blocks that no known token has a use for, in tokens."""
        return max(0, len(self.blocks) * BLOCK_TOKENS - len(self.tokens))

    @property
    def num_common_blocks(self) -> int:
        """The most that any prompt can have in common with it. Later ones hold rows that skipped pages."""
        return self.skips_from // BLOCK_TOKENS

    def name_packed_blocks(self, keys: list[bytes]) -> None:
        """The keys of the blocks that follow are chained to these."""
        self._keys, self.is_private = keys.copy(), False

    def keys(self) -> list[bytes]:
        """The key of each block that the tokens fill.

        The chain forks where pages are first skipped. Only a sequence that skips the same ones can follow it there, as
        this one does after a preemption.
        """
        keys = self._keys
        for start in range(len(keys) * BLOCK_TOKENS, len(self.tokens) - BLOCK_TOKENS + 1, BLOCK_TOKENS):
            parent = keys[-1] if keys else self.root
            if start <= self.skips_from < start + BLOCK_TOKENS:
                detail = b"read budget %d %d %d" % (sketches.VERSION, self.read_pages, self.skips_from)
                parent = derived_key(parent, detail)
            keys.append(block_key(parent, self.tokens[start : start + BLOCK_TOKENS]))
        return keys
