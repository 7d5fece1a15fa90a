"""Quantized safetensors, on files that make_quantized.py had each format's own library write."""

import hashlib
import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file as save_arrays
from safetensors.torch import load_file, save_file

from kvtide.models.checkpoints.checkpoint import Checkpoint
from kvtide.models.checkpoints.safetensors import SINGLE_FILE
from kvtide.models.config import ModelConfig
from kvtide.models.weights import load_weights
from kvtide.runtime.loading import load, refuse_requantizing
from kvtide.settings import Settings
from kvtide.support.errors import KvtideError
from tests.backends.harness import load_backend, score

MADE = Path(__file__).with_name("quantized")
CASES = sorted(path.name for path in MADE.iterdir())
TOKENS = np.random.default_rng(0).integers(24, size=20).tolist()
QUERIES = "model.layers.0.self_attn.q_proj."


def edited(case, folder, config=None, edit=None):
    """`edit` gives new tensors for the old. None takes one away."""
    shutil.copytree(MADE / case, folder, dirs_exist_ok=True)
    fields = json.loads((folder / "config.json").read_text())
    fields["quantization_config"] |= config or {}
    (folder / "config.json").write_text(json.dumps(fields))
    if edit:
        tensors = load_file(MADE / case / SINGLE_FILE)
        tensors |= edit(tensors)
        save_file({name: x.contiguous() for name, x in tensors.items() if x is not None}, folder / SINGLE_FILE)
    return folder


def in_floats(case, folder):
    save_arrays({name: x.values for name, x in Checkpoint(MADE / case).weights.items()}, folder / SINGLE_FILE)
    config = json.loads((MADE / case / "config.json").read_text()) | {"quantization_config": None}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def digest_of_numbers(folder):
    weights = sorted(Checkpoint(folder).weights.items())
    return hashlib.sha256(b"".join((x.values + 0).tobytes() for _, x in weights if x.is_quantized)).hexdigest()


@pytest.mark.parametrize("case", CASES)
def test_weights_equal_those_of_the_formats_own_library(case):
    assert digest_of_numbers(MADE / case) == (MADE / case / "expected.txt").read_text().strip()


@pytest.mark.parametrize("case", CASES)
def test_a_quantized_model_answers_as_its_numbers_do_in_float32(tmp_path, case):
    expected = score(load_backend("reference", in_floats(case, tmp_path)), TOKENS)
    assert score(load_backend("reference", MADE / case), TOKENS).tolist() == expected.tolist()


@pytest.mark.parametrize("case", CASES)
def test_the_cpu_kernels_stay_near_the_reference(case):
    found, expected = (score(load_backend(name, MADE / case), TOKENS) for name in ("cpu", "reference"))
    assert np.abs(found - expected).mean() < 0.03


@pytest.mark.parametrize("case", CASES)
def test_any_rows_come_as_codes_that_fit_their_scheme(case):
    def check(weight, role):
        rows = np.random.default_rng(0).integers(weight.regroup(-1).shape[0], size=9)
        for run in weight.regroup(-1).take(rows).runs() if weight.is_quantized else ():
            codes, order = run.read(), run.column_order
            assert all(array.flags.c_contiguous for array in codes[1:] if array is not None)
            assert (codes.scales.dtype.name, codes.zeros is not None) == (run.scheme.scale_type, run.scheme.has_zeros)
            assert np.array_equal(codes.floats(), run.values if order is None else run.values[:, order])
        assert np.array_equal(weight.regroup(-1).floats(np.float32, rows), weight.regroup(-1).values[rows])

    load_weights(Checkpoint(MADE / case), ModelConfig.read(MADE / case), check)


