"""Each kind of tokenizer that the supported models have, as a folder, as ours, and as transformers reads it."""

import json

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer

from kvtide.text.tokenizer import Tokenizer
from tests.tiny import PROSE

# It writes BOS although the tokenizer adds one, trims, and refuses some conversations, as Llama's and Mistral's do.
TEMPLATE = """{{ bos_token }}
{%- for message in messages %}
    {% if message.role == 'system' and not loop.first %}{{ raise_exception('system must come first') }}{% endif %}
    {% if message.role == 'assistant' %}
        {{- ' ' + message.content | trim + eos_token }}
    {%- else %}
        {{- '[INST] ' + message.content + ' [/INST]' }}
    {%- endif %}
{% endfor %}
"""


def save_sentencepiece(folder):
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.train_from_iterator([PROSE], trainers.BpeTrainer(vocab_size=300, show_progress=False))
    trained = json.loads(tokenizer.to_str())["model"]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *trained["vocab"]]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    merges = [tuple(pair) for pair in trained["merges"]]
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    stages = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    tokenizer.decoder = decoders.Sequence(stages)
    tokenizer.enable_truncation(16)  # left over from training, as in some published checkpoints
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": {"__type": "AddedToken", "content": "<s>"},
        "eos_token": "</s>",
        "chat_template": TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="session")
def sentencepiece(tmp_path_factory):
    return save_sentencepiece(tmp_path_factory.mktemp("sentencepiece"))


@pytest.fixture(scope="session", params=["tiny_model", "sentencepiece", "smollm"])
def folder(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def tokenizer(folder):
    return Tokenizer(folder)


@pytest.fixture(scope="session")
def oracle(folder):
    return AutoTokenizer.from_pretrained(folder)
