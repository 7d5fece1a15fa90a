"""Keys and values that the pool cannot hold are reported, for their own sequence only."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from kvtide import LLM, SamplingParams
from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.support.errors import KVRangeError
from tests.backends.harness import BACKENDS, load_backend, make_step, with_page_lists
from tests.tiny import make_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about the infinities

ODD = 7
USUAL = list(range(100, 170))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("plain"), dtype="float32")


def with_odd_token(plain, folder, projection, number):
    """In the first layer, token ODD alone has about `number` in each channel of its first head's key or value."""
    shutil.copytree(plain, folder, dirs_exist_ok=True)
    tensors = load_file(folder / "model.safetensors")
    table = tensors["model.embed_tokens.weight"]
    table[:, 0] = table[ODD] = 0
    table[ODD, 0] = np.nan if np.isnan(number) else 1
    tensors["model.layers.0.input_layernorm.weight"][0] = 1
    weight = np.nan_to_num(np.float32(number / table.shape[1] ** 0.5))
    tensors[f"model.layers.0.self_attn.{projection}.weight"][:16, 0] = weight
    save_file(tensors, folder / "model.safetensors")
    return folder


def load(name, folder, page_format):
    return load_backend(name, folder, 12, page_format, sample=USUAL)


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("page_format", ["float16", "int8", "k8v4", "int4"])
@pytest.mark.parametrize(
    ("projection", "number"), [("k_proj", -1e5), ("v_proj", -1e5), ("v_proj", np.inf), ("k_proj", np.nan)]
)
def test_only_the_sequences_out_of_range_are_named_and_the_others_keep_their_bits(
    plain, tmp_path, name, page_format, projection, number
):
    backend = load(name, with_odd_token(plain, tmp_path, projection, number), page_format)

    def run(token):
        sequences = [USUAL[:40], [*USUAL[:BLOCK_TOKENS], token, 9], [9], [token, 9], [token]]
        step = make_step(sequences, tables=[[0, 1], [2, 3], [4], [5], [6]])
        return backend.run(with_page_lists(step, 3, np.arange(40, 44).reshape(2, 2, 1))._replace(wants_logits=True))

    before, harmed, after = run(8), run(ODD), run(8)
    assert [list(result.out_of_range) for result in (before, harmed, after)] == [[], [1, 3, 4], []]
    np.testing.assert_array_equal(harmed.logits[[0, 2]], before.logits[[0, 2]])
    np.testing.assert_array_equal(after.logits, before.logits)
    assert np.isfinite(before.logits).all()


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("projection", ["k_proj", "v_proj"])
@pytest.mark.parametrize(
    ("page_format", "number", "expected"),
    [("float16", 65_000, []), ("int8", 1000, []), ("int4", 1000, []), ("int8", 65_000, [0]), ("int4", 65_000, [0])],
)
def test_a_quantized_row_must_also_be_in_range_once_it_is_scaled_and_rotated(
    plain, tmp_path, name, projection, page_format, number, expected
):
    backend = load(name, with_odd_token(plain, tmp_path, projection, number), page_format)
    assert list(backend.run(make_step([[ODD]])).out_of_range) == expected


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize(("projection", "page_format"), [("v_proj", "auto"), ("k_proj", "int4")])
def test_a_request_out_of_range_ends_with_the_cause_and_leaves_nothing_to_hit(
    plain, tmp_path, name, projection, page_format
):
    folder = with_odd_token(plain, tmp_path / "model", projection, 1e6)
    params = SamplingParams(max_tokens=4, temperature=0, logit_bias={ODD: -100})
    usual, harmed = ([*USUAL[:40], token, *USUAL[40:]] for token in (8, ODD))
    with LLM(folder, backend=name, kv_cache_dtype=page_format, kv_tier=[str(tmp_path / "tier")]) as llm:
        (before,) = llm.generate(usual, params)
        for _ in range(2):  # had its second block been cached, the second try would pass
            with pytest.raises(KVRangeError, match="beyond ±65,504"):
                llm.generate(harmed, params)
        (after,) = llm.generate(usual, params)
    assert after.outputs[0].token_ids == before.outputs[0].token_ids
