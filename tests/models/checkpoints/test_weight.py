import weakref
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest

from kvtide.models.checkpoints import ggml
from kvtide.models.checkpoints.weight import Weight


def random_weight(folder, name, shape, seed=0):
    """Of random bytes, with the numbers that the gguf package finds in them."""
    kind, path = ggml.BY_NAME[name], folder / f"{name}-{seed}"
    blocks = np.random.default_rng(seed).integers(256, size=(np.prod(shape) // kind.block, kind.block_bytes))
    if name == "MXFP4":
        blocks[:, 0] %= 255  # the last exponent is no number, though gguf takes it for one
    path.write_bytes(b"odd" + blocks.astype(np.uint8).tobytes())
    numbers = gguf.dequantize(blocks.astype(np.uint8).reshape(*shape[:-1], -1), gguf.GGMLQuantizationType[name])
    return ggml.weight(path.name, kind, shape, path, 3), numbers


@pytest.fixture(autouse=True)
def any_bits():
    with np.errstate(all="ignore"):
        yield


def assert_same(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("number", ggml.TYPES, ids=ggml.NAMES.get)
def test_every_ggml_type_gives_the_numbers_that_gguf_does(tmp_path, number):
    kind = ggml.TYPES[number]
    assert gguf.GGMLQuantizationType(number).name == kind.name
    weight, numbers = random_weight(tmp_path, kind.name, (3, 7, 3 * kind.block))
    assert_same(weight.floats(np.float32), numbers)
    assert_same(weight[2].floats(np.float32, [5]), numbers[2, [5]])
    assert weight.nbytes == 3 * 7 * 3 * kind.block_bytes


def test_rows_come_in_any_order_and_shape_across_schemes(tmp_path):
    made = [random_weight(tmp_path, name, (2, 300, 2048)) for name in ("Q4_0", "F32", "Q6_K")]
    weight, numbers = Weight.join([weight for weight, _ in made]), np.concatenate([x for _, x in made], axis=1)
    rows = np.concatenate([np.arange(10, 880), [899, 600, 600, 3, 290, 2]])
    assert_same(weight.take(rows).values, numbers[:, rows])
    assert_same(weight.regroup(-1).floats(np.float32, slice(5, None, 97)), numbers.reshape(-1, 2048)[5::97])
    runs = weight.take(rows)[1].runs()
    kinds = [ggml.BY_NAME[name].scheme for name in ("Q4_0", "F32", "Q6_K", "Q4_0")]
    assert [(run.scheme, run.shape[0]) for run in runs] == list(zip(kinds, [290, 300, 283, 3], strict=True))
    assert [rows.stop for rows in runs[0].slices(48)] == [240, 290]
    assert_same(np.concatenate([runs[0].read(rows).floats() for rows in runs[0].slices(48)]), numbers[1, 10:300])


def test_columns_in_another_order_leave_the_codes_where_they_are(tmp_path):
    first, second = (np.random.default_rng(seed).permutation(64) for seed in range(2))
    (codes, numbers), (floats, others) = (random_weight(tmp_path, name, (4, 64)) for name in ("Q8_0", "F32"))
    moved = Weight.join([codes, floats]).take_columns(first).take_columns(second)
    assert_same(moved.values, np.concatenate([numbers, others])[:, first][:, second])
    quantized, plain = moved.runs()
    assert_same(quantized.read().codes, codes.read().codes)
    assert_same(quantized.values[:, quantized.column_order], numbers)
    assert plain.column_order is None
    assert [len(Weight.join([codes, other]).runs()) for other in (codes, quantized)] == [1, 2]


def test_a_key_names_rows_and_their_order_without_reading(tmp_path):
    (a, _), (b, _) = (random_weight(tmp_path, "Q4_0", (4, 32), seed) for seed in range(2))
    for path in tmp_path.iterdir():
        path.unlink()
    swapped, both = np.arange(32) ^ 1, Weight.join([a, b])
    different = a, b, both, Weight.join([b, a]), both.regroup(2, 4), a.take(swapped[:4]), a.take_columns(swapped)
    assert len({weight.key for weight in different}) == len(different)
    assert both.regroup(2, 4)[1].key == b.key
    assert Weight.of(np.zeros((4, 32), np.float32)).key is None


def test_what_is_made_whole_is_made_once_for_all_slices_and_then_let_go():
    made = []

    def make():
        made.append(weakref.ref(array := np.arange(24, dtype=np.float32).copy()))
        return array

    stored = Weight.computed("a", (2, 3, 4), np.float32, make)
    weight = stored.holding()
    with ThreadPoolExecutor(2) as threads:
        rows = list(threads.map(lambda run: run.read(slice(1, 2)), [weight[0], weight[1], weight[0]]))
    assert [row[0, 0] for row in rows] == [4, 16, 4]
    del weight
    assert [array() for array in made] == [None]
