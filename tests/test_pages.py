"""The NumPy definition of the pool formats."""

import numpy as np
import pytest

from kvtide.contract.layout import BLOCK_TOKENS, FINE_ROWS, BlockLayout
from kvtide.contract.pages import ChannelStats, Pages
from tests.backends.harness import neutral_stats

QUANTIZED = ("int8", "k8v4", "int4")
NOISE = {16: 0.0005, 8: 0.008, 4: 0.11}  # of a normal distribution, by bits


def make_pages(name, head_dim=64, key_mean=0.0):
    layout, rng = BlockLayout(2, 3, head_dim, name), np.random.default_rng(0)
    signs = rng.choice(np.float32([-1, 1]), (2, 2, 3, head_dim))
    key_means = np.zeros((2, 3, head_dim), np.float32)
    key_means[..., head_dim // 2 - 1] = key_mean
    frequencies = (1e6 ** -np.linspace(0, 1, head_dim // 2, endpoint=False)).astype(np.float32)
    return Pages(layout, ChannelStats(key_means, signs[0], signs[1] * 3, signs[1] / 2, frequencies, "test", signs[1]))


def random_rows(pages, seed=1):
    shape = (2, *pages.layout.shape[:2], BLOCK_TOKENS, pages.layout.head_dim)
    keys, values = np.random.default_rng(seed).standard_normal(shape, np.float32)
    return keys, values + pages.stats.value_means[:, :, None]


def rms(x):
    return float(np.sqrt(np.mean(np.square(x, dtype=np.float64))))


@pytest.mark.parametrize(("name", "ratio"), [("int8", 1.85), ("k8v4", 2.4), ("int4", 3.3)])
def test_a_block_is_as_small_as_promised(name, ratio):
    assert BlockLayout(30, 3, 64).block_bytes / BlockLayout(30, 3, 64, name).block_bytes >= ratio


@pytest.mark.parametrize("head_dim", [24, 64, 80, 128])
@pytest.mark.parametrize("name", ["float16", *QUANTIZED])
def test_a_block_comes_back_within_its_formats_noise(name, head_dim):
    pages = make_pages(name, head_dim)
    rows = random_rows(pages)
    decoded = pages.decode_block(pages.encode_block(*rows, 640))
    for given, found, bits in zip(rows, decoded, pages.layout.bits, strict=True):
        assert rms(found - given) < NOISE[bits] * (3 if bits == 16 else 1)


def test_a_four_bit_keys_errors_avoid_its_typical_query_and_itself():
    pages = make_pages("int4")
    keys, values = random_rows(pages)
    errors = (pages.decode_block(pages.encode_block(keys, values, 640))[0] - keys)[0, 0, FINE_ROWS:]
    queries = pages.stats.key_readers(0, 640 + np.arange(BLOCK_TOKENS)) * pages.stats.key_scales[0, 0]
    for directions in (queries, keys[0, 0]):
        assert rms((errors * directions[FINE_ROWS:]).sum(axis=1)) / 8 < 0.6 * rms(errors)


def test_stored_bytes_keep_their_meaning():
    """Tiers outlive versions. If this must change, raise pages.VERSION."""
    layout = BlockLayout(1, 1, 32, "k8v4")
    page = np.zeros(layout.page_bytes, np.uint8)
    headers = page[:256].view(np.uint32).reshape(2, BLOCK_TOKENS)
    headers[:, 5] = 15 << 7 | 100 << 12, 16 << 7 | 48 << 12  # steps of 1 and 2; zeros at 100 and 3
    page[256:1280].reshape(8, BLOCK_TOKENS, 4)[:, 5] = 103
    page[1280:1792].reshape(8, 16, 4)[1, :, 1] = 0x15
    keys, values = Pages(layout, neutral_stats(layout)).decode_block(page.view(np.float16))
    np.testing.assert_allclose(keys[0, 0, 5], np.eye(32)[0] * 3 * 32**0.5, atol=1e-4)
    np.testing.assert_allclose(values[0, 0, 5], np.eye(32)[16] * 4 * 32**0.5, atol=1e-4)


def test_only_a_sequences_first_rows_get_eight_bits():
    pages = make_pages("int4")
    rows = np.stack(random_rows(pages))
    block = pages.encode_block(*rows, 0)
    errors = np.stack(pages.read(block, np.tile(np.arange(BLOCK_TOKENS), 2), 0)) - np.tile(rows[:, 0, 0], (2, 1))
    assert rms(errors[:, :FINE_ROWS]) < NOISE[8]
    assert rms(errors[:, BLOCK_TOKENS : BLOCK_TOKENS + FINE_ROWS]) > 5 * NOISE[8]


@pytest.mark.parametrize("position", [32, 30_016, 900_000])
def test_a_key_bias_in_the_hundreds_costs_nothing_however_far_it_has_turned(position):
    pages = make_pages("int4", key_mean=400)
    keys, values = random_rows(pages)
    angles = (position + np.arange(BLOCK_TOKENS)) * float(pages.stats.frequencies[-1])
    keys[..., 31] += 400 * np.cos(angles)
    keys[..., 63] += 400 * np.sin(angles)
    assert rms(pages.decode_block(pages.encode_block(keys, values, position))[0] - keys) < NOISE[4]


@pytest.mark.parametrize("name", QUANTIZED)
def test_zeros_and_outliers_harm_no_other_row(name):
    pages = make_pages(name)
    keys, values = random_rows(pages)
    usual = pages.decode_block(pages.encode_block(keys, values, 0))
    for rows in (keys, values):
        rows[:, :, 4], rows[:, :, 5, 7], rows[:, :, 6, 7], rows[:, :, 7], rows[:, :, 8, 0] = (
            0,
            6e4,
            1e38,
            -np.inf,
            np.nan,
        )
    found = pages.decode_block(pages.encode_block(keys, values, 0))
    assert np.isfinite(found).all()
    assert np.array_equal(np.stack(found)[..., 9:, :], np.stack(usual)[..., 9:, :])
    assert np.abs(found[0][:, :, 4]).max() < 1e-3
    assert found[1][:, :, 5, 7] == pytest.approx(6e4, rel=0.1)


@pytest.mark.parametrize("name", QUANTIZED)
def test_any_bytes_decode_to_finite_numbers(name):
    pages = make_pages(name)
    block = np.frombuffer(np.random.default_rng(0).bytes(pages.layout.block_bytes), np.float16)
    assert np.isfinite(pages.decode_block(block)).all()


@pytest.mark.parametrize("name", ["float16", *QUANTIZED])
def test_a_moved_row_reads_the_same_in_any_page_and_slot(name):
    pages = make_pages(name, key_mean=50)
    pool = np.stack([pages.encode_block(*random_rows(pages, start), start) for start in (0, 4096)])
    sources = np.array([0, 1, 2, 9, 31, 6 * BLOCK_TOKENS + 1, 6 * BLOCK_TOKENS + 20])
    targets = 4 * BLOCK_TOKENS + np.array([0, 1, 2, 4, 17, 30, 3])
    before = pages.read(pool, sources, 0)
    pages.move(pool, sources, targets)
    np.testing.assert_allclose(pages.read(pool, targets, 0), before, atol=1e-4)


def test_the_name_tells_formats_and_profiles_apart_and_leaves_float16_alone():
    layout = BlockLayout(2, 3, 64, "int4")
    assert len({Pages(layout, neutral_stats(layout)).name, *(make_pages(name).name for name in QUANTIZED)}) == 4
    assert make_pages("float16").name == Pages(BlockLayout(2, 3, 64)).name == "float16"
    with pytest.raises(ValueError, match="int4 pages need channel statistics"):
        Pages(layout)
