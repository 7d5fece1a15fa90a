"""The read budget: its kernels against sketches.py, and whole steps against the reference backend."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from numpy.testing import assert_allclose

from kvtide.backends.torch.batch import make_batch, pack, unpack
from kvtide.backends.torch.blocks.buffer import BlockBuffer
from kvtide.backends.torch.blocks.sketches import SketchStore
from kvtide.backends.torch.operands import Rope, Site, Skipping
from kvtide.backends.torch.readers import Reading
from kvtide.contract import sketches
from kvtide.contract.layout import BLOCK_TOKENS, blocks_for
from kvtide.contract.step import ReadBudgets
from tests.gpu.check.kernels import LAYER, SHAPES
from tests.gpu.check.rig import FORMATS, TINY, make_heads, make_pages, make_repacking, make_step, vary
from tests.gpu.check.steps import Pair

NEAR_TIE = 0.98  # rounding may swap two pages whose shares are closer than this
SMALL = vary(TINY, num_layers=1)


def checks(device):
    for name, config in SHAPES.items():
        config = vary(config, windows=(None, None), qk_norm=False, value_norm=False, sinks="odd" in name)
        for page_format in FORMATS:
            yield f"a read budget, {page_format}, {name} heads", partial(check_choice, device, config, page_format)
    yield "a read budget among 600 pages", partial(check_choice, device, SHAPES["8B"], "float16", 600)
    yield "a read budget in graphs, a step ahead", partial(check_graphs, device)
    yield "a read budget after each kind of write", partial(check_staleness, device)
    yield "a read budget over the overflow", partial(check_overflow, device, TINY)
    yield "a read budget over one layer's overflow", partial(check_overflow, device, SMALL)
    yield "a read budget over one layer's file", partial(check_overflow, device, SMALL, in_file=True)


def random_block(pages, random, first_position=0):
    """Pages differ in their keys' mean and spread, so that queries differ in which they prefer."""
    shape = (*pages.layout.shape[:2], BLOCK_TOKENS, pages.layout.head_dim)
    keys, values = random.standard_normal((2, *shape), np.float32)
    keys = keys * random.uniform(0.5, 1.5, (*shape[:2], 1, 1)) + keys[:, :, :1]
    return pages.encode_block(keys.astype(np.float32), values, first_position)


def with_budgets(step, pages):
    skipping = np.unique(
        np.repeat(np.arange(len(step.token_counts), dtype=np.int32), step.token_counts)[np.array(pages) > 0]
    )
    return step._replace(read_budgets=ReadBudgets(np.array(pages, np.int32), skipping), wants_logits=True)


