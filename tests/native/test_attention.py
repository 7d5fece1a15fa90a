"""Attention layers by themselves, in every kind of group, against the reference."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from kvtide.backends.base import HostPool
from kvtide.backends.cpu import _native
from kvtide.backends.cpu.attention import add_groups, record_attention
from kvtide.backends.cpu.packing import ABSENT
from kvtide.backends.reference import _NumpyOps
from kvtide.contract.layout import BLOCK_TOKENS, blocks_for
from kvtide.contract.pages import ChannelStats, Pages
from kvtide.contract.step import NO_BLOCK
from kvtide.models.layers import AttentionSpec, LatentSpec, LayerSpec, RopeSpec
from kvtide.models.operands import Attention
from kvtide.models.rope import rope_frequencies
from kvtide.models.spec import ModelSpec
from tests.backends.driver import Driver, make_draws
from tests.backends.harness import make_step, with_page_lists
from tests.native.rig import Spectator, add_matrix, read_rows, run

VOCAB, EPSILON = 24, 1e-5
TOKENS = np.random.default_rng(0).integers(0, VOCAB, 300).tolist()
ROPE, PARTIAL = RopeSpec(), RopeSpec(theta=500.0, attention_factor=1.3, partial=(3, 16))
LATENT = LatentSpec(0, 0, 0, 0, None)  # its sizes matter only to the projections


def sharing(head_dim):
    """Two groups of different shapes, and a layer that borrows the keys of each."""
    full = AttentionSpec(2, 1, head_dim, PARTIAL, qk_norm=True, value_norm=True)
    sliding = AttentionSpec(4, 2, 14, ROPE, window=40, qk_norm=True, value_norm=True)
    borrowing = replace(sliding, keys_from=0, value_norm=False), replace(full, keys_from=1, value_norm=False, rope=None)
    return sliding, full, *borrowing


MODELS = {
    "sharing": sharing(22),
    "wide": sharing(512),
    "sinks": (AttentionSpec(4, 2, 20, ROPE, sinks=True), AttentionSpec(4, 2, 20, ROPE, window=33, sinks=True)),
    "many heads": (AttentionSpec(128, 1, 4, ROPE, window=50),),
    "seven heads": (AttentionSpec(14, 2, 80, ROPE),),
    "latent": (AttentionSpec(3, 1, 18, PARTIAL, latent=LATENT, sinks=True, score_scale=0.2),),
    "wide latent": (AttentionSpec(2, 1, 288, PARTIAL, latent=LATENT),),
    "latent of many heads": (AttentionSpec(101, 1, 6, ROPE, window=35, latent=LATENT),),
}


class Layers(HostPool):
    """Each layer attends to an embedding of its own. The logits are a projection of all their outputs."""

    def __init__(self, name, pool_format, kind=Pages, blocks=12):
        random, mixers = np.random.default_rng(1), MODELS[name]
        self.spec = spec = ModelSpec(VOCAB, 1, tuple(LayerSpec(mixer, None) for mixer in mixers), EPSILON, 2048, False)

        def noise(*shape, mean=0.0, spread=1.0):
            return np.float32(random.normal(mean, spread, shape))

        def pages_of(group):
            means = noise(3, group.num_layers, group.num_kv_heads, group.head_dim, spread=0.5)
            scales = np.exp(noise(*means[:2].shape, spread=0.2))
            stats = means[0], scales[0], means[1], scales[1], rope_frequencies(group)[0], "", means[2]
            return kind(replace(group.layout, format=pool_format), ChannelStats(*stats))

        super().__init__(spec.cache, [pages_of(group) for group in spec.groups], blocks * len(spec.groups))
        self.layers = []
        for index, mixer in enumerate(mixers):
            has_keys = mixer.keys_from is None
            width = mixer.num_heads * mixer.query_dim + 2 * has_keys * mixer.num_kv_heads * mixer.head_dim
            gains = (
                noise(mixer.head_dim, mean=1, spread=0.2) if mixer.qk_norm and has else None for has in (True, has_keys)
            )
            sinks = noise(mixer.num_heads, mean=4, spread=2) if mixer.sinks else None
            place = spec.pages_of(index if has_keys else mixer.keys_from)
            self.layers.append((noise(VOCAB, width), Attention(*place, mixer, None, None, *gains, sinks)))
        width = sum(mixer.num_heads * mixer.query_dim for mixer in mixers)
        self.projection = noise(VOCAB, width, spread=width**-0.5)


class Reference(Layers):
    def logits(self, step):
        ops = _NumpyOps(self, self.spec, step, None)
        return np.hstack([ops.attend(table[step.tokens], layer) for table, layer in self.layers]) @ self.projection.T


class Native(Layers):
    def __init__(self, name, pool_format, isa, threads=2, blocks=12, may_round=False):
        super().__init__(name, pool_format, blocks=blocks)
        self.model = model = _native.Model(isa, threads, self.pool.view(np.uint16).reshape(len(self.pool), -1), EPSILON)
        add_groups(model, self.spec, self.pages, share_pages=True, may_round=may_round)
        mixed = [record_attention(model, model.embed(add_matrix(model, table)), layer) for table, layer in self.layers]
        model.head(model.select(model.join(mixed)), ABSENT, add_matrix(model, self.projection))

    def logits(self, step):
        logits = np.empty((len(step.tokens), VOCAB), np.float32)
        assert not run(self.model, step, logits.reshape(-1)).out_of_range
        return logits


def step_of(driver, chunks):
    """With positions as after compaction: a page's rows have several anchors, in runs and alone."""
    step = driver.step(chunks, make_draws(range(sum(map(len, chunks.values())))))
    return step._replace(positions=7 * step.positions + np.int32(300) * (step.positions % 11 == 0))


