"""Writes quantized/: tiny random models, quantized and packed by each format's own library.

Beside each, `expected.txt` has a digest of the weights as that library unpacks them, in float32. The libraries are no
dependencies of kvtide. In an environment that has torch and transformers:

    pip install --no-deps accelerate loguru psutil autoawq==0.2.9 auto-gptq==0.7.1 compressed-tensors==0.21.0
    pip install --no-deps --target OLD compressed-tensors==0.10.2    # later ones write no g_idx
    python tests/models/checkpoints/make_quantized.py
    PYTHONPATH=OLD python tests/models/checkpoints/make_quantized.py ct-actorder
"""

import hashlib
import json
import sys
import tempfile
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

MADE = Path(__file__).parent / "quantized"
SIZES = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 32}


def random_model(family):
    torch.manual_seed(0)
    sizes = SIZES | (EXPERTS if family == "qwen3_moe" else {})
    config = AutoConfig.for_model(family, **sizes, num_hidden_layers=1, vocab_size=24, tie_word_embeddings=True)
    config.initializer_range = 0.15
    return AutoModelForCausalLM.from_config(config, dtype=torch.float16)


def open_packages(*names):
    """Without running their own __init__, which imports models that transformers has dropped."""
    for name in names:
        sys.modules[name] = module_from_spec(find_spec(name))


def linear_of(weight):
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
    linear.weight.data = weight
    return linear