def test_the_two_versions_of_gptq_zeros_give_one_model_but_never_one_digest(tmp_path):
    def second_version(tensors):
        zeros = {name: x + 0x11111111 for name, x in tensors.items() if name.endswith("qzeros")}
        zeros[f"{QUERIES}qzeros"] &= ~0xF0  # in the first version, a zero of 0 borrows
        return zeros

    def first_version(tensors):
        return {name: x - 0x11111111 for name, x in second_version(tensors).items()}

    case, v2 = "gptq-4-actorder-experts", {"checkpoint_format": "gptq_v2"}
    first, second = edited(case, tmp_path / "1", {}, first_version), edited(case, tmp_path / "2", v2, second_version)
    assert digest_of_numbers(first) == digest_of_numbers(second)
    assert Checkpoint(first).digest() != Checkpoint(edited(case, tmp_path / "3", v2, first_version)).digest()


def test_experts_in_one_fp8_tensor_read_as_separate_ones_do(tmp_path):
    def fuse(tensors):
        prefix = "model.layers.0.mlp.experts."
        fused = {name: None for name in tensors if name.startswith(prefix)}
        for name, parts in (("gate_up", ("gate", "up")), ("down", ("down",))):
            for ending in ("", "_scale_inv"):
                experts = [[tensors[f"{prefix}{at}.{part}_proj.weight{ending}"] for part in parts] for at in range(2)]
                fused[f"{prefix}{name}_proj{ending}"] = torch.stack([torch.cat(expert) for expert in experts])
        return fused

    case = "fp8-blocks-experts"
    expected = score(load_backend("reference", MADE / case), TOKENS)
    assert score(load_backend("reference", edited(case, tmp_path, edit=fuse)), TOKENS).tolist() == expected.tolist()


def test_a_widened_checkpoint_has_only_floats_but_is_the_same_model():
    packed, wide = (Checkpoint(MADE / "gptq-4-actorder-experts", widened=flag) for flag in (False, True))
    name = f"{QUERIES}weight"
    assert (wide.is_quantized, wide.nbytes, wide.digest()) == (False, 2 * packed.num_values, packed.digest())
    assert np.array_equal(wide.weight({name: 64}, 64).read(), packed.tensor(name, (64, 64)).astype(np.float16))
    assert np.array_equal(wide.tensor(name, (64, 64)), packed.tensor(name, (64, 64)))  # gates know it by these


def group_of(**weights):
    return {"config_groups": {"all": {"weights": weights}}}


