"""Steps for any model: a block table for each group, and recurrent state."""

from dataclasses import dataclass, field

import numpy as np

from kvtide.contract.layout import BLOCK_TOKENS, blocks_for
from kvtide.contract.step import DRAW, EDIT, NO_BLOCK, Rows, States, Step


def make_draws(token_indices, **fields):
    """Greedy draws that report their own logprob, unless `fields` (one value, or one a draw) say otherwise."""
    draws = np.zeros(len(token_indices), DRAW)
    for name, value in ({"token_index": token_indices, "forced": -1, "top_p": 1} | fields).items():
        draws[name] = value
    return draws


@dataclass(eq=False)
class Sequence:
    tables: list  # for each group
    state: list  # the blocks that its steps write it to
    source: list | None = None  # and those that the next reads it from
    length: int = 0
    snapshots: dict = field(default_factory=dict)  # by length


class Driver:
    """Deals out the pool's first blocks in random order. All that no sequence holds are NaN, as float16 and float32."""

    def __init__(self, backend, num_blocks=None, seed=0):
        self.backend, self.layout, self._free = backend, backend.layout, []
        for block in np.random.default_rng(seed).permutation(num_blocks or len(backend.pool)).tolist():
            self._release(block)

    def start(self):
        return Sequence([[] for _ in self.layout.groups], self._take(self.layout.state.num_blocks))

    def step(self, chunks, draws=None, *, snapshots=(), forget=0):
        """The step that appends tokens to sequences, given as {sequence: tokens}. Run it before you ask for the next.

        Without `draws`, each sequence's last token gets a greedy one. State is also written at the lengths in
        `snapshots`. Each sequence then forgets its last `forget` tokens, as after a rejected draft.
        """
        positions, states, sources, targets = [], [], [], []

        def number(blocks):
            states.extend([] if blocks in states else [blocks])
            return states.index(blocks)

        spans = {sequence: range(sequence.length, sequence.length + len(new)) for sequence, new in chunks.items()}
        first, *further = (self._rows(group, spans) for group in range(len(self.layout.groups)))
        for sequence, span in spans.items():
            positions.extend(span)
            sources.append(-1 if sequence.source is None else number(sequence.source))
            sequence.length = span.stop - forget
            for length in range(span.start + 1, span.stop + 1):
                if length in snapshots:
                    sequence.snapshots[length] = self._take(self.layout.state.num_blocks)
                target = sequence.snapshots.get(length) if length in snapshots else None
                if length == sequence.length:
                    sequence.source = target = target or sequence.state
                targets.append(-1 if target is None else number(target))
        counts = _ints([len(span) for span in spans.values()])
        return Step(
            _ints([token for new in chunks.values() for token in new]),
            _ints(positions),
            first.slots,
            counts,
            first.row_counts,
            first.block_tables,
            make_draws(np.cumsum(counts) - 1) if draws is None else draws,
            np.zeros(0, EDIT),
            further_rows=further,
            states=States(_ints(states), _ints(sources), _ints(targets)) if self.layout.state_arrays else None,
        )

    def logits(self, chunks, **options):
        """Run such a step. Returns, for each sequence, the logits after each of its new tokens."""
        ends = np.cumsum([len(new) for new in chunks.values()])
        step = self.step(chunks, make_draws(range(ends[-1])), **options)._replace(wants_logits=True)
        return np.split(self.backend.submit(step).result().logits.copy(), ends[:-1])

    def rewind(self, sequence, length):
        """To a snapshot from the sequence's last step, whose windows are still whole."""
        sequence.length, sequence.source = length, sequence.snapshots[length]

    def _rows(self, group, spans):
        window, slots, tables = self.layout.groups[group].window, [], []
        for sequence, span in spans.items():
            table = sequence.tables[group]
            for index in range(max(0, span.start + 1 - window) // BLOCK_TOKENS if window else 0):
                if table[index] != NO_BLOCK:
                    self._release(table[index])
                    table[index] = NO_BLOCK
            table += self._take(blocks_for(span.stop) - len(table))
            slots += (table[row // BLOCK_TOKENS] * BLOCK_TOKENS + row % BLOCK_TOKENS for row in span)
            tables += table[: blocks_for(span.stop)]
        return Rows(_ints(slots), _ints([span.stop for span in spans.values()]), _ints(tables))

    def _take(self, count):
        assert count <= len(self._free), "the pool is too small for this test"
        return [self._free.pop(0) for _ in range(count)]

    def _release(self, block):
        self.backend.blocks.write_block(block, np.full(self.layout.block.shape, 0xFFFF, np.uint16).view(np.float16))
        self._free.append(block)


def _ints(values):
    return np.array(values, np.int32)
