"""How a product is cut into tiles. The choice changes its speed, and no bit of its result."""

from typing import NamedTuple

import torch

from kvtide.backends.torch.operands import HOPPER_SHARED_BYTES, ExpertWeights
from kvtide.backends.torch.weights.packed import STEP_BITS, Matrix, Packed
from kvtide.models.layers import ExpertsSpec

LEAST_SHARED_BYTES = 99 * 1024  # that a program may have on any card from Ampere on
TOKEN_COUNTS = (16, 32, 64, 128, 256, 512, 1024, 2048)  # a product takes the tile of the first that holds its tokens


class Tile(NamedTuple):
    tokens: int
    rows: int  # of the matrix
    depth: int  # columns that are loaded at a time
    warps: int
    stages: int  # loads that are under way or in use, each with its own shared memory
    uses_tma: bool = False  # Hopper's tensor memory accelerator loads, unless an operand is not aligned


_DENSE = (  # these fit any card
    Tile(16, 32, 256, 4, 4),
    Tile(16, 64, 128, 4, 4),
    Tile(32, 32, 128, 4, 6),
    Tile(64, 32, 128, 4, 4),
    Tile(64, 64, 64, 4, 4),
    Tile(64, 128, 64, 4, 4),
    Tile(128, 128, 64, 8, 3),
    Tile(128, 256, 32, 8, 4),
)
_PACKED = (Tile(16, 64, STEP_BITS, 4, 3), Tile(64, 64, STEP_BITS, 8, 3))
_PACKED_FIVE_BITS = (_PACKED[0], Tile(64, 32, STEP_BITS, 8, 3))  # which take the most registers to unpack
# Hopper's tensor cores read their operands from shared memory, which leaves the registers to the sums.
_DENSE_HOPPER = (
    Tile(16, 32, 256, 4, 5),
    Tile(16, 32, 128, 4, 8),
    Tile(16, 64, 128, 4, 4),
    Tile(16, 64, 256, 4, 4),
    Tile(32, 32, 256, 4, 5),
    Tile(64, 32, 256, 4, 4),
    Tile(64, 64, 128, 4, 5),
    Tile(64, 128, 64, 4, 4),
    Tile(64, 128, 128, 4, 4, True),
    Tile(128, 64, 128, 4, 4, True),
    Tile(128, 128, 64, 8, 6, True),
    Tile(128, 128, 64, 4, 3, True),
    Tile(128, 256, 64, 8, 4, True),
    Tile(128, 256, 64, 8, 4),
)
_PACKED_HOPPER = (
    Tile(16, 64, STEP_BITS, 4, 3),
    Tile(16, 128, STEP_BITS, 4, 3),
    Tile(64, 64, STEP_BITS, 4, 3),
    Tile(128, 128, STEP_BITS, 8, 3),
)
# Without tensor cores, float32 has no registers for more.
_DENSE_FLOAT32 = (Tile(16, 64, 64, 4, 3), Tile(64, 64, 32, 4, 3))
_PACKED_FLOAT32 = (Tile(16, 64, STEP_BITS, 4, 1),)


class Product(NamedTuple):
    """All that the best tile depends on."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    bits: tuple[int, ...]  # of each run's codes, if any weights are packed; 0 for floats among them
    tokens: int  # one of TOKEN_COUNTS
    top_k: int  # of the stacked matrices that each token chooses, if they are experts; otherwise 0

    @classmethod
    def of(cls, weights: Matrix | ExpertWeights, num_tokens: int, experts: ExpertsSpec | None = None) -> "Product":
        """Both products of experts take one tile, which must suit both."""
        matrices = weights[:2] if isinstance(weights, ExpertWeights) else (weights,)
        matrix, bits = matrices[0], list[int]()
        if any(isinstance(each, Packed) for each in matrices):
            for each in matrices:
                bits += [run.scheme.bits for run in each.runs] if isinstance(each, Packed) else [0]
        tokens = min(max(1 << (num_tokens - 1).bit_length(), TOKEN_COUNTS[0]), TOKEN_COUNTS[-1])
        return cls(tuple(matrix.shape), matrix.dtype, tuple(bits), tokens, experts.top_k if experts else 0)

    @property
    def is_aligned(self) -> bool:
        """Not so the head of some vocabularies."""
        return self.shape[-2] % 16 == 0


class Tiles:
    """Those of one card. A product that has not been tuned gets the first of its candidates."""

    def __init__(self, shared_bytes: int = LEAST_SHARED_BYTES, multiprocessors: int = 128) -> None:
        self.shared_bytes, self.multiprocessors = shared_bytes, multiprocessors
        self.chosen: dict[Product, Tile] = {}

    def pick(self, weights: Matrix | ExpertWeights, num_tokens: int, experts: ExpertsSpec | None = None) -> Tile:
        product = Product.of(weights, num_tokens, experts)
        if product not in self.chosen:
            self.chosen[product] = self.candidates(product)[0]
        return self.chosen[product]

    def candidates(self, product: Product) -> list[Tile]:
        """By what the busiest multiprocessor would load, least first."""
        count, num_rows, _ = (1, *product.shape)[-3:]
        tokens = max(TOKEN_COUNTS[0], product.tokens * product.top_k // count) if product.top_k else product.tokens

        def loads(tile: Tile) -> int:
            spare = tile.tokens // 2 if product.top_k else 0  # an expert's last tile is half empty on average
            programs = count * -(-(tokens + spare) // tile.tokens) * -(-num_rows // tile.rows)
            return -(-programs // self.multiprocessors) * (tile.tokens + tile.rows)

        fitting = (tile for tile in self._fitting(product) if tile.tokens <= tokens and not _spills(tile, product))
        return sorted(fitting, key=loads)

    def _fitting(self, product: Product) -> tuple[Tile, ...]:
        if product.dtype == torch.float32:
            return _PACKED_FLOAT32 if product.bits else _DENSE_FLOAT32
        if self.shared_bytes < HOPPER_SHARED_BYTES or 0 in product.bits or (product.bits and not product.is_aligned):
            return _DENSE if not product.bits else _PACKED_FIVE_BITS if 5 in product.bits else _PACKED
        if product.bits:
            has_two_planes = any(bits.bit_count() == 2 for bits in product.bits)  # which take more registers
            return _PACKED_HOPPER[:-1] if has_two_planes else _PACKED_HOPPER
        if len(product.shape) == 3:  # no descriptor can gather an expert's tokens
            return tuple(dict.fromkeys(tile._replace(uses_tma=False) for tile in _DENSE_HOPPER))
        return _DENSE_HOPPER


def _spills(tile: Tile, product: Product) -> bool:
    """Sums share the registers with addresses. Unaligned rows take one for each result, and experts for each token."""
    sums = tile.tokens * tile.rows
    if not product.is_aligned:
        return sums > (64 * 64 if tile.warps == 4 else 128 * 128)
    return bool(product.top_k) and tile.warps == 4 and sums > 64 * 128
