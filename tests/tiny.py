"""Tiny random checkpoints, made by transformers, that a server can run."""

import json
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
_SHAPES = {
    "llama": (72, 100, 6, 2, 16),
    "mistral": (52, 77, 4, 2, 24),
    "qwen2": (70, 93, 7, 1, 16),
    "qwen3": (44, 61, 2, 2, 64),
}
FAMILIES = tuple(_SHAPES)


def make_checkpoint(folder, family="llama", dtype=torch.bfloat16, *, seed=0, max_shard_size="1GB", **overrides):
    """Save a model with its tokenizer and chat template in `folder`, and return the folder.

    `dtype` is a torch dtype or its name; `overrides` are fields of config.json.
    """
    settings = {
        **dict(zip(_FIELDS, _SHAPES[family], strict=True)),
        "vocab_size": VOCAB_SIZE,
        "num_hidden_layers": 2,
        "max_position_embeddings": 2048,
        "bos_token_id": None,
        "eos_token_id": EOS_TOKEN_ID,
    }
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings | overrides))
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim == 2:
            spread = 2.5 if name in ("lm_head.weight", "model.embed_tokens.weight") else 1.0
            parameter.data = noise * spread / parameter.shape[1] ** 0.5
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
