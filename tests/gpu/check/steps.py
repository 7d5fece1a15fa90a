"""The whole backend against the reference one: dtypes, formats, graphs, overlapped steps, restoring, the overflow."""

import tempfile
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from numpy.testing import assert_allclose, assert_array_equal

from kvtide.backends.overflow_file import OverflowFile
from kvtide.backends.reference import ReferenceBackend
from kvtide.backends.torch import portable
from kvtide.backends.torch.backend import Options, TorchBackend
from kvtide.backends.torch.blocks.buffer import BlockBuffer
from kvtide.backends.torch.blocks.pool import Uses
from kvtide.contract.blocks import HEADROOM
from kvtide.contract.step import Masks, PageLists
from kvtide.models.layers import ExpertsSpec, LayerSpec
from tests.gpu.check.rig import FORMATS, TINY, RandomCheckpoint, make_pages, make_step, small_model, vary

NUM_BLOCKS = 24
# On logits, which spread by about 1. A missing block moves them by more than 0.5.
TOLERANCES = {torch.float32: 0.02, torch.float16: 0.04, torch.bfloat16: 0.25}
VARIED = vary(
    TINY, qkv_bias=True, output_bias=True, mlp_bias=True, qk_norm=True, windows=(None, 40, None), served_positions=40
)
_EXPERTS = ExpertsSpec(5, 2, 40, True, (("router", "gate_ups", "downs"),))
_STILL = replace(TINY.layers[0].mixer, rope=None, score_scale=0.1, position_scaling=(0.3, 16))
MIXTURE = replace(TINY, layers=(LayerSpec(TINY.layers[0].mixer, _EXPERTS, 0.7), LayerSpec(_STILL, _EXPERTS, 0.7)))


def checks(device):
    for dtype in TOLERANCES:
        yield f"a ragged batch in {str(dtype).removeprefix('torch.')}", partial(check_ragged_batch, device, dtype)
    for page_format in FORMATS:
        yield f"{page_format} blocks to and from another backend", partial(check_exchange, device, page_format)
    yield "decoding from graphs, a step ahead", partial(check_decoding, device)
    yield "decoding from the overflow, a step ahead", partial(check_decoding, device, 5)
    yield "decoding a mixture of experts", partial(check_decoding, device, config=MIXTURE)
    yield "a prompt with observers and gates, from a graph", partial(check_prompt_graph, device)
    yield "decoding from packed weights", partial(check_packed, device)
    yield "reusing the blocks of a step that is running", partial(check_discarding, device)
    yield "a sequence out of range, in graphs and a step ahead", partial(check_out_of_range, device)
    yield "restoring from host memory", partial(check_restoring, device, None)
    yield "restoring from 8 bits on the device", partial(check_restoring, device, 8)
    yield "the overflow", partial(check_overflow, device)
    yield "the overflow in a file", partial(check_overflow, device, in_file=True)
    yield "the order of copies and computations", partial(check_order, device)


def make_backend(model, num_blocks, in_file=False, **options):
    """`in_file` is where the overflow lies. All of it is reserved."""
    file = None
    if in_file:
        file = OverflowFile(tempfile.gettempdir(), options["overflow_blocks"], model.layout.block_bytes)
        file.resize(file.num_blocks)
    return TorchBackend(model, num_blocks, Options(**options), file)


class Pair:
    """Runs each step on both backends, and compares the logits."""

    def __init__(
        self,
        device,
        config=TINY,
        dtype=torch.float32,
        page_format="float16",
        num_blocks=NUM_BLOCKS,
        most=NUM_BLOCKS,
        quantization=None,
        in_file=False,
        **options,
    ):
        model = small_model(config, device, dtype, page_format, quantization)
        self.backend = make_backend(model, num_blocks, in_file, **options)
        self.reference = ReferenceBackend(config, RandomCheckpoint(), most, pages=make_pages(config, page_format))
        self.tolerance = TOLERANCES[dtype]

    def submit(self, sequences, computed, tables, drawn=None):
        step = make_step(sequences, computed, tables)._replace(wants_logits=True)
        return self.backend.submit(step if drawn is None else step._replace(drawn=np.array(drawn, np.int32)))

    def run(self, sequences, computed, tables, reference_tables=None):
        return self.compare(self.submit(sequences, computed, tables), sequences, computed, reference_tables or tables)

    def compare(self, pending, sequences, computed, tables):
        result = pending.result()
        expected = self.reference.run(make_step(sequences, computed, tables)._replace(wants_logits=True))
        assert_allclose(result.logits, expected.logits, atol=self.tolerance, equal_nan=False)
        assert_array_equal(result.tokens, result.logits.argmax(axis=1))
        return result.tokens.tolist()


def random_tokens(length, seed=0):
    return np.random.default_rng([length, seed]).integers(TINY.vocab_size, size=length).tolist()