def awq(group):
    open_packages("awq", "awq.modules", "awq.modules.linear")
    from awq.modules.linear.gemm import WQLinear_GEMM, dequantize_gemm

    def pack(name, weight):
        groups = weight.float().unflatten(1, (-1, group))
        scales = ((groups.amax(2) - groups.amin(2)) / 15).half().float()
        zeros = (-groups.amin(2) / scales).round().clamp(0, 15)
        codes = ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, 15)
        rounded = ((codes - zeros[..., None]) * scales[..., None]).flatten(1)
        packed = WQLinear_GEMM.from_linear(linear_of(rounded), 4, group, scales=scales.T.contiguous(), zeros=zeros.T)
        return packed.state_dict(), dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, group).T

    return {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm", "zero_point": True}, pack


def gptq(bits, group, sym, desc_act):
    open_packages("auto_gptq", "auto_gptq.nn_modules")
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
    from auto_gptq.quantization.gptq import GPTQ

    torch.cuda.synchronize = lambda: None

    def pack(name, weight):
        linear, (rows, columns) = linear_of(weight.clone()), weight.shape
        solver = GPTQ(linear)
        solver.quantizer.configure(bits, perchannel=True, sym=sym)
        inputs = torch.randn(1, 4 * columns, columns) * (1 + torch.rand(columns))
        solver.add_batch(inputs, None)
        packed = QuantLinear(bits, group, columns, rows, bias=False)
        packed.pack(
            linear, *solver.fasterquant(blocksize=group if group > 0 else 128, group_size=group, actorder=desc_act)
        )
        tensors = {key: tensor.clone() for key, tensor in packed.state_dict().items()}
        return tensors, packed.float()(torch.eye(columns)).T

    return {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": sym, "desc_act": desc_act}, pack


def fp8(block, scale_fmt="float"):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize, _dequantize_fp8_weight

    config = FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_fmt)

    def pack(name, weight):
        tensors = Fp8Quantize(SimpleNamespace(quantization_config=config)).convert({"weight": weight})
        return tensors, _dequantize_fp8_weight(*tensors.values(), block, torch.float32)

    return config.to_dict(), pack


def compressed(form, *groups, dtype=torch.bfloat16):
    """Each group is the part of a name that it applies to, and the arguments for those weights."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    schemes = {
        part: QuantizationScheme(targets=[f"re:.*{part}.*"], weights=QuantizationArgs(**own)) for part, own in groups
    }

    def pack(name, weight):
        scheme = next(scheme for part, scheme in schemes.items() if part in name)
        args, weight, order = scheme.weights, weight.to(dtype), torch.arange(weight.shape[1])
        tile = {"tensor": weight.shape, "channel": (1, weight.shape[1]), "group": (1, args.group_size)}
        height, width = args.block_structure or tile[args.strategy]
        if args.actorder:
            order = torch.randperm(len(order))
        padded = torch.nn.functional.pad(weight[:, order], (0, -weight.shape[1] % width, 0, -len(weight) % height))
        tiles = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
        scale, zero = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), args)
        if args.strategy == "tensor":
            scale, zero = scale[0], zero[0]
        if args.actorder:
            compressor, g_idx = BaseCompressor.load_from_registry(form), (order.argsort() // width).int()
            tensors = compressor.compress_weight(weight, scale, args, zero, g_idx)
            tensors |= {"weight_scale": scale, "weight_g_idx": g_idx}
            return tensors, compressor.decompress_weight(tensors | {"weight_scale": scale.float()}, args)
        compressor = BaseCompressor.get_value_from_registry(form)
        tensors = compressor.compress({"weight": weight, "weight_scale": scale, "weight_zero_point": zero}, scheme)
        return tensors, compressor.decompress(tensors | {"weight_scale": scale.float()}, scheme)["weight"]

    config = QuantizationConfig(config_groups=schemes, format=form, quantization_status="compressed")
    return config.model_dump(mode="json"), pack


def grouped(bits, size, **rest):
    return {"num_bits": bits, "strategy": "group", "group_size": size, **rest}


BLOCKS = {"strategy": "block", "block_structure": [24, 48]}  # neither divides a matrix
CASES = {
    "awq": ("llama", lambda: awq(32)),
    "awq-experts": ("qwen3_moe", lambda: awq(16)),
    "gptq-2": ("llama", lambda: gptq(2, 16, True, False)),
    "gptq-3": ("llama", lambda: gptq(3, 32, False, False)),
    "gptq-4-actorder-experts": ("qwen3_moe", lambda: gptq(4, 16, False, True)),
    "gptq-8-rows": ("llama", lambda: gptq(8, -1, False, False)),
    "fp8-blocks-experts": ("qwen3_moe", lambda: fp8((16, 32))),
    "fp8-ue8m0": ("llama", lambda: fp8((32, 32), "ue8m0")),
    "ct-packed": (
        "llama",
        lambda: compressed(
            "pack-quantized",
            ("q_proj", grouped(4, 32)),
            ("k_proj", grouped(4, 16, symmetric=False)),
            ("v_proj", {"num_bits": 8, "strategy": "channel", "symmetric": False}),
            ("o_proj", grouped(3, 32, symmetric=False)),
            ("mlp", grouped(8, 32)),
        ),
    ),
    "ct-int8": (
        "llama",
        lambda: compressed(
            "int-quantized",
            ("self_attn", {"strategy": "channel"}),
            ("down_proj", {"strategy": "channel", "symmetric": False}),
            ("mlp", {"strategy": "tensor"}),
            dtype=torch.float16,
        ),
    ),
    "ct-fp8": (
        "llama",
        lambda: compressed(
            "float-quantized",
            ("o_proj", {"type": "float", **BLOCKS}),
            ("self_attn", {"type": "float", "strategy": "tensor"}),
            ("mlp", {"type": "float", "strategy": "channel"}),
            dtype=torch.float32,
        ),
    ),
    "ct-actorder": ("llama", lambda: compressed("pack-quantized", ("proj", grouped(4, 16, actorder="group")))),
}


@torch.no_grad()
def quantize(source, target, quantization_config, pack):
    tensors, unpacked = load_file(source / "model.safetensors"), hashlib.sha256()
    for name in sorted(name for name in tensors if name.endswith("_proj.weight")):
        parts, floats = pack(name, tensors.pop(name))
        tensors |= {name.removesuffix("weight") + key: part.contiguous() for key, part in parts.items()}
        unpacked.update((floats.float() + 0).contiguous().numpy().tobytes())  # the sum turns -0 into 0
    target.mkdir(parents=True, exist_ok=True)
    save_file(tensors, target / "model.safetensors")
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": quantization_config}
    (target / "config.json").write_text(json.dumps(config) + "\n")
    (target / "expected.txt").write_text(unpacked.hexdigest() + "\n")


if __name__ == "__main__":
    torch.set_num_threads(1)
    for case in sys.argv[1:] or CASES.keys() - {"ct-actorder"}:
        family, method = CASES[case]
        with tempfile.TemporaryDirectory() as folder:
            random_model(family).save_pretrained(folder)
            quantize(Path(folder), MADE / case, *method())
