"""What every codec does over every pool format, and then what each one promises."""

import functools
import tempfile
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from kvtide.contract.layout import BLOCK_TOKENS, FIRST_ROWS, BlockLayout
from kvtide.contract.pages import Pages
from kvtide.kv.codecs import entropy, make_codec, make_compacted_codec
from kvtide.kv.codecs.base import CODECS, QUALITIES, CodecSpec
from kvtide.kv.codecs.calibration import Basis
from kvtide.kv.codecs.halves import narrow, widen
from kvtide.kv.codecs.requantized import Requantized
from kvtide.lab.calibrate.fitting import Measured, fit
from kvtide.lab.calibrate.samples import Samples
from tests.backends.harness import neutral_stats

pytestmark = pytest.mark.filterwarnings("error")

SMALL = BlockLayout(2, 3, 16)
LAYOUTS = [BlockLayout(1, 1, 2), BlockLayout(5, 3, 80), *(replace(SMALL, format=f) for f in ("int8", "k8v4", "int4"))]
FRAMED = [name for name, quality in CODECS.items() if quality]
# At the default quality, in the units of `Model`, whose numbers spread by about 1.
ERRORS = {"raw": 0, "int8": 0.02, "int4": 0.13, "sparse": 0.3, "svd": 0.15}
POOL_ERRORS = {"float16": 0, "int8": 0.02, "k8v4": 0.1, "int4": 0.15}


