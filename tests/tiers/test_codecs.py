"""What every codec does, and then what int8 promises."""

import numpy as np
import pytest

from kvtide.kv.codecs import CODECS
from kvtide.layout import BLOCK_TOKENS, BlockLayout

pytestmark = pytest.mark.filterwarnings("error")

LAYOUTS = [BlockLayout(1, 1, 2), BlockLayout(2, 3, 80), BlockLayout(30, 3, 64)]


@pytest.fixture(params=LAYOUTS, ids=lambda layout: str(layout.shape))
def layout(request):
    return request.param


@pytest.fixture(params=CODECS)
def codec(request, layout):
    return CODECS[request.param](layout)


def normal(layout):
    return np.random.default_rng(0).standard_normal(layout.shape).astype(np.float16)


def round_trip(codec, block):
    return codec.decode(memoryview(bytes(codec.encode(block))))


def test_a_block_comes_back_and_is_exact_only_if_the_codec_says_so(codec, layout):
    block = normal(layout)
    block.flags.writeable = False
    payload, decoded = codec.encode(block), round_trip(codec, block)
    assert len(payload) == payload.nbytes <= codec.max_payload_bytes
    assert (decoded.shape, decoded.dtype, decoded.flags.c_contiguous) == (layout.shape, np.float16, True)
    assert (decoded.tobytes() == block.tobytes()) == codec.is_lossless
    np.testing.assert_allclose(decoded, block, atol=0.03)
    assert codec.name in CODECS


@pytest.mark.parametrize("value", [0, 65504, -65504, 6e-8, -6.1e-5])
def test_extremes_come_back(codec, layout, value):
    block = np.full(layout.shape, value, np.float16)
    assert (round_trip(codec, block) == block).all()


def test_numbers_that_are_not_finite_spoil_only_their_own_page(codec, layout):
    block = normal(layout)
    block[0, 0, 0, :3] = np.nan, np.inf, -np.inf
    np.testing.assert_allclose(
        round_trip(codec, block).flat[block[0, 0, 0].size :], block.flat[block[0, 0, 0].size :], atol=0.03
    )


@pytest.mark.parametrize("change", [-2, -1, 2])
def test_a_payload_of_the_wrong_size_is_refused(codec, change):
    with pytest.raises(ValueError, match=r"size|bytes"):
        codec.decode(memoryview(bytes(codec.max_payload_bytes + change)))


@pytest.mark.parametrize("order", [np.sort, np.random.default_rng(0).permutation], ids=["alike", "mixed"])
def test_int8_is_within_half_a_step_of_every_finite_number(layout, order):
    numbers = np.arange(2**16, dtype=np.uint16).view(np.float16)
    block = np.resize(order(numbers[np.isfinite(numbers)]), layout.shape)
    decoded = round_trip(CODECS["int8"](layout), block)
    for half, run in enumerate((BLOCK_TOKENS, layout.head_dim)):  # a key channel, and a token's values
        exact, restored = (array[:, :, half].reshape(-1, run).astype(np.float64) for array in (block, decoded))
        half_step = np.abs(exact).max(axis=1, keepdims=True) / 254
        rounding = np.maximum(np.abs(restored) * 2.0**-11, 2.0**-25)
        assert (np.abs(restored - exact) <= (half_step + rounding) * 1.001).all()
