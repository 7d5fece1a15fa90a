"""The sizes of what is timed, and the rates of single kernels and of packed weights."""

import time
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from kvtide.backends.torch.backend import Options, TorchBackend
from kvtide.backends.torch.batch import make_batch, pack, unpack
from kvtide.backends.torch.blocks.sketches import SketchStore
from kvtide.backends.torch.model import Model
from kvtide.backends.torch.operands import ExpertWeights, Rope, Site, Skipping
from kvtide.backends.torch.readers import Reading
from kvtide.backends.torch.weights.loading import Packer
from kvtide.backends.torch.weights.packed import Packed, Run
from kvtide.contract.layout import BLOCK_TOKENS, blocks_for
from kvtide.contract.pages import ANCHOR_TOKENS
from kvtide.models.config import ModelConfig
from kvtide.models.layers import ExpertsSpec
from kvtide.models.weights import load_weights
from tests.gpu.check.budgets import with_budgets
from tests.gpu.check.packed import random_weight
from tests.gpu.check.rig import LLAMA_8B, TINY, RandomCheckpoint, make_heads, make_pages, make_step, vary
from tests.gpu.check.serving.engine import EngineClient

_TIMED_LAYERS = 4  # together far larger than any GPU's cache


@dataclass(frozen=True)
class Size:
    config: ModelConfig
    attention: tuple[tuple[int, int], ...]  # sequences, and rows of each
    experts: tuple[int, int, int, int]  # their number, how many a token chooses, the hidden size, and their width
    batch: int
    prompt_tokens: int
    new_tokens: int
    long_prompts: tuple[int, int]
    repeats: int
    streams: int
    retention: tuple[int, int, int, int]  # requests, the tokens of a prompt and of a reply, and the budget


SIZES = {
    "8B": Size(
        LLAMA_8B,
        ((64, 2048), (1, 32_768)),
        (128, 8, 2048, 768),
        64,
        256,
        256,
        (2048, 16_384),
        3,
        256,
        (8, 2048, 64, 512),
    ),
    "tiny": Size(TINY, ((2, 200), (1, 300)), (6, 2, 48, 32), 3, 20, 4, (64, 128), 1, 3, (2, 200, 4, 128)),
}


def size_of(name, num_layers=None):
    size = SIZES[name]
    return replace(size, config=vary(size.config, num_layers=num_layers))


def seconds_of(device, work, repeats):
    """The least of a few runs, after one that is not counted."""
    times = []
    for _ in range(1 + repeats):
        device.compute.record().synchronize()
        start = time.perf_counter()
        work()
        device.compute.record().synchronize()
        times.append(time.perf_counter() - start)
    return min(times[1:])


def copy_rate(device, size):
    """Bytes read and written a second."""
    source = device.memory(2**30 if device.is_gpu else 2**20)
    return 2 * len(source) / seconds_of(device, partial(torch.empty_like(source).copy_, source), size.repeats)