def listed(backend, step, num_observers):
    """The step with page lists, which name the same pages, for its first sequence."""
    layers, kv_heads = backend.pages[0].layout.shape[:2]
    blocks = step.block_tables[: blocks_for(step.row_counts[0])]
    pages = (
        np.arange(layers * kv_heads).reshape(layers, kv_heads, 1) + blocks * backend.layout.block.num_layers * kv_heads
    )
    attention = np.zeros((layers, kv_heads, len(blocks) * BLOCK_TOKENS), np.float32)
    return with_page_lists(step, 0, pages.clip(0), num_observers=num_observers, attention=attention)


@cache
def prefilled(name, pool_format):
    """A pool with a long sequence in it, and two steps that go on: with a prompt's tasks, then with a span to each."""
    reference = Reference(name, pool_format)
    driver = Driver(reference)
    long, short = driver.start(), driver.start()
    reference.logits(step_of(driver, {long: TOKENS[:245]}))
    pool = reference.pool.copy()
    return pool, [step_of(driver, {long: TOKENS[:count], short: TOKENS[-2:]}) for count in (17, 2)]


@pytest.mark.parametrize(
    ("name", "pool_format"),
    [
        ("sharing", "int4"),
        ("wide", "float16"),
        ("wide", "k8v4"),
        ("sinks", "float16"),
        ("sinks", "int8"),
        ("many heads", "int8"),
        ("latent", "float16"),
        ("latent", "int8"),
        ("wide latent", "int4"),
        ("latent of many heads", "k8v4"),
    ],
)
def test_attention_agrees_with_the_reference(isa, name, pool_format):
    native, reference = Native(name, pool_format, isa), Reference(name, pool_format, Spectator)
    native.pool[:], steps = prefilled(name, pool_format)
    for step in steps:
        logits = native.logits(step)
        reference.pool[:] = native.pool
        np.testing.assert_allclose(logits, reference.logits(step), atol=2e-3, equal_nan=False)
    for pages in reference.pages:
        assert pages.errors["kernels"] == pytest.approx(pages.errors["definition"], rel=0.1)

    own, defined = (listed(native, steps[-1], num_observers=1) for _ in range(2))
    np.testing.assert_array_equal(native.logits(own), logits)
    reference.logits(defined)
    np.testing.assert_allclose(own.page_lists[0].attention, defined.page_lists[0].attention, rtol=0.01, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "pool_format"), [("seven heads", "float16"), ("sinks", "int8"), ("latent", "float16")]
)
def test_coarser_rounding_stays_near_the_reference(isa, name, pool_format):
    native, reference = Native(name, pool_format, isa, may_round=True), Reference(name, pool_format, Spectator)
    native.pool[:], (step, _) = prefilled(name, pool_format)
    logits = native.logits(step)
    reference.pool[:] = native.pool
    np.testing.assert_allclose(logits, reference.logits(step), atol=4e-3, equal_nan=False)


