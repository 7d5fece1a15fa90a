"""The whole backend against the reference one, on models with several groups, recurrent state or a latent."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from numpy.testing import assert_allclose, assert_array_equal

from kvtide.backends.torch.blocks.buffer import BlockBuffer
from kvtide.contract.pages import Pages
from kvtide.contract.step import NO_BLOCK
from kvtide.models.layers import AttentionSpec, ExpertsSpec, LatentSpec, LayerSpec, MlpSpec, RecurrenceSpec, RopeSpec
from tests.backends.driver import Driver, make_draws
from tests.gpu.check.rig import TINY
from tests.gpu.check.steps import Pair, random_tokens

NUM_BLOCKS = 48
_MLP = MlpSpec(40, ("up", "down"), activation="geglu")
_EXPERTS = ExpertsSpec(6, 2, 24, True, (("router", "ups", "downs"),))
# A block is no whole number of the window's pages, and RoPE has a factor that half of the pairs must ignore.
_FULL = AttentionSpec(2, 1, 80, RopeSpec(attention_factor=1.5, partial=(20, 40)), qk_norm=True, value_norm=True)
_WINDOW = AttentionSpec(2, 1, 48, RopeSpec(theta=100), window=6, sinks=True)
_READERS = replace(_FULL, keys_from=1, value_norm=False), replace(_WINDOW, keys_from=0)
_LATENT = AttentionSpec(
    3, 1, 24, RopeSpec(partial=(4, 8)), score_scale=0.3, sinks=True, latent=LatentSpec(40, 8, 12, 10, 20)
)
_RECURRENT_LAYERS = (
    LayerSpec(RecurrenceSpec("delta_net", 4, 2, 12, 1, 8), None),
    LayerSpec(AttentionSpec(2, 1, 16, None, output_gate=True), replace(_MLP, activation="relu2")),
    LayerSpec(RecurrenceSpec("mamba2", 4, 2, 16, 2, 24, convolution_bias=True), None),
    LayerSpec(RecurrenceSpec("short_convolution", 3, 1, 48, 0, 0), None),
    LayerSpec(None, replace(_EXPERTS, activation="clamped_swiglu", clamp=(1.7, 1.0), expert_bias=True, latent_size=32)),
)
_WINDOWED_LAYERS = (LayerSpec(mixer, _MLP) for mixer in (_WINDOW, _FULL, _WINDOW, _FULL, *_READERS))
_GROUPED = replace(_EXPERTS, sigmoid_scores=True, expert_groups=(3, 2), shared_mlp=_MLP, shared_gate=True)
MODELS = {
    "windows": replace(TINY, layers=tuple(_WINDOWED_LAYERS), logit_cap=2.0),
    "state": replace(TINY, layers=_RECURRENT_LAYERS),
    "a latent": replace(TINY, layers=(LayerSpec(_LATENT, None), LayerSpec(_LATENT, _GROUPED))),
}
# The reader of the first layer's keys comes when the overflow's buffers have moved on.
_MIXERS = _FULL, *[_WINDOW] * 2, _FULL, _FULL, replace(_READERS[0], keys_from=0)
_WIDE_STATE = LayerSpec(RecurrenceSpec("mamba2", 4, 8, 32, 1, 40), None)  # in two blocks
EVERYTHING = replace(TINY, layers=(*(LayerSpec(mixer, None) for mixer in _MIXERS), _WIDE_STATE))


def checks(device):
    for (name, config), page_format in zip(MODELS.items(), ("int8", "int4", "k8v4"), strict=True):
        yield f"a model with {name}, float16", partial(check_model, device, config)
        yield f"a model with {name}, {page_format}", partial(check_format, device, config, page_format)
        # Without experts, since a router's choice may fall either way in 16 bits.
        dense = replace(config, layers=tuple(LayerSpec(layer.mixer, _MLP) for layer in config.layers))
        yield f"a model with {name}, in bfloat16", partial(check_model, device, dense, dtype=torch.bfloat16)
    yield "restoring windows and state from host memory", partial(check_restoring, device, None)
    yield "restoring windows and state from 8 bits on the device", partial(check_restoring, device, 8)
    yield "the overflow beside windows and state", partial(check_overflow, device)
    yield "the overflow in a file beside windows and state", partial(check_overflow, device, in_file=True)


class Twins:
    """Both backends get the same steps, from a driver of the reference's blocks."""

    def __init__(self, device, config, page_format="float16", dtype=torch.float32, **options):
        pair = Pair(device, config, dtype, page_format, NUM_BLOCKS, 2 * NUM_BLOCKS, **options)
        self.backend, self.reference, self.driver = pair.backend, pair.reference, Driver(pair.reference, NUM_BLOCKS)
        self.tolerance = pair.tolerance * (2 if dtype == torch.bfloat16 else 1)  # these models are deeper
        self.spoil(range(NUM_BLOCKS))
        self.backend.blocks.drain()

    def spoil(self, blocks):
        for block in blocks:
            self.backend.blocks.write_block(block, np.full(self.backend.layout.block.shape, -1, np.int16).view("f2"))

    def step(self, chunks, **options):
        draws = make_draws(range(sum(map(len, chunks.values()))))
        return self.driver.step(chunks, draws, **options)._replace(wants_logits=True)

    def run(self, chunks, **options):
        step = self.step(chunks, **options)
        return self.compare(self.backend.submit(step), step)

    def compare(self, pending, step):
        result = pending.result()
        assert_allclose(result.logits, self.reference.run(step).logits, atol=self.tolerance, equal_nan=False)
        return result.tokens


