"""Each kernel, in each format, against NumPy and the page formats' definition."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from numpy.testing import assert_allclose, assert_array_equal

from kvtide.backends.torch import portable
from kvtide.backends.torch.batch import make_batch, pack, pad_batch, unpack
from kvtide.backends.torch.blocks.buffer import slot_bytes
from kvtide.backends.torch.operands import Rope, Site
from kvtide.contract.layout import BLOCK_TOKENS, blocks_for
from kvtide.contract.step import NO_BLOCK, PageLists
from kvtide.models.layers import LatentSpec, RopeSpec
from tests.gpu.check.rig import FORMATS, TINY, make_heads, make_pages, make_repacking, make_step, vary

_TWO_LAYERS = vary(TINY, num_layers=2, served_positions=1)  # so that their windows do not part them
_LATENT = {"num_kv_heads": 1, "latent": LatentSpec(0, 0, 0, 0, None), "score_scale": 0.04}
SHAPES = {
    "8B": vary(_TWO_LAYERS, num_heads=4, num_kv_heads=1, head_dim=128),
    # No size here is a power of two, and quantized rows are padded from 80 channels to 96.
    "odd": vary(_TWO_LAYERS, num_heads=6, num_kv_heads=2, head_dim=80, windows=(150, 150), qk_norm=True),
    "256-wide": vary(_TWO_LAYERS, num_heads=8, num_kv_heads=2, head_dim=256, rope=RopeSpec(partial=(32, 64))),
    "512-wide": vary(_TWO_LAYERS, num_heads=8, num_kv_heads=1, head_dim=512, qk_norm=True, value_norm=True),
    "128 latent": vary(_TWO_LAYERS, num_heads=128, head_dim=288, rope=RopeSpec(partial=(32, 64)), **_LATENT),
    "odd latent": vary(_TWO_LAYERS, num_heads=3, head_dim=80, rope=RopeSpec(partial=(4, 8)), **_LATENT),
}
LAYER = 1
NUM_BLOCKS = 64


def checks(device):
    for name, config in SHAPES.items():
        for page_format in FORMATS:
            case = f"{page_format}, {name} heads"
            yield f"attention, {case}", partial(check_attention, device, config, page_format)
            if device.kernels is not portable:  # a CPU's BLAS rounds a row by its place
                yield f"attention in any batch, {case}", partial(check_any_batch, device, config, page_format)
            if name in ("8B", "odd"):
                yield f"attention's options, {case}", partial(check_options, device, config, page_format)
                yield f"the range, {case}", partial(check_range, device, config, page_format)
            yield f"row moves, {case}", partial(check_moves, device, config, page_format)
        for bits in (8, 4):
            yield f"squeezing to {bits} bits, {name} heads", partial(check_squeezing, device, config, bits)
    yield "copies to and from host memory", partial(check_copies, device)


def check_options(device, config, page_format):
    """A layer with a window but no RoPE, after one the other way round. It has all other options too."""
    first, second = vary(config, windows=(None, 150)).layers
    options = {"score_scale": 0.05, "position_scaling": (0.3, 60), "sinks": True, "value_norm": True}
    layers = first, replace(second, mixer=replace(second.mixer, rope=None, **options))
    check_attention(device, replace(config, layers=layers), page_format)


def check_attention(device, config, page_format):
    """One batch: a long context that is split, drafts, a first token, a prompt's chunk, and heads of uneven length."""
    (pages,), spec, random = make_pages(config, page_format), config.layers[LAYER].mixer, np.random.default_rng(0)
    heads, kv_heads, num_halves = (
        make_heads(config, pages, device),
        spec.num_kv_heads,
        spec.num_heads << bool(spec.latent),
    )
    lengths, computed = np.array([600, 67, 1, 75, 45]), np.array([599, 62, 0, 42, 40])
    blocks = np.split(random.permutation(NUM_BLOCKS // 2), np.cumsum([blocks_for(length) for length in lengths]))
    step = make_step([np.zeros(length) for length in lengths], computed, blocks[:5])
    block_pages = config.num_layers * kv_heads
    dealt = random.permutation(np.arange(NUM_BLOCKS // 2 * block_pages, NUM_BLOCKS * block_pages))
    row_counts = np.array([[9, 9], [530, 37]], np.int32)[:, :kv_heads]
    lists = PageLists(4, dealt[: block_pages * 17].reshape(2, kv_heads, 17).astype(np.int32), row_counts, 3)
    step.positions[-5:] += 9000
    step.row_counts[4] = 0
    step.block_tables[: (600 - (config.groups[0].window or 600)) // BLOCK_TOKENS] = NO_BLOCK
    step = step._replace(block_tables=step.block_tables[:-2], page_lists=[lists])

    pool = np.full((NUM_BLOCKS, *pages.layout.shape), np.nan, np.float16)
    owned = []  # tokens, KV head, and the addresses of its rows
    for sequence, end in enumerate(np.cumsum(step.token_counts)):
        for head in range(kv_heads):
            is_listed, count = sequence == 4, step.token_counts[sequence]
            own = lists.pages[LAYER, head] if is_listed else blocks[sequence] * block_pages + LAYER * kv_heads + head
            rows = np.arange(row_counts[LAYER, head] if is_listed else lengths[sequence])
            addresses = own[rows // BLOCK_TOKENS].astype(np.int64) * BLOCK_TOKENS + rows % BLOCK_TOKENS
            old = rows[:-count]
            positions = old * (16 if is_listed else 1)  # several anchors in a page
            keys, values = random.standard_normal((2, len(old), spec.head_dim), np.float32)
            pages.write(pool, addresses[old], LAYER * kv_heads + head, keys, values, positions)
            owned.append((slice(end - count, end), head, addresses))

    qkv = random.standard_normal((len(step.tokens), num_halves + 2 * kv_heads, spec.head_dim), np.float32)
    gains = 1 + random.random((2, spec.head_dim), np.float32) if spec.qk_norm else [None, None]
    sinks = 3 + random.standard_normal(spec.num_heads, np.float32) if spec.sinks else None
    angles = step.positions[:, None].astype(np.float32) * pages.stats.frequencies
    send = partial(_send, device)
    rope = Rope(send(np.cos(angles)), send(np.sin(angles)), *map(send, gains), config.norm_eps)
    batch = make_batch(step, [heads.tiling])
    site = Site(heads, send(pool.view(np.uint8)), 0, LAYER, spec, send(np.zeros(len(lengths), np.int32)), send(sinks))
    observed = send(np.zeros(lists.pages.size * BLOCK_TOKENS, np.float32))
    mixed = device.kernels.attend(send(qkv).flatten(1), rope, unpack(send(pack(batch)), batch), site, observed)
    mixed = mixed.cpu().numpy().reshape(len(qkv), kv_heads, -1, spec.query_dim)
    written, observed = site.pool.cpu().numpy().view(np.float16), observed.cpu().numpy().reshape(2, kv_heads, -1)

    queries, keys, values = np.split(qkv, [num_halves, num_halves + kv_heads], axis=1)
    angles, (beta, period) = angles * bool(spec.rope), spec.position_scaling or (0, 1)
    for x, gain in zip((queries[:, :: num_halves // spec.num_heads], keys), gains, strict=True):
        x[:] = _turn(x, gain, angles, config.norm_eps)
    values = _turn(values, 1, 0 * angles, config.norm_eps) if spec.value_norm else values
    queries *= (1 + beta * np.log1p(step.positions // period))[:, None, None]
    queries, expected_observed, errors = queries.reshape(mixed.shape), np.zeros_like(observed), np.zeros((2, 2))
    is_read = np.ones(spec.query_dim, bool)  # of a latent's result, no model reads the turning channels
    is_read[np.flatnonzero(np.tile(pages.stats.frequencies, 2))] = not spec.latent
    for tokens, head, addresses in owned:
        index, new = LAYER * kv_heads + head, addresses[tokens.start - tokens.stop :]
        truth = np.stack([keys[tokens, head], values[tokens, head]])
        pages.write(pool, new, index, *truth, step.positions[tokens])
        errors += [((np.stack(pages.read(each, new, index)) - truth) ** 2).sum(axis=(1, 2)) for each in (written, pool)]
        stored_keys, stored_values = pages.read(written, addresses, index)
        if spec.latent:
            stored_keys = stored_values = np.hstack([stored_keys, stored_values])
        ages = np.arange(len(addresses) - len(new), len(addresses))[:, None, None] - np.arange(len(addresses))
        scores = queries[tokens, head] @ stored_keys.T * (spec.score_scale or spec.head_dim**-0.5)
        weights = np.exp(np.where((ages >= 0) & (ages < (spec.window or np.inf)), scores, -np.inf))
        weights /= weights.sum(axis=-1, keepdims=True) + (
            np.exp(sinks.reshape(kv_heads, -1, 1)[head]) if spec.sinks else 0
        )
        assert_allclose(
            mixed[tokens, head][..., is_read], weights @ stored_values[:, is_read], atol=1e-2, equal_nan=False
        )
        if tokens.stop == len(qkv):
            expected_observed[LAYER, head, : len(addresses)] = weights[-lists.num_observers :].sum(axis=(0, 1))
    assert not site.out_of_range.any()
    assert_allclose(observed, expected_observed, rtol=3e-2, atol=1e-6)
    assert_allclose(errors[0], errors[1], rtol=0.05, err_msg="new rows are stored less exactly than NumPy stores them")
    # A number on the edge between two codes may fall either way.
    assert (written.view(np.uint8).ravel() != pool.view(np.uint8).ravel()).sum() < 0.05 * keys.size


def check_any_batch(device, config, page_format, num_rows=540, count=36):
    """A chunk that crosses into a new span, and then some of its tokens again: split, drafted, and from page lists.

    Results in float32, and the pool, are equal to the bit. One page has an anchor of its own for each row.
    """
    (pages,), spec, random = make_pages(config, page_format), config.layers[LAYER].mixer, np.random.default_rng(0)
    heads, send, kv_heads = make_heads(config, pages, device), partial(_send, device), spec.num_kv_heads
    table, rows = random.permutation(blocks_for(num_rows)), np.arange(num_rows - count)
    listed = (table * config.num_layers * kv_heads + np.arange(2 * kv_heads).reshape(2, -1, 1)).astype(np.int32)
    pool = np.full((len(table), *pages.layout.shape), np.nan, np.float16)
    for head, own in enumerate(listed[LAYER], LAYER * kv_heads):
        addresses = own[rows // BLOCK_TOKENS] * BLOCK_TOKENS + rows % BLOCK_TOKENS
        keys, values = random.standard_normal((2, len(rows), spec.head_dim), np.float32)
        pages.write(pool, addresses, head, keys, values, np.where(rows // BLOCK_TOKENS == 12, 300 * rows, rows))
    width = spec.num_heads * spec.query_dim + 2 * kv_heads * spec.head_dim
    qkv, gain = random.standard_normal((num_rows, width), np.float32), send(np.ones(spec.head_dim, np.float32))
    pool, sinks = send(pool.view(np.uint8)), send(3 + random.standard_normal(spec.num_heads, np.float32))

    def attend(ends, counts, wanted, lists=(), observed=None):
        step = make_step([np.zeros(end) for end in ends], np.subtract(ends, counts), [table] * len(ends))
        own = [(at, np.full((2, kv_heads), ends[at], np.int32), counts[at] * (observed is not None)) for at in lists]
        step = step._replace(page_lists=[PageLists(at, listed, *others) for at, *others in own])
        tiles = {
            name: getattr(heads.tiling, name)._replace(wanted=wanted, split_slots=512) for name in ("short", "long")
        }
        heads.tiling = replace(heads.tiling, **tiles)
        batch, angles = make_batch(step, [heads.tiling]), step.positions[:, None] * pages.stats.frequencies
        turns = (send(turn(angles).astype(np.float32)) for turn in (np.cos, np.sin))
        rope = Rope(*turns, *[gain if spec.qk_norm else None] * 2, config.norm_eps)
        site = Site(heads, pool, 0, LAYER, spec, send(np.zeros(len(ends), np.int32)), sinks if spec.window else None)
        mixed = device.kernels.attend(send(qkv[step.positions]), rope, unpack(send(pack(batch)), batch), site, observed)
        return step.positions - len(rows), mixed.cpu().numpy(), len(batch.groups[0].parts.merges)

    (_, whole, merges), written = attend([num_rows], [count], 1), pool.cpu().numpy().copy()
    assert np.isfinite(whole).all() and not merges
    cases = [([num_rows, 514], [1, 3], 64, [1])]
    if device.is_gpu:
        cases += [([num_rows], [count - 1], 64), ([num_rows, 512], [count - 3, 8], 1, [0]), ([num_rows], [32], 1)]
    for case in cases:
        tokens, mixed, merges = attend(*case)
        assert merges or case is not cases[0] or config.groups[0].window
        assert_array_equal(mixed, whole[tokens], str(case))
        assert_array_equal(pool.cpu().numpy(), written, str(case))

    def observe(end, count):
        attend([end], [count], 1, [0], observed := send(np.zeros(listed.size * BLOCK_TOKENS, np.float32)))
        return observed.cpu().numpy()

    apart, together = observe(125, 2) + observe(128, 3), observe(128, 5)
    is_exact = together < 4
    assert together[is_exact].any()
    assert_array_equal(apart[is_exact], together[is_exact], "observers in two steps")


def check_range(device, config, page_format):
    """Each sequence is one token with one odd number. Padding, which may hold anything, follows them."""
    (pages,), spec = make_pages(config, page_format), config.layers[LAYER].mixer
    pages.stats.key_scales[LAYER, :, 1] = pages.stats.value_scales[LAYER, :, 1] = 1000
    heads, kv_heads = make_heads(config, pages, device), spec.num_kv_heads
    key, value, is_quantized = spec.num_heads + kv_heads - 1, -1, pages.layout.is_quantized
    cases = [  # head, channel, number, and whether it is out of range
        *((head, -1, number, True) for head in (key, value) for number in (np.nan, np.inf, -np.inf)),
        (value, 0, 65504, False),
        (value, 0, -65536, True),
        (key, 0, -65504, False),
        (key, 0, 65536, not spec.qk_norm),
        (value, 1, 60_000, is_quantized),  # only its scale takes it beyond
        (key, 1, 60_000, is_quantized and not spec.qk_norm),
        (0, 0, 1e6, device.kernels is not portable and not spec.qk_norm),  # a query
        (value, 0, 1, False),
    ]
    count, send = len(cases), partial(_send, device)
    qkv = np.zeros((count + 2, spec.num_heads + 2 * kv_heads, spec.head_dim), np.float32)
    qkv[count:] = np.nan
    for row, (head, channel, number, _) in zip(qkv, cases, strict=False):
        row[head, channel] = number
    tiling = [heads.tiling]
    batch = pad_batch(make_batch(make_step([[0]] * count, [0] * count, np.c_[:count]), tiling), len(qkv), tiling)
    angles = send(np.zeros((len(qkv), spec.head_dim // 2), np.float32))
    gain = send(np.ones(spec.head_dim, np.float32) if spec.qk_norm else None)
    pool = send(np.zeros((count * config.num_layers * kv_heads, pages.layout.page_bytes), np.uint8))
    flags = send(np.zeros(4 + len(qkv), np.int32))  # with room in front, where padding's owner points
    rope, site = (
        Rope(angles.cos(), angles.sin(), gain, gain, config.norm_eps),
        Site(heads, pool, 0, LAYER, spec, flags[4:]),
    )
    with np.errstate(all="ignore"):
        device.kernels.attend(send(qkv).flatten(1), rope, unpack(send(pack(batch)), batch), site, None)
    assert_array_equal(flags.cpu(), [0] * 4 + [case[-1] for case in cases] + [0] * 2)


def check_moves(device, config, page_format):
    heads = make_heads(config, *make_pages(config, page_format), device)
    random, layout = np.random.default_rng(0), heads.pages.layout
    pool = random.integers(256, size=(8, layout.page_bytes), dtype=np.uint8)
    # Two heads pack their own pages, one from a row with fine codes on. Then one takes the page that the other gave up.
    kept = [np.r_[1, np.sort(random.choice(np.arange(4, 4 * BLOCK_TOKENS), size - 1, False))] for size in (32, 96)]
    repacking = make_repacking([[5, 2, 7, 0], [1, 6, 3, 4]], kept, [[5], [1, 6, 2]])
    repacking = repacking._replace(runs=np.int32([[[0, 1], [1, 3]], [[1, 1], [3, 4]]]))
    moved = _send(device, pool)
    device.kernels.repack(moved, *(_send(device, each) for each in repacking), heads)
    heads.pages.move(pool.view(np.float16), *repacking.moves())
    assert_array_equal(moved.cpu().numpy(), pool)


def check_copies(device):
    """Of some columns, as a layer is of a block."""
    original = np.random.default_rng(0).integers(256, size=(50, 20_000), dtype=np.uint8)
    host = device.host_memory(40 * 30_000).view(40, -1)
    rows, slots = np.random.default_rng(1).permutation(50)[:37], np.arange(39, 2, -1)
    back = _send(device, np.zeros_like(original))
    device.kernels.copy(_send(device, original)[:, 16:], _send(device, rows), host[:, 32:20_016], _send(device, slots))
    device.kernels.copy(host[:, 32:20_016], _send(device, slots), back[:, :-16], _send(device, rows))
    expected = np.zeros_like(original)
    expected[rows, :-16] = original[rows, 16:]
    assert_array_equal(back.cpu().numpy(), expected)
    assert_array_equal(host.numpy()[slots, 32:20_016], original[rows, 16:])


def check_squeezing(device, config, bits):
    layout = config.cache.block
    blocks = np.random.default_rng(0).standard_normal((3, *layout.shape)).astype(np.float16)
    blocks[0, 0, 0, :, : 2 * BLOCK_TOKENS] = np.repeat([7, -65504, 65504, 0], BLOCK_TOKENS // 2)
    blocks[0, 1, 0] = 3  # a channel that never changes has a step of 0
    results = []
    for kernels, send in ((device.kernels, partial(_send, device)), (portable, torch.tensor)):
        pool = send(blocks.view(np.uint8).reshape(3, -1))
        slots, restored = send(np.zeros((4, slot_bytes(config.cache, bits)), np.uint8)), torch.zeros_like(pool)
        kernels.squeeze(pool, send(np.array([2, 0])), slots, send(np.array([1, 3])), layout.head_dim, bits)
        for source, target in zip(slots.chunk(2, dim=1), restored.chunk(2, dim=1), strict=True):  # by layer
            kernels.expand(source, send(np.array([3, 1])), target, send(np.array([0, 2])), layout.head_dim, bits)
        results.append(restored.cpu().numpy().view(np.float16).reshape(blocks.shape).astype(np.float32))
    assert np.isfinite(results[0]).all()
    assert np.isclose(*results, rtol=2e-3, atol=2e-3).mean() > 0.995
    assert np.abs(results[0][2] - blocks[2]).max() < 5 / (2**bits - 1)
    assert not results[0][1].any()


def _send(device, array):
    return None if array is None else torch.tensor(array, device=device.place)


def _turn(heads, gain, angles, eps):
    if gain is not None:
        heads = heads / np.sqrt((heads * heads).mean(axis=-1, keepdims=True) + eps) * gain
    first, second = np.split(heads, 2, axis=-1)
    turned = (first + 1j * second) * np.exp(1j * angles[:, None])
    return np.concatenate([turned.real, turned.imag], axis=-1).astype(np.float32)