@pytest.mark.parametrize(("size", "length"), [(2, 1e-3), (22, 9), (64, 9), (512, 20)])
def test_integer_scores_have_the_bits_of_float_ones(isa, size, length):
    """A prompt's are integers and a lone token's are floats. Nearly parallel heads make the largest sums."""
    random, heads, count = np.random.default_rng(0), 4, 40
    rows = random.normal(1, 0.02, (count, heads + 2, size)) * np.geomspace(length, 2 * length, count)[:, None, None]
    rows = rows / size**0.5
    rows[:, -1], rows[3, -2] = random.normal(size=(count, size)), 0
    pool = np.full((2, 2 * BLOCK_TOKENS * size), np.nan, np.float16)
    model = _native.Model(isa, 1, pool.view(np.uint16), 0.0)
    model.add_group(1, heads, 1, size, np.zeros(size // 2, np.float32), may_round=True)
    mixed = model.attend(model.embed(add_matrix(model, rows.reshape(count, -1))), 0, count, ABSENT, ABSENT, scale=0.1)
    model.head(model.select(mixed), ABSENT, add_matrix(model, random.normal(size=(VOCAB, heads * size))))

    def logits(first, end):
        own = np.empty((end - first, VOCAB), np.float32)
        run(model, make_step([range(end)], [first], [[0, 1]], draws=make_draws(range(end - first))), own.reshape(-1))
        return own

    def check(first):
        whole = logits(first, count)
        assert np.isfinite(whole).all()
        np.testing.assert_array_equal(np.vstack([logits(at, at + 1) for at in range(first, count)]), whole)

    check(0)
    keys = pool[0, : BLOCK_TOKENS * size].reshape(size, BLOCK_TOKENS)
    lengths = np.linalg.norm(np.float64(keys), axis=0)
    steps = 2 ** np.ceil(np.log2(lengths / 4096 + 2**-25))
    assert (keys % steps == 0).all(), "integers could not serve these keys"
    assert (abs(keys - rows[:BLOCK_TOKENS, -2].T) <= 2 * steps).all()
    keys[0, 5] = steps[5] / 3  # off its grid, as from a lossy tier
    check(8)


@pytest.mark.parametrize(
    ("name", "pool_format", "may_round"),
    [("sharing", "float16", False), ("sharing", "float16", True), ("sinks", "k8v4", False), ("latent", "int4", False)],
)
def test_neither_chunks_nor_company_nor_freed_blocks_change_a_bit(isa, name, pool_format, may_round):
    alone = Native(name, pool_format, isa, threads=1, may_round=may_round)
    driver = Driver(alone)
    whole = alone.logits(step_of(driver, {driver.start(): TOKENS[:270]}))

    native, parts = Native(name, pool_format, isa, threads=3, may_round=may_round), []
    driver = Driver(native)
    own, other = driver.start(), driver.start()
    for count in (1, 70, 1, 179, 7, 12):
        step = step_of(driver, {other: TOKENS[-3:], own: TOKENS[own.length : own.length + count]})
        parts.append(native.logits(step)[3:])
    assert all(NO_BLOCK in rows.block_tables for rows in step.further_rows)
    np.testing.assert_array_equal(np.vstack(parts), whole)


def test_a_block_may_be_missing_only_behind_the_window():
    native = Native("sharing", "float16", "portable")
    driver = Driver(native)
    sequence = driver.start()
    native.logits(step_of(driver, {sequence: TOKENS[:70]}))
    steps = [step_of(driver, {sequence: TOKENS[:1]}) for _ in range(2)]  # the first still sees row 31
    assert [step.further_rows[0].block_tables[0] == NO_BLOCK for step in steps] == [False, True]
    native.logits(steps[1])
    for step, table in ((steps[0], steps[0].further_rows[0].block_tables), (steps[1], steps[1].block_tables)):
        table[0] = NO_BLOCK
        with pytest.raises(ValueError, match="attention reads is NO_BLOCK"):
            native.logits(step)


def test_each_group_quantizes_a_restored_block_as_defined(isa):
    native = Native("wide", "k8v4", isa)
    for group, pages in enumerate(native.pages):
        exact = Pages(replace(pages.layout, format="float16"))
        halves = np.random.default_rng(0).normal(size=exact.layout.shape).astype(np.float16)
        numbers, block = exact.decode_block(halves), np.empty(pages.layout.shape, np.float16)
        native.model.quantize_block(halves.ravel().view(np.uint16), 640, block.ravel().view(np.uint16), group)
        own, defined = (np.array(pages.decode_block(one)) for one in (block, pages.encode_block(*numbers, 640)))
        assert np.square(own - defined).sum() < 0.05 * np.square(defined - numbers).sum()


def test_the_largest_sums_of_a_wide_coded_head_do_not_wrap(isa):
    """Rotated, the query is all equal, and so are the two keys, which take the highest code and the lowest."""
    size, spike = 512, np.eye(1, 512)[0]
    profile = np.float32(np.tile([[0], [1], [0], [1], [0]], (1, 1, 1, size)))
    model = _native.Model(isa, 1, np.zeros((1, 32 * (size + 4)), np.uint16), 0.0)
    model.add_group(
        1, 1, 1, size, np.zeros(size // 2, np.float32), coding=(8, 8, profile, np.zeros((4096, size), np.float32))
    )
    qkv = model.embed(add_matrix(model, np.kron([[20, 20, 1], [20, -20, -1]], spike)))
    model.head(model.select(model.attend(qkv, 0, 9, ABSENT, ABSENT)), ABSENT, add_matrix(model, np.eye(2, size)))
    np.testing.assert_allclose(read_rows(model, [0, 1], 2), [[1, 0], [1, 0]], atol=0.01)
