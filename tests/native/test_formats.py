"""The kernels of the quantized pool formats, against their definition in pages.py."""

import numpy as np
import pytest

from kvtide.backends.reference import ReferenceBackend
from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.models.checkpoints.checkpoint import Checkpoint
from kvtide.models.config import ModelConfig
from tests.backends.harness import logits_of, make_draws, make_step, score
from tests.native.rig import Spectator, load_cpu, profiled_pages, random_tokens

FORMATS = ("int8", "k8v4", "int4")


def spectate(folder, backend, step):
    """The reference's logits for the step, from the bytes that `backend` wrote in it."""
    pages = Spectator(backend.pages[0].layout, backend.pages[0].stats)
    reference = ReferenceBackend(ModelConfig.read(folder), Checkpoint(folder), len(backend.pool), pages=[pages])
    reference.pool[:] = backend.pool
    return reference.run(step._replace(wants_logits=True)).logits, pages.errors


def fill_with_noise(backend):
    backend.pool.view(np.uint8).flat = np.frombuffer(np.random.default_rng(0).bytes(backend.pool.nbytes), np.uint8)


@pytest.fixture(scope="module")
def models(checkpoints, tmp_path_factory):
    from tests.tiny import make_checkpoint

    return checkpoints | {80: make_checkpoint(tmp_path_factory.mktemp("wide"), "llama", head_dim=80)}


@pytest.mark.parametrize(
    ("model", "pool"),
    [("qwen2", "int8"), ("mistral", "int4"), ("qwen3", "k8v4"), (80, "int4")],
)
def test_the_kernels_write_and_read_the_defined_bytes(isa, models, model, pool):
    backend = load_cpu(models[model], 11, pool, isa=isa, threads=2)
    fill_with_noise(backend)
    step = make_step([random_tokens(270), random_tokens(3), random_tokens(1)], draws=make_draws(range(0, 274, 3)))
    # As after compaction: a page's rows come from all over, in runs and alone.
    positions = np.concatenate([np.arange(100), 200 + 7 * np.arange(100), 1900 - 256 * (np.arange(74) % 3)])
    step = step._replace(positions=positions.astype(np.int32))
    logits = logits_of(backend, step)
    expected, errors = spectate(models[model], backend, step)
    assert np.abs(logits - expected).max() < 0.01
    assert errors["kernels"] == pytest.approx(errors["definition"], rel=0.05)


@pytest.mark.parametrize(("model", "pool"), [("llama", "int8"), ("qwen2", "int4"), ("mistral", "k8v4")])
def test_neither_chunks_nor_stale_bytes_change_a_bit(isa, models, model, pool):
    backend, tokens = load_cpu(models[model], 3, pool, isa=isa, threads=2), random_tokens(90)

    def run_in_chunks(size):
        steps = (
            make_step([tokens[: at + size]], [at], [[2, 0, 1]], make_draws(range(size))) for at in range(0, 90, size)
        )
        return np.vstack([logits_of(backend, step) for step in steps]).tobytes(), backend.pool[[2, 0]].tobytes()

    whole = run_in_chunks(90)
    fill_with_noise(backend)
    assert run_in_chunks(5) == whole


@pytest.mark.parametrize("pool", FORMATS)
def test_rows_move_as_defined(models, pool):
    backend = load_cpu(models[80], 2, pool)
    fill_with_noise(backend)
    expected = backend.pool.copy()
    sources = np.array([*range(4), *range(9, 50), 64, 65])
    targets = np.array([130, 131, 132, 133, *range(5 * BLOCK_TOKENS - 3, 5 * BLOCK_TOKENS + 38), 0, 20])
    backend.pages[0].move(expected, sources, targets)
    backend.move_rows(sources, targets)
    assert backend.pool.tobytes() == expected.tobytes()


@pytest.mark.parametrize(("model", "pool"), [("llama", "int8"), ("qwen3", "k8v4"), ("mistral", "int4"), (80, "int4")])
def test_a_restored_block_is_quantized_as_defined(isa, models, model, pool):
    exact, backend = load_cpu(models[model], 10), load_cpu(models[model], 1, pool, isa=isa)
    exact.run(make_step([random_tokens(288)], tables=[range(9)]))
    for index in (0, 8):  # the second has another anchor
        halves = exact.pool[index]
        numbers = exact.pages[0].decode_block(halves)
        blocks = backend.quantize_block(halves, index * 32), backend.pages[0].encode_block(*numbers, index * 32)
        native, defined = (np.array(backend.pages[0].decode_block(block)) for block in blocks)
        # They differ only where a tie is rounded the other way.
        assert np.square(native - defined).sum() < 0.05 * np.square(defined - numbers).sum()


@pytest.mark.parametrize(
    ("pool", "missing", "position", "message"),
    [
        ("float16", 0, 0, "not quantized"),
        ("int8", 1, 0, "size"),
        ("int8", 0, -1, "position"),
        ("int4", 0, 2**31 - 1, "position"),
    ],
)
def test_what_cannot_be_quantized_is_refused(checkpoints, pool, missing, position, message):
    halves = np.zeros(ModelConfig.read(checkpoints["llama"]).cache.block.shape, np.float16).ravel()[missing:]
    with pytest.raises(ValueError, match=message):
        load_cpu(checkpoints["llama"], 1, pool).quantize_block(halves, position)


def edited(folder, tmp_path, edit):
    from safetensors.numpy import load_file, save_file

    (tmp_path / "config.json").write_bytes((folder / "config.json").read_bytes())
    weights = load_file(folder / "model.safetensors")
    for layer in range(2):
        edit(lambda name, layer=layer: weights[f"model.layers.{layer}.self_attn.{name}"])
    save_file(weights, tmp_path / "model.safetensors")
    return tmp_path


def mean_error(folder, pool, **options):
    tokens = random_tokens(600)
    exact, coded = (score(load_cpu(folder, 19, name, **options), tokens) for name in ("float16", pool))
    assert np.isfinite(coded).all()
    return np.abs(coded - exact).mean()


def test_a_key_bias_in_the_hundreds_costs_four_bits_little(tmp_path):
    from tests.tiny import make_checkpoint

    def add_bias(weight):
        weight("k_proj.bias")[[29, 31, 62]] = 150, -400, 250  # in slow channels, as in Qwen2

    plain = make_checkpoint(tmp_path / "plain", "qwen2", "float32", head_dim=64, rope_theta=1e6)
    assert mean_error(edited(plain, tmp_path, add_bias), "int4") < 1.5 * mean_error(plain, "int4")


@pytest.mark.parametrize("pool", FORMATS)
@pytest.mark.parametrize("factor", [0, 1e-30, 1e9])
def test_keys_and_values_of_any_size_give_finite_answers(checkpoints, tmp_path, pool, factor):
    def scale(weight):
        for name in ("k_proj.weight", "k_proj.bias", "v_proj.weight", "v_proj.bias"):
            weight(name)[: 3 if factor > 1 else None] *= factor

    folder = edited(checkpoints["qwen2"], tmp_path, scale)
    # With its own profile, and as outliers that the profile has never seen.
    for pages in (profiled_pages(folder, pool), profiled_pages(checkpoints["qwen2"], pool)):
        assert np.isfinite(score(load_cpu(folder, 4, pages=pages), random_tokens(100))).all()