def check_ragged_batch(device, dtype):
    pair, sequences = Pair(device, VARIED, dtype), [random_tokens(length) for length in (70, 1, 34)]
    tables = [[5, 0, 9], [3], [7, 2]]
    pair.run([sequences[0][:20], sequences[2][:33]], [0, 0], tables[::2])
    pair.run(sequences, [20, 0, 33], tables)


def check_exchange(device, page_format):
    """Each goes on from a prefix that the other wrote, just as the other does."""
    pair, tokens = Pair(device, page_format=page_format), random_tokens(65)
    pair.tolerance = 0.02 if page_format == "float16" else 0.1  # the new row's codes can differ
    for writer, reader, table in ((pair.backend, pair.reference, [0, 1, 2]), (pair.reference, pair.backend, [5, 4, 3])):
        writer.submit(make_step([tokens[:64]], [0], [table]))
        for block in table[:2]:
            reader.blocks.write_block(block, writer.blocks.read_block(block))
        pair.run([tokens], [64], [table])


def check_packed(device):
    """In graphs. At eight bits a model stays near the one that it was made of."""
    pair, tokens = Pair(device, VARIED, graph_tokens=2, quantization="int8"), random_tokens(20)
    pair.tolerance = 0.15
    for computed in (0, 20, 21):
        tokens += pair.run([tokens], [computed], [[0]])
    assert pair.backend.steps["graph"] == 2


def check_decoding(device, overflow_blocks=0, config=TINY):
    """Each step is submitted before the last one's result. Sequences cross into new blocks, leave and change places."""
    pair = Pair(device, config, num_blocks=10 - overflow_blocks, graph_tokens=2, overflow_blocks=overflow_blocks)
    sequences, tables = [random_tokens(length) for length in (30, 61, 9)], [[4, 8], [1, 0, 9], [6]]
    computed = [0, 0, 0]
    pending = pair.submit(sequences, computed, tables)
    for kept in ([0, 1, 2], [2, 0, 1], [2, 1], [0, 1], [1, 0], [1]):
        lengths, kept_tables = [len(sequences[at]) for at in kept], [tables[at] for at in kept]
        ahead = pair.submit([[0] * (length + 1) for length in lengths], lengths, kept_tables, kept)
        drawn = pair.compare(pending, sequences, computed, tables)
        sequences, computed, tables, pending = [[*sequences[at], drawn[at]] for at in kept], lengths, kept_tables, ahead
    pair.compare(pending, sequences, computed, tables)
    assert overflow_blocks or pair.backend.steps == {"eager": 3, "graph": 4}, pair.backend.steps


def check_prompt_graph(device):
    """Padding changes no bit. The prompt has page lists, and a token decodes beside it."""
    config, results = vary(TINY, num_layers=1), []
    step = make_step([[5], random_tokens(35)], [0, 0], [[1], [2, 3]])
    step = step._replace(row_counts=np.int32([1, 0]), block_tables=np.int32([1]), wants_logits=True, wants_gates=True)
    for graph_tokens in (0, 48):
        backend = TorchBackend(small_model(config, device), 4, Options(graph_tokens=graph_tokens))
        backend.load_gates(np.ones((1, 2, config.hidden_size), np.float32), np.ones((1, 2), np.float32))
        lists = PageLists(1, np.int32([[[4, 6], [7, 5]]]), np.int32([[35, 35]]), 3, np.zeros((1, 2, 64), np.float32))
        result = backend.submit(step._replace(page_lists=[lists])).result()
        results.append(np.concatenate([result.logits, result.gate_logits, lists.attention], axis=None))
        assert_allclose(lists.attention.sum(axis=2), 3 * 2, rtol=0.01)  # observers, times queries to a head
    assert backend.steps == {"graph": 1}, backend.steps
    assert_allclose(*results, rtol=0, atol=1e-3 * (device.kernels is portable), equal_nan=False)


def check_discarding(device):
    """A sequence has ended while its next step runs. One of its blocks is loaded, and a prompt gets the other."""
    pair, sequences = Pair(device, graph_tokens=2), [random_tokens(40), random_tokens(7)]
    blocks, tables, loaded = pair.backend.blocks, [[0, 1], [2]], np.ones(TINY.cache.block.shape, np.float16)
    first = pair.submit(sequences, [0, 0], tables)
    second = pair.submit([[0] * 41, [0] * 8], [40, 7], tables, [0, 1])
    drawn = pair.compare(first, sequences, [0, 0], tables)
    blocks.write_block(1, loaded)
    assert_array_equal(blocks.read_block(1), loaded)  # which hurries the copy stream
    third = pair.submit([random_tokens(20)], [0], [[0]])
    pair.compare(second, [[*tokens, token] for tokens, token in zip(sequences, drawn, strict=True)], [40, 7], tables)
    pair.compare(third, [random_tokens(20)], [0], [[0]])
    assert_array_equal(blocks.read_block(1), loaded)