@pytest.mark.parametrize(
    ("case", "config", "message"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, 'quant_method "bitsandbytes" is not supported; use .* awq, gptq'),
        ("awq", {"quant_method": None}, "quant_method must be one of"),
        ("awq", {"version": "GEMV"}, 'version "gemv" is not supported'),
        ("awq", {"bits": 3}, "bits 3 is not supported"),
        ("awq", {"zero_point": False}, "zero_point false is not supported"),
        ("awq", {"group_size": 128, "quant_method": "gptq"}, "scales has shape"),
        ("gptq-3", {"bits": 5}, "bits 5 is not supported"),
        ("gptq-3", {"bits": 4}, "qzeros has shape"),
        ("gptq-3", {"meta": {"quantizer": ["gptqmodel:1.4.0"]}}, "quantizer .* 3-bit model in the gptq_v2 format"),
        ("gptq-3", {"checkpoint_format": "marlin"}, 'checkpoint_format "marlin" is not supported'),
        ("gptq-3", {"dynamic": {".*up_proj": {"bits": 6}}}, "bits 6 is not supported"),
        ("gptq-2", {"group_size": 128}, "scales has shape"),
        ("fp8-ue8m0", {"fmt": "e5m2"}, 'fmt "e5m2" is not supported'),
        ("fp8-ue8m0", {"weight_block_size": [0, 1]}, "weight_block_size must be a list"),
        ("ct-fp8", {"format": "nvfp4-pack-quantized"}, 'format "nvfp4-pack-quantized" is not supported'),
        ("ct-fp8", {"sparsity_config": {"format": "sparse-24-bitmask"}}, '"sparse-24-bitmask" is not supported'),
        ("ct-fp8", {"transform_config": {"config_groups": {}}}, "transform_config .* is not supported"),
        ("ct-fp8", group_of(type="float", num_bits=4), "num_bits 4 is not supported"),
        ("ct-fp8", group_of(strategy="tensor_group"), 'strategy "tensor_group" is not supported'),
        ("ct-actorder", group_of(num_bits=4, group_size=16, symmetric=False), "comes without .*weight_zero_point"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(tmp_path, case, config, message):
    with pytest.raises(KvtideError, match=message):
        Checkpoint(edited(case, tmp_path, config))


def test_groups_of_uneven_size_are_refused(tmp_path):
    folder = edited("gptq-2", tmp_path, edit=lambda tensors: {f"{QUERIES}g_idx": tensors[f"{QUERIES}g_idx"] // 2})
    with pytest.raises(KvtideError, match=r"g_idx of .*q_proj\.weight does not make groups of 16"):
        load_backend("reference", folder)


def test_quantized_tensors_without_their_config_are_recognised(tmp_path):
    config = json.loads((edited("awq", tmp_path) / "config.json").read_text()) | {"quantization_config": None}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(KvtideError, match=r"qweight has dtype I32; .*quantization_config"):
        load_backend("reference", tmp_path)


@pytest.mark.parametrize(("case", "quantization"), [("awq", "int8"), ("awq", "w8a8"), ("ct-fp8", "int8")])
def test_a_second_rounding_that_gains_nothing_is_refused(case, quantization):
    with pytest.raises(KvtideError, match=f"is quantized already, and --quantization {quantization}"):
        load(Settings(model=str(MADE / case), backend="cpu", quantization=quantization))


@pytest.mark.parametrize("case", [case for case in CASES if Checkpoint(MADE / case).bits == 8])
def test_w8a8_takes_eight_bit_checkpoints_under_keys_of_its_own(tmp_path, case):
    refuse_requantizing(Settings(model=str(MADE / case), quantization="w8a8"), Checkpoint(MADE / case))
    stored, rotated = (load_backend("cpu", MADE / case, quantization=name) for name in (None, "w8a8"))
    assert stored.weight_format != rotated.weight_format
    expected = score(load_backend("cpu", in_floats(case, tmp_path), quantization="w8a8"), TOKENS)
    assert score(rotated, TOKENS).tolist() == expected.tolist()


def mutate_tensors(tensors, rng):
    name = rng.choice(sorted(name for name in tensors if "proj" in name))
    x = tensors[name]
    noise = torch.tensor(rng.choices([-(2**31), -1, 0, 1, 32, 2**31 - 1], k=x.numel()), dtype=torch.int32)
    others = None, x.flatten(), x[None], x.flatten()[0], x[:0], x[:1], x[..., :1], torch.cat([x, x]), x.transpose(0, -1)
    retyped = [x.view(torch.uint8), x.float(), x.float().to(torch.int8), noise.reshape(x.shape)]
    return {name: rng.choice([*others, *retyped])}


def mutate_config(value, rng):
    if isinstance(value, dict) and value and rng.random() < 0.95:
        key = rng.choice(sorted(value))
        return value | {key: mutate_config(value[key], rng)}
    return rng.choice([None, True, False, -1, 0, 1, 3, 8, 2.5, 10**30, "", "group", [], [1, 2], [10**30, 1], {"a": 1}])


@pytest.mark.parametrize("case", CASES)
def test_damaged_tensors_and_configs_load_or_are_refused_in_a_line(tmp_path, case):
    rng, spec, refusals = random.Random(case), ModelConfig.read(MADE / case), 0
    config = json.loads((MADE / case / "config.json").read_text())["quantization_config"]
    for turn in range(16):
        changed = mutate_config(config, rng) if turn % 2 else None
        edit = None if turn % 2 else lambda tensors: mutate_tensors(tensors, rng)
        folder = edited(case, tmp_path, changed if isinstance(changed, dict) else {}, edit)
        try:
            with np.errstate(all="ignore"):
                load_weights(Checkpoint(folder), spec, lambda weight, role: weight.values)
        except KvtideError as error:
            assert "\n" not in str(error)
            refusals += 1
    assert refusals
