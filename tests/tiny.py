"""Tiny random checkpoints, made by transformers, that a server can run."""

import json
from copy import deepcopy
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM

torch.set_num_threads(1)  # its threads spin while they wait for each other, which crawls on a busy machine

VOCAB_SIZE = 515
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
EOS_TOKEN_ID = 2
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
PROSE = (Path(__file__).parent / "prose.txt").read_text(encoding="utf-8")

# Sizes that no vector width divides, and a different head size or grouping in each family.
_FIELDS = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
_MULTIPLIERS = {
    "embedding_multiplier": 3,
    "attention_multiplier": 0.15,
    "residual_multiplier": 0.6,
    "logits_scaling": 2,
}
_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
_HYBRID = {"layer_types": ["attention"] * 2, "shared_intermediate_size": 45, "mamba_n_heads": 1}
_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 64.0, "original_max_position_embeddings": 32}
_FAMILIES = {
    "llama": ((72, 100, 6, 2, 16), {}),
    "mistral": ((52, 77, 4, 2, 24), {}),
    "qwen2": ((70, 93, 7, 1, 16), {}),
    "qwen3": ((44, 61, 2, 2, 64), {}),
    "granite": ((60, 83, 3, 1, 20), _MULTIPLIERS),
    "granitemoe": ((56, 37, 4, 2, 14), _MULTIPLIERS | _EXPERTS),
    "granitemoehybrid": ((68, 29, 2, 2, 34), _MULTIPLIERS | _EXPERTS | _HYBRID),
    "ministral3": ((50, 67, 4, 1, 32), {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0.3}}),
    "mixtral": ((54, 41, 6, 3, 18), _EXPERTS),
    "qwen3_moe": ((46, 59, 4, 2, 32), {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 35}),
    "smollm3": ((66, 71, 3, 3, 22), {"no_rope_layers": [0, 1], "pad_token_id": None, "tie_word_embeddings": False}),
}
FAMILIES = tuple(_FAMILIES)
VARIED_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "granitemoe")  # enough for tests of a backend's contract


def make_checkpoint(folder, family="llama", dtype=torch.bfloat16, *, seed=0, max_shard_size="1GB", **overrides):
    """Save a model with its tokenizer and chat template in `folder`, and return the folder.

    `dtype` is a torch dtype or its name; `overrides` are fields of config.json.
    """
    shape, own = _FAMILIES[family]
    settings = {
        **dict(zip(_FIELDS, shape, strict=True)),
        "vocab_size": VOCAB_SIZE,
        "num_hidden_layers": 2,
        "max_position_embeddings": 2048,
        "bos_token_id": None,
        "eos_token_id": EOS_TOKEN_ID,
    }
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings | deepcopy(own) | overrides))
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim >= 2:
            spread = 2.5 if name in ("lm_head.weight", "model.embed_tokens.weight") else 1.0
            parameter.data = noise * spread / parameter.shape[-1] ** 0.5
        else:
            parameter.data = 0.3 * noise + ("norm" in name)
    model.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    _save_tokenizer(Path(folder), model.config.vocab_size)
    return Path(folder)


def _save_tokenizer(folder, vocab_size):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([PROSE], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": SPECIAL_TOKENS[EOS_TOKEN_ID]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