class Model:
    """Makes blocks as a model does: from a few hidden numbers a token, around a mean, and turned by RoPE."""

    def __init__(self, layout, key_bias, hidden):
        rng, self.layout = np.random.default_rng(0), layout
        shape = (2, layout.num_layers, layout.num_kv_heads, layout.head_dim)
        self.frequencies = (1e4 ** -np.linspace(0, 1, layout.head_dim // 2, endpoint=False)).astype(np.float32)
        self.mixing = rng.standard_normal((*shape, hidden)) / hidden**0.5
        self.means = 0.5 * rng.standard_normal(shape)
        self.means[0, ..., 0] += key_bias
        self.pages = Pages(layout, neutral_stats(layout))

    def block(self, index, pages=None):
        hidden = np.random.default_rng(index).standard_normal((self.mixing.shape[-1], BLOCK_TOKENS))
        keys, values = (self.mixing @ hidden + self.means[..., None]).swapaxes(3, 4)
        first, second = np.split(keys, 2, axis=-1)
        positions = index * BLOCK_TOKENS + np.arange(BLOCK_TOKENS, dtype=np.float32)
        turned = (first + 1j * second) * np.exp(1j * np.outer(positions, self.frequencies))
        keys = np.concatenate([turned.real, turned.imag], axis=-1)
        return (pages or self.pages).encode_block(np.float32(keys), np.float32(values), index * BLOCK_TOKENS)

    def rows(self, block):
        """[2, layers, KV heads, BLOCK_TOKENS, head_dim]"""
        return np.stack(self.pages.decode_block(block))

    def error(self, block, other):
        return np.sqrt(np.mean((self.rows(block) - self.rows(other)) ** 2))

    @functools.cached_property
    def calibration(self):
        halves = Pages(replace(self.layout, format="float16"))
        with tempfile.TemporaryFile() as file:
            samples = Samples(file, halves.layout, self.frequencies)
            samples.add([self.block(index, halves) for index in range(24)])
            count = samples.num_pages
            runs = [range(start, min(start + 2, count)) for start in range(0, count, 2)]
            information = np.tile(np.eye(self.layout.head_dim) * 2 / self.means.size, (count, 2, 1, 1))
            return fit("a model", [Measured(samples, information, range(count), runs)], lambda line: None)

    def codec(self, name, quality=None):
        calibration = self.calibration if name == "svd" else None
        layout = self.layout if name == "raw" else replace(self.layout, format="float16")
        codec = make_codec(CodecSpec(name, quality), layout, self.frequencies, calibration)
        return codec if layout == self.layout else Requantized(codec, self.pages)


@functools.cache
def model_of(layout=SMALL, key_bias=0, hidden=8):
    return Model(layout, key_bias, hidden)


def round_trip(codec, blocks, indices):
    return codec.decode([memoryview(bytes(payload)) for payload in codec.encode(blocks, indices)], indices)


def zstd(content):
    return zstandard.ZstdCompressor().compress(content)


@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: f"{layout.format}-{layout.head_dim}")
@pytest.mark.parametrize("name", CODECS)
class TestEveryCodec:
    def test_blocks_come_back_and_are_exact_only_if_the_codec_says_so(self, name, layout):
        model, indices = model_of(layout), [4000, 0, 31]
        codec, blocks = model.codec(name), [model.block(index) for index in indices]
        for block in blocks:
            block.flags.writeable = False
        assert all(len(data) == data.nbytes <= codec.max_payload_bytes for data in codec.encode(blocks, indices))
        for block, decoded in zip(blocks, round_trip(codec, blocks, indices), strict=True):
            assert (decoded.shape, decoded.dtype, decoded.flags.c_contiguous) == (layout.shape, np.float16, True)
            assert model.error(block, decoded) <= 1.5 * (ERRORS[name] + POOL_ERRORS[layout.format])
            assert decoded.tobytes() == block.tobytes() or not codec.is_lossless
        assert (codec.name, codec.is_lossless) == (name, name == "raw")

    def test_a_batch_may_be_empty(self, name, layout):
        codec = model_of(layout).codec(name)
        assert codec.encode([], []) == codec.decode([], []) == []

    @pytest.mark.parametrize("value", [0, 65504, -65504, 6e-8, -6.1e-5])
    def test_extremes_come_back_finite(self, name, layout, value):
        model = model_of(layout)
        rows = np.full_like(model.rows(model.block(0)), value)
        (decoded,) = round_trip(model.codec(name), [model.pages.encode_block(*rows, 32)], [1])
        # svd's steps are the model's; the others follow the block.
        assert np.sqrt(np.mean((model.rows(decoded) - rows) ** 2)) <= 0.6 * abs(value) + (1 if name == "svd" else 1e-3)

    def test_a_damaged_payload_does_not_harm_its_batch(self, name, layout):
        model = model_of(layout)
        codec, blocks = model.codec(name), [model.block(1), model.block(2)]
        first, second = map(bytes, codec.encode(blocks, [1, 2]))
        payloads = [memoryview(data) for data in (first[:-1], b"", first + b"\0\0", second)]
        *missed, decoded = codec.decode(payloads, [1, 1, 1, 2])
        assert missed == [None] * 3
        assert model.error(blocks[1], decoded) <= 1.5 * (ERRORS[name] + POOL_ERRORS[layout.format])


@pytest.mark.parametrize("name", CODECS)
@pytest.mark.parametrize("outlier", [60000, np.inf, np.nan])
def test_an_outlier_spoils_no_other_page(name, outlier):
    model = model_of()
    block = model.block(3)
    block[0, 0, :, :3] = outlier, -outlier, outlier
    (decoded,) = round_trip(model.codec(name), [block], [3])
    if np.isfinite(outlier):
        assert np.isfinite(decoded).all()
        np.testing.assert_allclose(np.float32(decoded[0, 0, :, :3]), block[0, 0, :, :3], rtol=0.2)
    decoded = decoded.copy()
    block[0, 0] = decoded[0, 0] = 0
    assert model.error(block, decoded) <= 1.5 * ERRORS[name]


@pytest.mark.parametrize("name", FRAMED)
def test_a_key_bias_in_the_hundreds_costs_no_precision(name):
    model = model_of(key_bias=400)
    block = model.block(50)
    assert model.error(block, *round_trip(model.codec(name), [block], [50])) <= 1.5 * ERRORS[name]


@pytest.mark.parametrize("name", FRAMED)
def test_the_first_rows_of_a_sequence_stay_exact_and_widen_no_step(name):
    model = model_of()
    rows = model.rows(model.block(0))
    rows[..., 0, :] *= 300
    block = model.pages.encode_block(*rows, 0)
    (decoded,) = round_trip(model.codec(name), [block], [0])
    assert (model.rows(decoded) == model.rows(block))[..., :FIRST_ROWS, :].all()
    assert 0 < model.error(block, decoded) <= 1.5 * ERRORS[name]


@pytest.mark.parametrize("name", FRAMED)
def test_each_higher_quality_is_larger_and_truer_and_has_its_own_keys(name):
    model = model_of(LAYOUTS[1], hidden=64)  # enough to outweigh the tables of codes
    block, codecs = model.block(40), [model.codec(name, quality) for quality in QUALITIES]
    sizes = [len(*codec.encode([block], [40])) for codec in codecs]
    errors = [model.error(block, *round_trip(codec, [block], [40])) for codec in codecs]
    assert (np.diff(sizes) > 0).all()
    assert (np.diff(errors) < 0).all()
    assert len({codec.identity for codec in codecs}) == len(codecs)


def test_int4_takes_under_five_bits_a_number_and_svd_finds_the_hidden_few():
    model = model_of(LAYOUTS[1])
    bits = {
        name: 16 * len(*model.codec(name).encode([model.block(40)], [40])) / LAYOUTS[1].block_bytes for name in FRAMED
    }
    assert bits["svd"] < 0.5 < bits["sparse"] < bits["int4"] < 4.8


def test_svd_keeps_exact_a_row_that_its_basis_cannot_express():
    model = model_of()
    rows = model.rows(model.block(9))
    rows[..., 20, :] = 3 * np.random.default_rng(1).standard_normal(rows[..., 20, :].shape)
    block = model.pages.encode_block(*rows, 9 * BLOCK_TOKENS)
    (decoded,) = round_trip(model.codec("svd"), [block], [9])
    is_exact = (model.rows(decoded) == model.rows(block)).all(axis=(0, 1, 2, 4))
    assert np.flatnonzero(is_exact).tolist() == [20]
    assert model.error(block, decoded) <= 1.5 * ERRORS["svd"]


@pytest.mark.parametrize("layers", [[0], [1, 3], [0, 1, 4]])
def test_a_calibration_serves_a_block_with_only_some_layers_of_its_bases(layers):
    model = model_of(LAYOUTS[1])  # its bases span two pages, and a layer has three
    layout, pages = replace(model.layout, num_layers=len(layers)), np.arange(15).reshape(5, 3)[layers].ravel()
    codec = make_codec(CodecSpec("svd"), layout, model.frequencies, model.calibration.of_block(pages))
    block = model.block(40)
    (payload,), restored = codec.encode([block[layers]], [40]), block.copy()
    (restored[layers],) = codec.decode([payload], [40])
    assert 0 < model.error(block, restored) <= 1.5 * ERRORS["svd"] * (len(layers) / 5) ** 0.5
    assert 16 * len(payload) / layout.block_bytes < 0.7


def test_the_order_of_a_calibrations_bases_changes_no_block():
    model = model_of()
    block, rates = model.block(40), np.outer(np.arange(6) > 0, model.frequencies)  # the first page has no RoPE
    apart = [Basis.unpredicted(*basis[:5]) for basis in model.calibration.bases]
    first, second = (
        round_trip(make_codec(CodecSpec("svd"), SMALL, rates, replace(model.calibration, bases=bases)), [block], [40])
        for bases in (apart, apart[1:] + apart[:1])
    )
    assert model.error(*first, *second) < 0.01 < model.error(block, *first)


@pytest.mark.parametrize("quality", [1, 5, 9])
def test_svd_stores_once_what_its_bases_have_in_common(quality):
    model = model_of(LAYOUTS[1])
    apart = replace(model.calibration, bases=[Basis.unpredicted(*basis[:5]) for basis in model.calibration.bases])
    codecs = model.codec("svd", quality), make_codec(CodecSpec("svd", quality), model.layout, model.frequencies, apart)
    block = model.block(40)
    sizes = [len(*codec.encode([block], [40])) for codec in codecs]
    errors = [model.error(block, *round_trip(codec, [block], [40])) for codec in codecs]
    assert sizes[0] < 0.6 * sizes[1]
    assert errors[0] < 1.2 * errors[1]  # so errors do not add up from basis to basis


def test_svd_puts_its_errors_in_the_directions_that_matter_least():
    layout, rng = BlockLayout(1, 1, 16), np.random.default_rng(0)
    pages, no_rope, direction = Pages(layout), np.zeros(8, np.float32), np.full(16, 0.25)
    rows = rng.standard_normal((24, 2, 1, 1, BLOCK_TOKENS, 16), np.float32)
    blocks = [pages.encode_block(*each, 0) for each in rows]
    information = np.tile(np.outer(direction, direction), (1, 2, 1, 1))  # the same for every channel
    with tempfile.TemporaryFile() as file:
        (samples := Samples(file, layout, no_rope)).add(blocks)
        calibration = fit("a model", [Measured(samples, information, [0], [range(1)])], lambda line: None)
    decoded = round_trip(make_codec(CodecSpec("svd"), layout, no_rope, calibration), blocks, range(1, 25))
    errors = np.array([pages.decode_block(block) for block in decoded]) - rows
    assert np.mean((errors @ direction) ** 2) < 0.1 * np.mean(errors**2)


def test_another_calibration_means_other_keys():
    assert model_of().codec("svd").identity != model_of(key_bias=400).codec("svd").identity


@st.composite
def altered(draw, data):
    data = bytearray(data)
    for _ in range(draw(st.integers(1, 4))):
        start = draw(st.integers(0, len(data)) | st.integers(0, 24))
        new = draw(st.binary(max_size=8))
        data[start : start + draw(st.sampled_from([len(new), len(new), len(new), 0, len(data)]))] = new
    return bytes(data)


@pytest.mark.parametrize("layout", [SMALL, replace(SMALL, format="int4")], ids=lambda layout: layout.format)
@pytest.mark.parametrize("name", CODECS)
@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_altered_bytes_are_a_miss_or_some_block_but_never_a_crash(name, layout, data):
    """Past the record's checksum. Half of the changes lie within a sound frame, where only the codec can notice."""
    model, index = model_of(layout), data.draw(st.integers(0, 1))
    codec = model.codec(name)
    payload = bytes(*codec.encode([model.block(index)], [index]))
    if name in FRAMED and data.draw(st.booleans()):
        payload = payload[:4] + zstd(data.draw(altered(zstandard.ZstdDecompressor().decompress(payload[4:]))))
    else:
        payload = data.draw(altered(payload))
    (block,) = codec.decode([memoryview(payload)], [index])
    assert block is None or (block.shape, block.dtype) == (layout.shape, np.float16)


@pytest.mark.parametrize("name", FRAMED)
def test_every_truncation_is_a_miss(name):
    model = model_of()
    codec = model.codec(name)
    (payload,) = codec.encode([model.block(0)], [0])
    assert not any(
        block is not None for block in codec.decode([payload[:n] for n in range(len(payload))], [0] * len(payload))
    )


@pytest.mark.parametrize("name", FRAMED)
@pytest.mark.parametrize("states_its_size", [True, False])
def test_a_decompression_bomb_is_refused_before_it_is_opened(name, states_its_size):
    size, codec = 2**26, model_of().codec(name)
    bomb = zstandard.ZstdCompressor(level=1, write_content_size=states_its_size).compress(bytes(size))
    tracemalloc.start()
    try:
        assert codec.decode([memoryview(bytes(4) + bomb)], [1]) == [None]
        assert tracemalloc.get_traced_memory()[1] < size / 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("num_small", [0, 4, 40_000])
def test_every_integer_comes_back_from_the_entropy_coder(num_small):
    integers = np.arange(-entropy.MAX_INTEGER, entropy.MAX_INTEGER + 1, dtype=np.int16)
    frame = entropy.compress(entropy.split_integers(integers, [7, 1000, 50_000], num_small))
    data = entropy.decompress(memoryview(frame), 0, entropy.max_integer_bytes(len(integers)))
    assert (entropy.join_integers(data, len(integers), num_small) == integers).all()


def test_every_finite_float16_is_widened_and_narrowed_exactly():
    bits = np.arange(2**16, dtype=np.uint16).view(np.int16)
    bits = bits[np.isfinite(bits.view(np.float16))]
    assert (widen(bits) == bits.view(np.float16)).all()
    assert (narrow(widen(bits)) == bits).all()


@pytest.mark.parametrize("order", [np.sort, np.random.default_rng(0).permutation], ids=["alike", "mixed"])
@pytest.mark.parametrize("layout", [BlockLayout(1, 1, 2), BlockLayout(2, 3, 80), BlockLayout(30, 3, 64)])
def test_int8_is_within_half_a_step_of_every_finite_number(layout, order):
    numbers = np.arange(2**16, dtype=np.uint16).view(np.float16)
    block = np.resize(order(numbers[np.isfinite(numbers)]), layout.shape)
    (decoded,) = round_trip(make_codec(CodecSpec("int8"), layout), [block], [0])
    for half, run in enumerate((BLOCK_TOKENS, layout.head_dim)):  # a key channel, and a token's values
        exact, restored = (array[:, :, half].reshape(-1, run).astype(np.float64) for array in (block, decoded))
        half_step = np.abs(exact).max(axis=1, keepdims=True) / 254
        rounding = np.maximum(np.abs(restored) * 2.0**-11, 2.0**-25)
        assert (np.abs(restored - exact) <= (half_step + rounding) * 1.001).all()


def test_compacted_rows_do_not_wear_out_however_often_they_are_moved_and_stored():
    rng, codec = np.random.default_rng(0), make_compacted_codec(make_codec(CodecSpec("int8"), SMALL), SMALL)
    exact = rng.normal(size=SMALL.shape).astype(np.float16)
    block = exact
    for _ in range(50):
        order = rng.permutation(exact.size)
        (block,) = round_trip(codec, [block.ravel()[order].reshape(SMALL.shape)], [0])
        exact = exact.ravel()[order]
    assert np.abs(exact).max() < 127 / 16
    assert 0 < np.abs(block.ravel() - exact.ravel()).max() < 1 / 16

    numbers = np.arange(2**16, dtype=np.uint16).view(np.float16)
    for part in np.array_split(numbers[np.isfinite(numbers)], 11):
        block = np.resize(part, SMALL.shape)
        np.testing.assert_allclose(round_trip(codec, [block], [0])[0], block, atol=np.abs(part).max() / 127)