def check_model(device, config, dtype=torch.float32):
    """A prompt, a draft that is rejected, and then graphs a step ahead: the first reads a snapshot that must last."""
    twins = Twins(device, config, dtype=dtype, graph_tokens=4)
    first, second = twins.driver.start(), twins.driver.start()
    twins.run({first: random_tokens(38), second: random_tokens(2)}, snapshots=[37])
    twins.driver.rewind(first, 37)
    step = twins.step({second: random_tokens(3)}, forget=2)
    pending = twins.backend.submit(step)
    for order in ([second, first], [first]):
        following, drawn = twins.step({each: [0] for each in order}), np.arange(len(order), dtype=np.int32)
        ahead = twins.backend.submit(following._replace(drawn=drawn))
        step, pending = following._replace(tokens=twins.compare(pending, step)[drawn]), ahead
    twins.compare(pending, step)
    assert twins.backend.steps == {"eager": 1, "graph": 3}, twins.backend.steps


class _ReadOnly(Pages):
    def write(self, *_):
        return np.True_


def check_format(device, config, page_format):
    """The reference reads the rows that the backend stored: one code that fell the other way would change the rest."""
    twins = Twins(device, config, page_format)
    twins.reference.pages = [_ReadOnly(pages.layout, pages.stats) for pages in twins.reference.pages]
    sequence = twins.driver.start()
    for tokens in (random_tokens(38), [1]):
        step = twins.step({sequence: tokens})
        pending = twins.backend.submit(step)
        for block in {block for table in sequence.tables for block in table} - {NO_BLOCK}:
            twins.reference.write_block(block, twins.backend.blocks.read_block(block))
        twins.compare(pending, step)


def check_restoring(device, bits):
    """All parts leave just after a step has written them, are spoiled, and come back for the very next step."""
    twins = Twins(device, EVERYTHING, graph_tokens=1)
    pool, layout, sequence = twins.backend.blocks, twins.backend.layout, twins.driver.start()
    buffer = BlockBuffer(device, layout, 16, is_on_device=bool(bits), bits=bits)
    step = twins.step({sequence: random_tokens(64)})
    pending = twins.backend.submit(step)
    parts = {block: part for part, table in enumerate(sequence.tables) for block in table}
    parts |= {block: part for part, block in enumerate(sequence.state, len(layout.groups))}
    saved = {block: pool.save_block(buffer, block, part) for block, part in parts.items()}
    state = [pool.read_block(block).tobytes() for block in sequence.state]
    assert sum(map(len, saved.values())) == (16 - len(buffer.vacant)) * buffer.slot_bytes
    twins.spoil(parts)
    assert np.isnan(pool.read_block(sequence.state[0])).all()  # which hurries the copy stream
    for block, copy in saved.items():
        copy.restore(block)
    twins.compare(pending, step)
    twins.tolerance *= 4 if bits else 1
    twins.run({sequence: [1]}, forget=1)
    for block, contents, size in zip(sequence.state, state, layout.state.sizes, strict=True):
        assert_array_equal(pool.read_block(block).view(np.uint8).ravel()[:size], bytearray(contents[:size]))


def check_overflow(device, in_file=False):
    """The first group's blocks move there, a full one and one that is still being written."""
    twins = Twins(device, EVERYTHING, overflow_blocks=2, in_file=in_file)
    sequence, other = twins.driver.start(), twins.driver.start()
    twins.run({sequence: random_tokens(50)})
    for backend in (twins.backend, twins.reference):
        backend.blocks.copy_blocks([*zip(sequence.tables[0], [NUM_BLOCKS + 1, NUM_BLOCKS], strict=True)])
    twins.spoil(sequence.tables[0])
    sequence.tables[0] = [NUM_BLOCKS + 1, NUM_BLOCKS]
    twins.run({other: random_tokens(3), sequence: random_tokens(20)})
    twins.run({sequence: [1], other: [2]})