def check_out_of_range(device):
    """One token's embedding is NaN. Each way to run a step names the sequence that has it, in that step only."""
    backend, damaged = Pair(device, graph_tokens=4).backend, 7
    backend.model.weights.embedding[damaged] = torch.nan

    def submit(sequences, computed, tables, doomed=(), drawn=None):
        allowed = np.full((len(sequences), 10), ~(1 << damaged), np.int32)
        allowed[list(doomed)] = [1 << damaged] + [0] * 9  # these must draw it
        masks = Masks(np.arange(len(sequences), dtype=np.int32), allowed)
        return backend.submit(make_step(sequences, computed, tables)._replace(masks=masks, drawn=drawn))

    with np.errstate(all="ignore"):
        pending = [
            submit([[1, 2], [3, damaged, 4], [5]], [0, 0, 0], [[0], [1], [2]]),
            submit([[1, 2], [damaged]], [0, 0], [[0], [1]]),
            submit([[1], [2], [3]], [0, 0, 0], [[0], [1], [2]], doomed=[0]),
            submit([[3, 0], [1, 0]], [1, 1], [[2], [0]], drawn=np.array([2, 0], np.int32)),
            submit([[3, 0, 0]], [2], [[2]], drawn=np.array([0], np.int32)),
        ]
        assert [list(each.result().out_of_range) for each in pending] == [[1], [1], [], [1], []]
    assert backend.steps == {"eager": 1, "graph": 4}, backend.steps


def check_restoring(device, bits):
    """Blocks leave, are overwritten at once, and come back elsewhere for the very next step."""
    pair, tokens = Pair(device, graph_tokens=1), random_tokens(97)
    backend = pair.backend
    buffer = BlockBuffer(device, backend.layout, 3, is_on_device=bool(bits), bits=bits)
    pair.run([tokens[:96]], [0], [[0, 1, 2]])
    saved = [backend.blocks.save_block(buffer, block, 0) for block in range(3)]
    pair.run([random_tokens(96, 1)], [0], [[2, 0, 1]], [[10, 11, 12]])
    for block, copy in zip((1, 2, 5), saved, strict=True):
        copy.restore(block)
    pair.tolerance *= 3 if bits else 1
    pair.run([tokens], [96], [[1, 2, 5, 6]], [[0, 1, 2, 3]])


def check_overflow(device, in_file=False):
    """Blocks from 6 on are in host memory. Some are written there, and one is moved there."""
    pair = Pair(device, num_blocks=6, overflow_blocks=5, in_file=in_file)
    tokens, other = random_tokens(132), random_tokens(6)
    pair.run([tokens[:50]], [0], [[9, 7]])
    pair.run([other[:5], tokens[:130]], [0, 50], [[3], [9, 7, 6, 0, 1]])
    for blocks in (pair.backend.blocks, pair.reference.blocks):
        blocks.copy_blocks([(0, 10), (3, 0)])
        blocks.write_block(8, blocks.read_block(7).copy())
    pair.run([tokens, other], [130, 5], [[9, 8, 6, 10, 1], [0]])


def check_order(device, seed=0, between=lambda: None):
    """Random uses of a few blocks. Each must see what it would if every earlier one were done."""
    random, backend = np.random.default_rng(seed), Pair(device, num_blocks=4).backend
    pool, buffer = backend.blocks, BlockBuffer(device, backend.layout, 3)
    truth, kept, seen, none = [0] * 4, [], [], np.empty(0, np.int64)

    def look(block, expected, arriving):
        for layer in range(TINY.num_layers):
            with arriving(layer) if arriving else torch.no_grad():
                seen.append((device.download(pool.layer_of(pool.storage, layer)[block]), expected))

    for number in range(1, 250):
        action, (block, other) = random.integers(7), random.permutation(4)[:2].tolist()
        if action == 0:
            pool.compute(partial(pool.storage[block].fill_, number), none, np.array([block]))
            truth[block] = number
        elif action == 1:
            pool.compute_by_layer(partial(look, block, truth[block]), Uses(none, np.array([block]), none))
        elif action == 2:
            pool.copy_blocks([(other, block)])
            truth[block] = truth[other]
        elif action == 3 and number % 2:
            with pool.staging(1) as (staged,):
                staged[:] = bytes([number]) * len(staged)
                pool.write_block(block, np.frombuffer(staged[HEADROOM:], np.float16))
            truth[block] = number
        elif action == 3:
            pool.write_block(block, np.full(pool.layout.block_bytes, number, np.uint8).view(np.float16))
            truth[block] = number
        elif action == 4 and number % 3 == 0:  # seldom, since it waits for the copy stream
            assert_array_equal(pool.read_block(block).view(np.uint8), truth[block])
        elif action == 5 and (saved := pool.save_block(buffer, block, 0)):
            kept.append((saved, truth[block]))
        elif action == 6 and kept:
            saved, truth[block] = kept.pop(random.integers(len(kept)))
            saved.restore(block)
        saved = None  # so that its slot can be taken again while its copy is still to come
        between()
    pool.drain()
    for contents, expected in [*seen, *zip(pool.storage.cpu(), truth, strict=True)]:
        assert_array_equal(contents, expected)