def check_choice(device, config, page_format, num_pages=17):
    """One batch, in two waves: a context that is split, one that reads all, and a chunk that begins to skip.

    The chunk crosses into a new page. Its last token has no preference, and so reads the earliest candidate.
    """
    (pages,), spec, random = make_pages(config, page_format), config.layers[LAYER].mixer, np.random.default_rng(0)
    heads, kv_heads, send = (
        make_heads(config, pages, device),
        spec.num_kv_heads,
        partial(torch.tensor, device=device.place),
    )
    heads.tiling = replace(heads.tiling, scored_pages=num_pages + 5)
    lengths, computed = [num_pages * BLOCK_TOKENS - 7, 40, 162], [num_pages * BLOCK_TOKENS - 8, 39, 158]
    tables = [np.r_[0, 1 + random.integers(5, size=num_pages - 2), 6], [7, 8], [0, 3, 2, 1, 9, 10]]
    if num_pages > 300:  # the best pages lie among the last
        tables[0][1:280] = 7
    budgets = [num_pages // 3, 0, 0, 4, 5, 4]
    step = with_budgets(make_step([np.zeros(length) for length in lengths], computed, tables), budgets)
    pool = np.stack([random_block(pages, random, 250 * block) for block in range(11)])
    pool[10].view(np.int16)[:] = -1

    num_halves = spec.num_heads << bool(spec.latent)
    qkv = random.standard_normal((len(step.tokens), num_halves + 2 * kv_heads, spec.head_dim), np.float32)
    qkv[-1, :num_halves] = 0
    sinks = 6 * random.random(spec.num_heads, np.float32) if spec.sinks else None
    store, angles = SketchStore(device, heads, len(pool)), send(np.zeros((len(qkv), spec.head_dim // 2), np.float32))
    batch = Reading(step, partial(store.stale, written=[])).add_to(make_batch(step, [heads.tiling]), heads.tiling)
    assert len(batch.budgeted.waves) == 2
    site = Site(heads, send(pool.view(np.uint8)), 0, LAYER, spec, send(np.zeros(3, np.int32)))
    site = site._replace(sinks=None if sinks is None else send(sinks), skipping=Skipping(store.words))
    rope = Rope(angles.cos(), angles.sin(), None, None, config.norm_eps)
    mixed = device.kernels.attend(send(qkv).flatten(1), rope, unpack(send(pack(batch)), batch), site, None)
    mixed = mixed.cpu().numpy().reshape(len(qkv), kv_heads, -1, spec.query_dim)

    written, queries = site.pool.cpu().numpy().view(np.float16), qkv[:, :num_halves].reshape(mixed.shape) * site.scale
    is_read = np.ones(spec.query_dim, bool)  # of a latent's result, no model reads the turning channels
    is_read[np.flatnonzero(np.tile(pages.stats.frequencies, 2))] = not spec.latent
    sinks = np.full(spec.num_heads, -np.inf) if sinks is None else sinks
    sinks = sinks.reshape(kv_heads, -1, 1)
    for token, (sequence, row) in enumerate(zip([0, 1, 2, 2, 2, 2], step.positions.tolist(), strict=True)):
        places, offsets = np.divmod(np.arange(row + 1), BLOCK_TOKENS)
        indices = LAYER * kv_heads + np.arange(kv_heads)
        addresses = (np.array(tables[sequence])[places] * 2 * kv_heads + indices[:, None]) * BLOCK_TOKENS + offsets
        keys, values = np.stack([*map(partial(pages.read, written), addresses, indices)], axis=1)
        if spec.latent:
            keys = values = np.concatenate([keys, values], axis=-1)
        logits, errors = queries[token] @ keys.swapaxes(1, 2), []
        for chosen in _right_choices(queries[token], keys, logits, sinks, budgets[token]):
            weights = np.exp(logits.astype(np.float64)) * chosen[:, None, places]
            expected = weights @ values / (weights.sum(axis=-1, keepdims=True) + np.exp(sinks))
            errors.append(np.abs(mixed[token] - expected)[..., is_read].max(axis=(1, 2)))
        assert np.min(errors, axis=0).max() < 1e-2, (token, errors)


def _right_choices(queries, keys, logits, sinks, budget):
    """Whether each KV head reads each page: by the definition, and with near ties broken otherwise."""
    num_heads, num_rows, width = keys.shape
    chosen, candidates = np.ones((num_heads, blocks_for(num_rows)), bool), sketches.candidates(num_rows - 1)
    if not budget:
        yield chosen
        return
    rows = range(BLOCK_TOKENS, candidates.stop * BLOCK_TOKENS)
    certain = np.concatenate([np.delete(logits, rows, axis=2), sinks], axis=2)
    sketched = [sketches.sketch(own[rows].reshape(-1, BLOCK_TOKENS, width)).keys for own in keys]
    shares = np.stack([*map(sketches.shares, queries, sketched, certain)])
    best = sketches.choose(shares, budget)
    for handicap in (1, NEAR_TIE) if queries.any() else (1,):
        chosen[:, candidates] = sketches.choose(np.where(best, handicap * shares, shares), budget)
        yield chosen


class Budgeted(Pair):
    """Both backends start from the same random blocks."""

    def __init__(self, device, config=SMALL, num_blocks=12, **options):
        super().__init__(device, config, num_blocks=num_blocks, has_sketches=True, **options)
        self._random = np.random.default_rng(1)
        for block in range(12):
            self.write(block)

    def write(self, block):
        contents = random_block(self.reference.pages[0], self._random) * np.float16(2)
        for backend in (self.backend, self.reference):
            backend.blocks.write_block(block, contents)

    def step(self, lengths, counts, tables, budgets):
        sequences = [np.arange(length) % TINY.vocab_size for length in lengths]
        return with_budgets(make_step(sequences, np.subtract(lengths, counts), tables), budgets)

    def check(self, step, pending=None):
        result = (pending or self.backend.submit(step)).result()
        assert_allclose(result.logits, self.reference.run(step).logits, atol=self.tolerance, equal_nan=False)
        return result.tokens


def check_graphs(device):
    """The first step sketches all candidates, and the second the one that has become one. The third reads all."""
    pair, tables = Budgeted(device, graph_tokens=2), [[3, 0, 5, 1, 4, 2, 9], [7]]
    step = pair.step([192, 9], [1, 1], tables, [4, 0])
    pending = pair.backend.submit(step)
    for length, budget in ((193, 5), (194, 0)):
        following = pair.step([length], [1], tables[:1], [budget])
        ahead = pair.backend.submit(following._replace(drawn=np.zeros(1, np.int32)))
        step, pending = following._replace(tokens=pair.check(step, pending)[:1]), ahead
    pair.check(step, pending)
    assert pair.backend.steps == {"graph": 3}, pair.backend.steps


def check_staleness(device):
    """Each write puts keys that no query can overlook into a page, or takes them away again."""
    pair = Budgeted(device)
    pool, step = pair.backend.blocks, pair.step([200], [1], [range(7)], [4])
    loud = np.roll(pool.read_block(11) * np.float16(4), 1, axis=1)
    pair.check(step)
    saved = pool.save_block(BlockBuffer(device, pool.layout, 1), 4, 0), pool.read_block(4)
    repacking = make_repacking([[20], [21]], [range(BLOCK_TOKENS)] * 2, [[4], [5]])
    pair.tolerance *= 2
    for write in (
        lambda blocks: blocks.write_block(4, loud),
        lambda blocks: blocks.copy_blocks([(4, 10), (4, 3)]),
        lambda blocks: saved[0].restore(4) if blocks is pool else blocks.write_block(4, saved[1]),
        lambda blocks: blocks.repack(repacking) or blocks.copy_blocks([(9, 3)]),
    ):
        for backend in (pair.backend, pair.reference):
            write(backend.blocks)
        pair.check(step)
    pair.check(pair.step([200], [140], [range(7)], [0] * 130 + [4] * 10))  # which rewrites its own candidates


def check_overflow(device, config, in_file=False):
    """Blocks from 4 on are in host memory. Once they are sketched, only the chosen pages leave it."""
    pair = Budgeted(device, config, num_blocks=4, overflow_blocks=8, in_file=in_file)
    pool, tables = pair.backend.blocks, [[4, 9, 5, 0, 11, 7, 6, 10], [1]]
    buffers = pool.pages[pool.first_buffered :]
    pair.check(pair.step([230], [1], tables[:1], [4]))
    pool.compute(partial(buffers.fill_, 255), np.empty(0, int), np.empty(0, int))
    pair.check(pair.step([231, 5], [1, 1], tables, [4, 0]))
    pool.drain()
    assert (buffers != 255).any(dim=1).sum() <= min(config.num_layers, 3) * 4 * 2
