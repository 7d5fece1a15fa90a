"""The models and settings whose blocks release 0.1.0 stored. Both write.py and the tests run them."""

import json
import shutil
from pathlib import Path

from kvtide import LLM, SamplingParams

STORED = Path(__file__).parent / "stored"
PROMPT = [3 + index**2 % 251 for index in range(200)]
API_KEY = "first-key"
COMPLETION = {"model": "tiny", "prompt": PROMPT[:70], "temperature": 0, "max_tokens": 1, "cache_salt": "pepper"}

SHAPE = {
    "vocab_size": 259,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": True,
    "eos_token_id": 2,
}
_SHORTER = {"factor": 4.0, "original_max_position_embeddings": 256}
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_SHORTER}
_TUNED_YARN = {"rope_type": "yarn", "beta_fast": 16, "beta_slow": 2, "truncate": False, "attention_factor": 1.25}
_SLIDING = {"use_sliding_window": True, "sliding_window": 48}

# A model's family, its file in stored/weights, and the other fields of its config.json.
MODELS = {
    "llama": ("llama", "plain", {}),
    "llama-biases": ("llama", "biases", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 1e-5}),
    "llama-untied": ("llama", "untied", {"tie_word_embeddings": False, "rope_theta": 100_000}),
    "llama-linear": ("llama", "plain", {"rope_scaling": {"type": "linear", "factor": 2}}),
    "llama-llama3": ("llama", "plain", {"rope_theta": 500_000.0, "rope_scaling": _LLAMA3}),
    "mistral": ("mistral", "plain", {"sliding_window": None}),
    "mistral-default-window": ("mistral", "plain", {}),
    "mistral-window": ("mistral", "plain", {"sliding_window": 48}),
    "qwen2": ("qwen2", "qkv-biases", {}),
    "qwen2-window": ("qwen2", "qkv-biases", {**_SLIDING, "max_window_layers": 1}),
    "qwen2-yarn": ("qwen2", "qkv-biases", {"rope_scaling": {"type": "yarn", **_SHORTER}}),
    "qwen3": ("qwen3", "norms", {}),
    "qwen3-biases": ("qwen3", "norms-biases", {"attention_bias": True}),
    "qwen3-window": ("qwen3", "norms", {**_SLIDING, "layer_types": ["sliding_attention", "full_attention"]}),
    "qwen3-yarn": ("qwen3", "norms", {"rope_parameters": {"rope_theta": 1e6, **_TUNED_YARN, **_SHORTER}}),
}
CALIBRATED = ("llama", "llama-linear", "llama-llama3", "qwen2-yarn")  # a calibration's name covers the RoPE
GATED = ("llama", "qwen3")

# A case's model, its tier's codec, and its other settings.
CASES = {
    **{
        f"{pool}-{codec}": ("llama", codec, {"kv_cache_dtype": pool})
        for pool in ("auto", "int8", "k8v4", "int4")
        for codec in ("raw", "int8", "int4", "sparse", "svd")
    },
    **{f"{bits}-weights": ("llama", "raw", {"quantization": bits}) for bits in ("int8", "int4")},
    "quality": ("llama", "sparse&quality=3", {}),
    "salt": ("llama", "raw", {"cache_salt": "salt"}),
    **{policy: ("llama", "raw", {"kv_retention": policy, "kv_budget": 96}) for policy in ("window", "snapkv", "dms")},
    "qwen3-dms": ("qwen3", "raw", {"kv_retention": "dms", "kv_budget": 96, "kv_cache_dtype": "int8"}),
    **{model: (model, "raw", {}) for model in list(MODELS)[1:]},
    **{f"{model}-profile": (model, "raw", {"kv_cache_dtype": "int4"}) for model in list(MODELS)[1:]},
    **{f"{model}-calibration": (model, "svd", {}) for model in CALIBRATED[1:]},
}


def make_model(parent, name):
    family, weights, fields = MODELS[name]
    folder = parent / name
    folder.mkdir(exist_ok=True)
    shutil.copy(STORED / "weights" / f"{weights}.safetensors", folder / "model.safetensors")
    shutil.copy(STORED / "tokenizer.json", folder)
    (folder / "config.json").write_text(json.dumps({"model_type": family, **SHAPE, **fields}))
    return folder


def answer(case, parent, **overrides):
    """Run a case on the tier in `parent`. Returns the cached tokens, and the logprobs of the likeliest next ones."""
    model, codec, settings = CASES[case]
    settings = {"kv_cache_memory_bytes": "1MiB", "kv_warming": False} | settings | overrides
    salt = settings.pop("cache_salt", "")
    prompt = PROMPT if "kv_retention" in settings else PROMPT[:70]
    with LLM(make_model(parent, model), kv_tier=f"{parent / 'tier'}?codec={codec}", **settings) as llm:
        (result,) = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=1, logprobs=20), cache_salt=salt)
    return result.num_cached_tokens, {str(token): each.logprob for token, each in result.outputs[0].logprobs[0].items()}
