"""A Llama with random weights and a made-up vocabulary, written about as fast as memory takes it."""

import json
import math
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch

_NUMBERS = 4_194_301  # that all matrices repeat; a prime, so that their rows do not
_WRITERS = 4


class Folders(NamedTuple):
    disk: Path
    memory: Path  # for checkpoints, whose writing back would keep the disk busy while a tier is timed


@contextmanager
def scratch_folders(config):
    size = 2 * sum(math.prod(shape) for shard in _shards(config) for shape in shard.values())
    shared = Path("/dev/shm")
    has_room = shared.is_dir() and shutil.disk_usage(shared).free > 1.5 * size
    with (
        TemporaryDirectory(prefix="kvtide-gpu-check-") as disk,
        TemporaryDirectory(prefix="kvtide-gpu-check-", dir=shared if has_room else disk) as memory,
    ):
        yield Folders(Path(disk), Path(memory))


def write_checkpoint(config, folder):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    folder.mkdir()
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = [*alphabet, *(f"Ġw{number}" for number in range(len(alphabet), config.vocab_size))]
    tokenizer = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))

    count = min(_NUMBERS, config.vocab_size * config.hidden_size)
    noise = torch.randn(2 * count, generator=torch.Generator().manual_seed(0)) * config.hidden_size**-0.5
    numbers = noise.bfloat16().view(torch.int16).numpy()
    shards = {folder / f"model-{at}.safetensors": shapes for at, shapes in enumerate(_shards(config))}
    with ThreadPoolExecutor(_WRITERS) as pool:
        list(pool.map(_write_shard, shards, shards.values(), [numbers] * len(shards), range(len(shards))))
    index = {name: path.name for path, shapes in shards.items() for name in shapes}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    (folder / "config.json").write_text(json.dumps(_settings(config)))


def _settings(config):
    spec = config.layers[0].mixer
    return {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "intermediate_size": config.layers[0].feed_forward.size,
        "num_hidden_layers": config.num_layers,
        "num_attention_heads": spec.num_heads,
        "num_key_value_heads": spec.num_kv_heads,
        "head_dim": spec.head_dim,
        "rope_theta": spec.rope.theta,
        "rms_norm_eps": config.norm_eps,
        "max_position_embeddings": config.max_positions,
        "tie_word_embeddings": False,
    }


def _shards(config):
    """Each has its tensors' shapes, by name."""
    spec, hidden, width = config.layers[0].mixer, config.hidden_size, config.layers[0].feed_forward.size
    queries, keys = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
    layer = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (width, hidden),
        "mlp.up_proj": (width, hidden),
        "mlp.down_proj": (hidden, width),
    }
    yield {"model.embed_tokens.weight": (config.vocab_size, hidden)}
    yield {"model.norm.weight": (hidden,), "lm_head.weight": (config.vocab_size, hidden)}
    for at in range(config.num_layers):
        yield {f"model.layers.{at}.{name}.weight": shape for name, shape in layer.items()}


def _write_shard(path, shapes, numbers, seed):
    header, end, period = {}, 0, len(numbers) // 2
    for name, shape in shapes.items():
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + 2 * math.prod(shape)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for at, shape in enumerate(shapes.values()):
            if len(shape) == 1:
                file.write(torch.ones(shape, dtype=torch.bfloat16).view(torch.int16).numpy())
                continue
            start, size = 104_729 * (16 * seed + at) % period, math.prod(shape)
            for done in range(0, size, period):
                file.write(numbers[start : start + min(period, size - done)])