def attention_rate(device, size, page_format, num_sequences, num_rows, budget=0):
    """Bytes of pages a second, in a decoding step over shuffled blocks. The time includes storing the new row.

    Under a `budget` of pages, those that are skipped count too. Their sketches are made beforehand.
    """
    config = vary(size.config, windows=(None,) * _TIMED_LAYERS)
    (pages,), spec, random = make_pages(config, page_format), config.layers[0].mixer, np.random.default_rng(0)
    layout, heads = pages.layout, make_heads(config, pages, device)
    tables = random.permutation(num_sequences * blocks_for(num_rows)).reshape(num_sequences, -1)
    blocks = device.memory(tables.size * layout.block_bytes).view(tables.size, -1)
    rows = random.standard_normal((2, *layout.shape[:2], BLOCK_TOKENS, layout.head_dim), np.float32)
    for position in range(0, num_rows, ANCHOR_TOKENS):
        block = torch.from_numpy(pages.encode_block(*rows, position).view(np.uint8).ravel())
        own = tables[:, position // BLOCK_TOKENS : (position + ANCHOR_TOKENS) // BLOCK_TOKENS]
        blocks[device.compute.upload(own.ravel())] = block.to(device.place)
    step = make_step([np.zeros(num_rows)] * num_sequences, [num_rows - 1] * num_sequences, tables)
    step = with_budgets(step, [budget] * num_sequences)
    skipping = Skipping(SketchStore(device, heads, tables.size).words) if budget else None

    def upload(find_stale):
        batch = make_batch(step, [heads.tiling])
        batch = Reading(step, find_stale).add_to(batch, heads.tiling) if budget else batch
        return unpack(device.compute.upload(pack(batch)), batch)

    first, batch = upload(lambda _, entries: entries), upload(lambda _, entries: entries[:0])
    qkv = torch.randn(num_sequences, (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_dim, device=device.place)
    angles = torch.randn(num_sequences, spec.head_dim // 2, device=device.place)
    rope, qkv = Rope(angles.cos(), angles.sin(), None, None, config.norm_eps), qkv.to(dtype_for(device))
    pool, out_of_range = blocks.view(-1, layout.page_bytes), batch.owners.new_zeros(num_sequences)
    layers = [*range(_TIMED_LAYERS)] * size.repeats**2

    def attend(batch=batch, layers=layers):
        for layer in layers:
            site = Site(heads, pool, 0, layer, spec, out_of_range, skipping=skipping)
            device.kernels.attend(qkv, rope, batch, site, None)

    attend(first, range(_TIMED_LAYERS))
    return blocks.numel() * size.repeats**2 / seconds_of(device, device.capture([attend])[0], size.repeats)


def experts_rate(device, size, num_tokens):
    """Bytes of the chosen experts' weights a second, routing included."""
    (count, top_k, hidden, width), kernels = size.experts, device.kernels
    draw = partial(torch.randn, dtype=dtype_for(device), device=device.place)
    shapes = (count, 2 * width, hidden), (count, hidden, width)
    layers = [(draw(num_tokens, count).float(), *(draw(shape) / 64 for shape in shapes)) for _ in range(_TIMED_LAYERS)]
    x, owners = draw(num_tokens, hidden), torch.zeros(num_tokens, dtype=torch.int32, device=device.place)
    residual, rounds, spec = torch.zeros_like(x), size.repeats**2, ExpertsSpec(count, top_k, width, True, ())

    def mix():
        for logits, gate_ups, downs in layers * rounds:
            routing, tile = kernels.route(logits, owners, spec), device.tiles.pick(gate_ups, num_tokens, spec)
            kernels.experts(x, routing, spec, ExpertWeights(gate_ups, downs), residual, tile)

    chosen = sum(len(kernels.route(logits, owners, spec).choices.unique()) for logits, *_ in layers)
    num_bytes = rounds * chosen * 3 * hidden * width * x.itemsize
    return num_bytes / seconds_of(device, device.capture([mix])[0], size.repeats)


def one_stream(device, size, scheme):
    """New tokens a second through the engine, and the bytes of packed weights that each reads."""

    def draw(weight, role):
        rows, columns = weight.shape
        run = Run.empty(scheme, range(rows), columns, [0], False, device.place)
        first = Packer(device.place, dtype)(random_weight(scheme, 1, columns), role)
        for array, row in zip(run.arrays, first.runs[0].arrays, strict=True):
            if array is not None:
                array.copy_(row)  # the speed does not depend on the numbers
        run.arrays.scales.mul_(0.01)  # like rows add up, and must not take keys out of range
        return Packed(weight.shape, dtype, (run,), "checkpoint")

    dtype = dtype_for(device)
    model = Model(size.config, load_weights(RandomCheckpoint(is_hollow=True), size.config, draw), device)
    client = EngineClient(TorchBackend(model, 2 + blocks_for(size.new_tokens), Options(graph_tokens=1)))
    seconds = seconds_of(
        device, partial(client.complete, [{"prompt": [1], "max_tokens": size.new_tokens, "temperature": 0}]), 1
    )
    return size.new_tokens / seconds, model.weight_bytes - model.weights.embedding.nbytes


def dtype_for(device):
    return torch.bfloat16 if device.is_gpu else torch.float32
