"""Chooses tokens without sorting. A program takes one draw through all its logits, so no sum depends on the batch."""

# Triton gives annotations a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="assignment"

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvtide.backends.torch.operands import PLACED_DRAW, Draws, power_of_two

FIELDS = tl.constexpr(PLACED_DRAW.itemsize // 4)
FORCED, NUM_LOGPROBS, NUM_EDITS, TOP_K, TOP_P, MIN_P, TEMPERATURE, UNIFORM, FIRST_EDIT, MASK = (
    tl.constexpr(index) for index in range(1, FIELDS.value)
)
CUTS = tl.constexpr(8)  # that one pass over the logits tries
EVEN_PASSES = tl.constexpr(7)  # later ones divide the bit patterns and not the range, which bounds their number
FAINTEST = tl.constexpr(46.0)  # tokens that are this many halvings below the likeliest add nothing to a float32 sum
STAGES = tl.constexpr(3)
SPAN = tl.constexpr(512)  # of a step's tokens, in a program
LARGEST = tl.constexpr(torch.finfo(torch.float32).max)
NO_RANK = tl.constexpr(-(2**63) + 1)
LOG2_E = tl.constexpr(1.4426950408889634)
# Eight logits for each thread, whose sums for all cuts are half of its registers.
_TILE, _WARPS = 4096, 16


def sample(logits: Tensor, draws: Draws) -> tuple[Tensor, Tensor | None]:
    (count, vocabulary), width = logits.shape, 1 + max(0, draws.num_top)
    tile = min(_TILE, power_of_two(vocabulary))
    shape = vocabulary, tile, power_of_two(triton.cdiv(vocabulary, tile))
    tokens, edited, logprobs = draws.records.new_empty((count, width)), logits, None
    if len(draws.edits) or len(draws.masks):
        edited = torch.empty_like(logits)
        _edit[(count,)](logits, edited, draws.records, draws.edits, draws.masks, vocabulary, tile, num_warps=_WARPS)
    _draw[(count,)](edited, draws.records, tokens, width, *shape, num_warps=_WARPS)
    if draws.num_top >= 0:
        logprobs = logits.new_empty((count, width))
        _report[(count,)](logits, draws.records, tokens, logprobs, width, *shape, num_warps=_WARPS)
    return tokens, logprobs


def take_drawn(tokens: Tensor, draws: Tensor, drawn: Tensor) -> None:
    _take_drawn[(triton.cdiv(len(draws), SPAN.value),)](tokens, draws, len(draws), drawn, drawn.stride(0))


@triton.jit(do_not_specialize=["count", "width"])
def _take_drawn(tokens, draws, count, drawn, width):
    places = tl.program_id(0) * SPAN + tl.arange(0, SPAN)
    own = tl.load(draws + places, mask=places < count, other=-1)
    tl.store(tokens + places, tl.load(drawn + own * width, mask=own >= 0), mask=own >= 0)


@triton.jit
def _float_at(address):
    return tl.load(address).to(tl.float32, bitcast=True)


@triton.jit
def _load(row, tokens, VOCABULARY: tl.constexpr):
    return tl.load(row + tokens, mask=tokens < VOCABULARY, other=-float("inf"))


@triton.jit
def _flip(bits):
    """Between a float's bits and an integer that sorts as it does."""
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


@triton.jit
def _ordinal(x):
    return _flip(x.to(tl.int32, bitcast=True)).to(tl.int64)


@triton.jit
def _float_of(ordinal):
    return _flip(ordinal.to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _rank(logits, tokens, VOCABULARY: tl.constexpr):
    """Higher for a likelier token, and for the lower of two equal ones. NaN counts as a ban."""
    logits = tl.where(logits == 0, 0.0, tl.where(logits > -float("inf"), logits, -float("inf")))
    return tl.where(tokens < VOCABULARY, (_ordinal(logits) << 32) + (0x7FFFFFFF - tokens), NO_RANK)


@triton.jit
def _unrank(rank):
    return _float_of(rank >> 32), 0x7FFFFFFF - (rank & 0x7FFFFFFF).to(tl.int32)


@triton.jit
def _survey(row, VOCABULARY: tl.constexpr, TILE: tl.constexpr):
    """The best rank in each lane of the tiles, and the least logit that is not banned."""
    lanes = tl.arange(0, TILE)
    best, starts = tl.full([TILE], -float("inf"), tl.float32), tl.full([TILE], 0, tl.int32)
    least = tl.full([TILE], LARGEST, tl.float32)
    for start in tl.range(0, VOCABULARY, TILE, num_stages=STAGES):
        logits = _load(row, start + lanes, VOCABULARY)
        starts = tl.where(logits > best, start, starts)
        best = tl.where(logits > best, logits, best)
        least = tl.where((logits < least) & (logits >= -LARGEST), logits, least)
    return _rank(best, starts + lanes, VOCABULARY), tl.min(least)


@triton.jit
def _find_cut(row, low, peak, scale, share, count, VOCABULARY: tl.constexpr, TILE: tl.constexpr):
    """A cut that keeps the fewest of the likeliest tokens, ties included, that weigh enough.

    Enough is `count`, plus a `share` of all from `low` up. With a `scale` of 0, each token weighs 1.
    The cut is at least `low` and less than `high`, and each pass narrows that range.
    """
    lanes, zeros = tl.arange(0, TILE), tl.full([TILE], 0, tl.float32)
    high, at_high = _float_of(_ordinal(peak) + 1), tl.zeros([], tl.float32)
    needed, num_passes, is_open = count, 0, low < peak
    while is_open:
        top, span = tl.minimum(high, peak), _ordinal(high) - _ordinal(low)
        cuts, sums = (low,), (zeros,)
        for nth in tl.static_range(1, CUTS):
            even = tl.minimum(tl.maximum(low * (1 - nth / CUTS) + top * (nth / CUTS), low), top)
            cut = tl.where(num_passes < EVEN_PASSES, even, _float_of(_ordinal(low) + span * nth // CUTS))
            cuts, sums = cuts + (cut,), sums + (zeros,)  # noqa: RUF005 (Triton does not unpack)
        for start in tl.range(0, VOCABULARY, TILE, num_stages=STAGES):
            logits = _load(row, start + lanes, VOCABULARY)
            weights, added = tl.exp2(tl.maximum(logits - peak, -LARGEST) * scale), ()
            for nth in tl.static_range(CUTS):
                added += (tl.where(logits >= cuts[nth], sums[nth] + weights, sums[nth]),)
            sums = added
        at_low = tl.sum(sums[0])
        if num_passes == 0:
            needed = tl.maximum(count + share * at_low, 1.0)  # the likeliest weighs 1
        for nth in tl.static_range(1, CUTS):
            cut, weight = cuts[nth], tl.sum(sums[nth])
            rises = (weight >= needed) & (_ordinal(cut) > _ordinal(low))  # as floats, 0 is no more than -0
            falls = ~(weight >= needed) & (_ordinal(cut) < _ordinal(high))
            low, at_low = tl.where(rises, cut, low), tl.where(rises, weight, at_low)
            high, at_high = tl.where(falls, cut, high), tl.where(falls, weight, at_high)
        # A token in the range weighs at least this, so it is done once the range can hold no second one.
        lightest = tl.exp2(tl.maximum(low - peak, -LARGEST) * scale)
        is_open = (at_low - at_high > 1.5 * lightest) & (at_low > needed) & (_ordinal(high) - _ordinal(low) > 1)
        num_passes += 1
    return low


@triton.jit
def _weigh(logits, cut, peak, scale, min_p):
    weights = tl.exp2((logits - peak) * scale)
    return tl.where((logits >= cut) & (weights >= min_p), weights, 0.0)


@triton.jit
def _first_past(weights, target, SIZE: tl.constexpr):
    """The first place at which the running sum exceeds the target. Rounding cannot choose one that weighs nothing."""
    places = tl.arange(0, SIZE)
    first = tl.min(tl.where((tl.cumsum(weights, 0) > target) & (weights > 0), places, SIZE))
    return tl.minimum(first, tl.max(tl.where(weights > 0, places, 0)))


@triton.jit(do_not_specialize=["width"], do_not_specialize_on_alignment=["records"])
def _draw(logits, records, tokens, width, VOCABULARY: tl.constexpr, TILE: tl.constexpr, TILES: tl.constexpr):
    draw = tl.program_id(0)
    row, record = logits + draw.to(tl.int64) * VOCABULARY, records + draw * FIELDS
    token, temperature = tl.load(record + FORCED), _float_at(record + TEMPERATURE)
    if token < 0:
        ranks, cut = _survey(row, VOCABULARY, TILE)
        peak, token = _unrank(tl.max(ranks))
        if (temperature > 0) & (tl.abs(peak) <= LARGEST):  # or all are banned, or the weights are damaged
            scale = LOG2_E / tl.maximum(temperature, 1e-37)
            top_k, top_p, min_p = tl.load(record + TOP_K), _float_at(record + TOP_P), _float_at(record + MIN_P)
            for stage in range(tl.where((top_k > 0) & (top_k < VOCABULARY), 0, 1), tl.where(top_p < 1, 2, 1)):
                by_weight = stage == 1
                cut = _find_cut(
                    row, tl.where(by_weight, tl.maximum(cut, peak - FAINTEST / scale), cut), peak,
                    tl.where(by_weight, scale, 0.0), tl.where(by_weight, top_p, 0.0),
                    tl.where(by_weight, 0, top_k).to(tl.float32), VOCABULARY, TILE,
                )  # fmt: skip
            lanes, tiles, totals = tl.arange(0, TILE), tl.arange(0, TILES), tl.full([TILES], 0, tl.float64)
            for start in tl.range(0, VOCABULARY, TILE, num_stages=STAGES):
                total = tl.sum(_weigh(_load(row, start + lanes, VOCABULARY), cut, peak, scale, min_p))
                totals = tl.where(tiles * TILE == start, total.to(tl.float64), totals)
            target = _float_at(record + UNIFORM).to(tl.float64) * tl.sum(totals)
            tile = _first_past(totals, target, TILES)
            weights = _weigh(_load(row, tile * TILE + lanes, VOCABULARY), cut, peak, scale, min_p)
            rest = target - tl.sum(tl.where(tiles < tile, totals, 0.0))
            token = tile * TILE + _first_past(weights.to(tl.float64), rest, TILE)
    tl.store(tokens + draw * width, token)


@triton.jit(do_not_specialize_on_alignment=["records", "edits", "masks"])
def _edit(logits, edited, records, edits, masks, VOCABULARY: tl.constexpr, TILE: tl.constexpr):
    draw, lanes = tl.program_id(0), tl.arange(0, TILE)
    row, own = logits + draw.to(tl.int64) * VOCABULARY, edited + draw.to(tl.int64) * VOCABULARY
    record = records + draw * FIELDS
    mask = tl.load(record + MASK)
    words = masks + mask * ((VOCABULARY + 31) // 32)
    for start in range(0, VOCABULARY, TILE):
        tokens = start + lanes
        bits = tl.load(words + tokens // 32, mask=(tokens < VOCABULARY) & (mask >= 0), other=-1) >> tokens % 32
        allowed = tl.where(bits & 1 == 1, _load(row, tokens, VOCABULARY), -float("inf"))
        tl.store(own + tokens, allowed, mask=tokens < VOCABULARY)
    tl.debug_barrier()
    first, count = tl.load(record + FIRST_EDIT), tl.load(record + NUM_EDITS)
    for start in range(0, count, TILE):
        is_live = start + lanes < count
        edit = edits + (first + tl.minimum(start + lanes, count - 1)) * 3
        token, penalty, bias = tl.load(edit), _float_at(edit + 1), _float_at(edit + 2)
        old = tl.load(own + token, mask=is_live, other=0.0)
        new = tl.where(old > 0, tl.div_rn(old, penalty), old * penalty) + bias
        # A ban holds even where an extreme penalty has overflowed, and no logit may become +inf.
        new = tl.where(bias == -float("inf"), bias, tl.where(new > LARGEST, LARGEST, new))
        tl.store(own + token, new, mask=is_live)


@triton.jit(do_not_specialize=["width"], do_not_specialize_on_alignment=["records"])
def _report(
    logits, records, tokens, logprobs, width, VOCABULARY: tl.constexpr, TILE: tl.constexpr, TILES: tl.constexpr
):
    draw, lanes = tl.program_id(0), tl.arange(0, TILE)
    row, num_top = logits + draw.to(tl.int64) * VOCABULARY, tl.load(records + draw * FIELDS + NUM_LOGPROBS)
    tokens, logprobs, num_top = tokens + draw * width, logprobs + draw * width, tl.minimum(num_top, VOCABULARY)
    for unasked in range(num_top + 1, width):
        tl.store(tokens + unasked, 0, mask=unasked > 0)
        tl.store(logprobs + unasked, 0.0)
    if num_top < 0:
        return
    ranks = _survey(row, VOCABULARY, TILE)[0]
    peak, sums = _unrank(tl.max(ranks))[0], tl.full([TILE], 0, tl.float32)
    for start in tl.range(0, VOCABULARY, TILE, num_stages=STAGES):
        sums += tl.exp(_load(row, start + lanes, VOCABULARY) - peak)
    log_total = tl.log(tl.sum(sums))
    tl.store(logprobs, tl.load(row + tl.load(tokens)) - peak - log_total)
    # The best of all lanes is the next likeliest, and only its own lane is read again.
    for place in range(1, num_top + 1):
        best = tl.max(ranks)
        logit, token = _unrank(best)
        tl.store(tokens + place, token)
        tl.store(logprobs + place, logit - peak - log_total)
        others = token % TILE + tl.arange(0, TILES) * TILE
        behind = _rank(_load(row, others, VOCABULARY), others, VOCABULARY)
        ranks = tl.where(ranks == best, tl.max(tl.where(behind < best, behind, NO_RANK)), ranks)
