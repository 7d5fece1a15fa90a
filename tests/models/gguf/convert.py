"""Makes converted.tar.xz: tiny checkpoints as llama.cpp's converter writes them, each with transformers' logprobs.

    python -m tests.models.gguf.convert LLAMA_CPP_SOURCES

The converter needs the sentencepiece package. The archive was made with the sources in llama-cpp-python 0.3.38.
"""

import json
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests.backends.test_transformers import oracle
from tests.models.gguf.files import ARCHIVE, TOKENS
from tests.tiny import make_checkpoint

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 500.0}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 64.0, "original_max_position_embeddings": 32}
DELTA_NET = {"linear_num_value_heads": 6, "linear_value_head_dim": 16}  # 3 to each of 2 key heads
GRANITE = {"head_dim": 8, "num_attention_heads": 4, "num_key_value_heads": 2}  # the converter takes no other head size
LATENT = {"kv_lora_rank": 32, "qk_nope_head_dim": 32}
LLAMA = {"num_attention_heads": 4}
MAMBA = {"mamba_head_dim": 16}
MINISTRAL = YARN | {"llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 0.5}
WITHOUT_MAMBA = {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"}
GEMMA3 = {"layer_types": ["sliding_attention"] * 5 + ["full_attention"], "query_pre_attn_scalar": 16}
GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 21}
NOTHING_SHARED = {"num_kv_shared_layers": 0, "attention_k_eq_v": False, "hidden_size_per_layer_input": 0}
LATENT_EXPERTS = {"layers_block_type": ["mamba", "moe", "attention"], "moe_latent_size": 20}
FUSED = {"fuse_qkv": True, "fuse_gate_up_exps": True}
# name: the family, its config, and the converter's options. Each config has only what GGUF can say.
CASES = {
    "llama": ("llama", LLAMA | {"tie_word_embeddings": True}, {}),
    "llama-split": ("llama", LLAMA | {"tie_word_embeddings": True}, {"split_max_tensors": 8}),
    "llama-3": ("llama", LLAMA | {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 64}}, {}),
    "llama-fused": ("llama", LLAMA | {"attention_bias": True, "mlp_bias": True, "rope_parameters": YARN}, FUSED),
    "mistral": ("mistral", {"sliding_window": None, "rope_parameters": {"rope_type": "linear", "factor": 4.0}}, {}),
    "mixtral": ("mixtral", {}, {}),
    "ministral3": ("ministral3", {"rope_parameters": MINISTRAL}, {}),
    "smollm3": ("smollm3", {}, {}),
    "qwen2": ("qwen2", {}, {}),
    "qwen3": ("qwen3", {}, {}),
    "qwen3_moe": ("qwen3_moe", {"norm_topk_prob": True}, {}),
    "qwen3_next": ("qwen3_next", DELTA_NET | {"mlp_only_layers": []}, {}),
    "qwen3_5": ("qwen3_5_text", DELTA_NET, {}),
    "qwen3_5_moe": ("qwen3_5_moe_text", DELTA_NET, {}),
    "qwen3_5_moe-fused": ("qwen3_5_moe_text", DELTA_NET, FUSED),
    "granite": ("granite", GRANITE, {}),
    "granitemoe": ("granitemoe", GRANITE | {"seed": 1}, {}),  # with the first, two experts nearly tie
    "granite-4": ("granitemoehybrid", GRANITE | {"mamba_n_groups": 2}, {}),
    "granite-4-dense": ("granitemoehybrid", GRANITE | {"num_local_experts": 0, "num_experts_per_tok": 0}, {}),
    "granite-4-rope": ("granitemoehybrid", GRANITE | WITHOUT_MAMBA, {}),
    "gemma3": ("gemma3_text", GEMMA3 | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}, {}),
    "gemma4": ("gemma4_text", {}, {}),
    "gemma4-experts": ("gemma4_text", GEMMA_EXPERTS | NOTHING_SHARED, {}),
    "gpt_oss": ("gpt_oss", {"swiglu_limit": 7.0}, {}),
    "nemotron_h": ("nemotron_h", MAMBA | {"layers_block_type": ["mamba", "mlp", "attention", "mlp"]}, {}),
    "nemotron_h-experts": ("nemotron_h", MAMBA | LATENT_EXPERTS, {}),
    "lfm2": ("lfm2", {}, {}),
    "glm4_moe_lite": ("glm4_moe_lite", LATENT, {}),
    "deepseek_v3": ("deepseek_v3", LATENT | {"rope_parameters": YARN | {"mscale": 0.4, "mscale_all_dim": 0.4}}, {}),
}  # fmt: skip


def make_original(folder, family, fields):
    """Each matrix has one magnitude, which Q8_0 holds exactly however its blocks fall, and which compresses well."""
    make_checkpoint(folder, family, hidden_size=32, **fields)
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    for name, tensor in tensors.items():
        if tensor.ndim >= 2:
            tensors[name] = torch.copysign(127 * 2 ** (tensor.float().std() / 127).log2().round(), tensor).bfloat16()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def spell_as_published(folder):
    """The converter knows the configs of the published models, and transformers has renamed some things since."""
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] == "granitemoehybrid":
        config["layer_types"] = ["attention" if kind == "full_attention" else "mamba" for kind in config["layer_types"]]
    if config["model_type"] == "glm4_moe_lite":
        config |= {"first_k_dense_replace": 1, "num_nextn_predict_layers": 0}
    if config["model_type"] == "nemotron_h":
        letters = {"linear_attention": "M", "full_attention": "*", "mlp": "-", "moe": "E"}
        config["hybrid_override_pattern"] = "".join(letters[kind] for kind in config["layers_block_type"])
        if "moe" not in config["layers_block_type"]:
            del config["num_experts_per_tok"]
    (folder / "config.json").write_text(json.dumps(config))


def convert(folder, path, options):
    import gguf
    from conversion import get_model_class

    config = json.loads((folder / "config.json").read_text())
    converter = get_model_class(*config["architectures"])
    if config["model_type"] == "nemotron_h":  # transformers would fill in the fields of experts again
        options = options | {"hparams": config}
    converter.no_mtp = True
    model = converter(folder, gguf.LlamaFileType.MOSTLY_Q8_0, path, eager=True, model_name="tiny", **options)
    for part in (model, getattr(model, "impl", model)):  # it would look for each family's own vocabulary
        part.set_vocab, part.get_vocab_base_pre = part._set_vocab_gpt2, lambda _: "gpt-2"
    model.write()


def main(sources):
    sys.path[:0] = [sources, f"{sources}/gguf-py"]
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(ARCHIVE, "w:xz") as archive:
        (converted := Path(scratch, "converted")).mkdir()
        for name, (family, fields, options) in CASES.items():
            make_original(original := Path(scratch, name), family, fields)
            np.save(converted / f"{name}.npy", oracle(original, TOKENS))
            spell_as_published(original)
            convert(original, converted / f"{name}.gguf", options)
        for path in sorted(converted.iterdir()):
            archive.add(path, path.name)


if __name__ == "__main__":
    main(*sys.argv[1:])
