"""A fake backend with several heads, page lists, gates and observed attention, for sequences that drop rows."""

import hashlib
import zlib
from types import SimpleNamespace

import numpy as np

from kvtide.backends.base import HostPool
from kvtide.backends.reference_sampling import sample
from kvtide.contract.layout import BLOCK_TOKENS, BlockLayout, CacheLayout, GroupLayout, blocks_for
from kvtide.kv.retention import Policies
from kvtide.kv.retention.dms import DMS
from kvtide.kv.retention.snapkv import SnapKV
from kvtide.kv.retention.window import Window
from kvtide.support.errors import StepMemoryError

VOCAB_SIZE = 24
LAYOUT = BlockLayout(num_layers=2, num_kv_heads=2, head_dim=4)
NUM_HEADS = 4
TRAINED_LENGTH = 256
POLICIES = {policy.name: policy for policy in (Window(), SnapKV(), DMS(28, "fake"))}

LEVELS = ((np.arange(256) - 128) / 37).astype(np.float16)
_LEANINGS = np.array([0, 3, -2, 1], np.float32)  # so that the heads come to keep different numbers of rows


def policies(swap_blocks=1000, **fields):
    return Policies(layout=LAYOUT, trained_length=TRAINED_LENGTH, offered=POLICIES, swap_blocks=swap_blocks, **fields)


def describe_budget(step, at):
    """What a token's rows depend on if it skips pages."""
    pages = step.read_budgets.pages[at] if step.read_budgets else 0
    assert pages <= step.positions[at] // BLOCK_TOKENS, "a token has no page to skip"
    return b" reads %d" % pages if pages else b""


class Overlapping(HostPool):
    """Stands for a backend that overlaps, once `overlaps` is set. `starves` says which steps find no memory."""

    num_ahead = 0  # steps that were submitted before the last one's result was taken
    _untaken = 0

    def starves(self, step):
        return False

    def submit(self, step):
        self.num_ahead += self._untaken > 0
        self._untaken += 1
        if step.drawn is not None:
            step = step._replace(tokens=np.where(step.drawn < 0, step.tokens, self._drawn[step.drawn]))
        self._tokens, outcome = step.tokens, []
        self._outcome = outcome
        if not step.draws_later:
            self.draw(step)

        def result():
            self._untaken -= 1
            if outcome[0] is None:
                raise StepMemoryError("no memory")
            return outcome[0]

        return SimpleNamespace(result=result)

    def draw(self, step):
        """A step that starves writes the wrong rows."""
        starves = self.starves(step)
        result = self.run(step._replace(tokens=self._tokens + starves))
        self._outcome.append(None if starves else result)
        if len(step.draws):
            self._drawn = result.tokens


class HeadsBackend(Overlapping):
    """A row names its head, its token, its position and all that the head held before it, in order."""

    weight_bytes = 0
    weight_format = "fake"

    def __init__(self, num_blocks, layout=None):
        super().__init__(layout or CacheLayout((GroupLayout(LAYOUT),)), None, num_blocks)
        self.pool[:] = np.nan
        self._rows = self.pool.reshape(-1, 2 * LAYOUT.head_dim)

    def move_rows(self, sources, targets):
        written = {target: move for move, target in enumerate(targets.tolist())}
        assert len(written) == len(targets), "two rows share a target"
        assert all(written.get(source, move) >= move for move, source in enumerate(sources.tolist())), "a row is lost"
        self._rows[targets] = self._rows[sources]

    def run(self, step):
        histories, gates = self.read_context(step)
        logits = [_logits(step.tokens[at], histories[at]) for at in step.draws["token_index"]]
        result = sample(np.array(logits, np.float32).reshape(-1, VOCAB_SIZE), step.draws, step.edits, step.masks)
        return result._replace(gate_logits=gates.reshape(-1, 2, 2) if step.wants_gates else None)

    def read_context(self, step):
        """For each token, digests of what its heads read, and its gates."""
        histories = np.zeros((len(step.tokens), NUM_HEADS), np.uint32)
        gates = np.zeros((len(step.tokens), NUM_HEADS), np.float32)
        written = []
        for tokens, head, addresses, attention, num_observers in self._heads(step):
            first_row = len(addresses) - len(tokens)
            assert not np.isnan(self._rows[addresses[:first_row]]).any(), "a row was read before it was written"
            history = zlib.crc32(self._rows[addresses[:first_row]])
            written += addresses[first_row:].tolist()
            for row, at in enumerate(tokens, first_row):
                name = b"%d %d %d %d" % (head, step.tokens[at], step.positions[at], history)
                identity = hashlib.md5(name + describe_budget(step, at)).digest()
                self._rows[addresses[row]] = LEVELS[list(identity[:8])]
                history = histories[at, head] = zlib.crc32(self._rows[addresses[row]], history)
                gates[at, head] = identity[8] % 8 + _LEANINGS[head]  # with many ties
                if tokens.stop - at <= num_observers:
                    drawn = self._rows[addresses[: row + 1], identity[9] % 2] + _LEANINGS[head] / 4
                    attention[: row + 1] += np.exp(drawn, dtype=np.float32)
        assert len(set(written)) == len(written), "two tokens share a slot"
        return histories, gates

    def _heads(self, step):
        page_lists = {lists.sequence: lists for lists in step.page_lists}
        first_token = first_block = 0
        for sequence, (count, num_rows) in enumerate(zip(step.token_counts, step.row_counts, strict=True)):
            tokens = range(first_token, first_token + count)
            blocks = step.block_tables[first_block : first_block + blocks_for(num_rows)]
            for head in range(NUM_HEADS):
                if lists := page_lists.get(sequence):
                    at = divmod(head, 2)
                    attention = lists.attention[at] if lists.num_observers else None
                    yield (
                        tokens,
                        head,
                        _addresses(lists.pages[at], lists.row_counts[at]),
                        attention,
                        lists.num_observers,
                    )
                else:
                    assert (step.slots[tokens] == _addresses(blocks, num_rows)[-count:]).all()
                    pages = blocks * self.layout.block.num_layers * LAYOUT.num_kv_heads + head
                    yield tokens, head, _addresses(pages, num_rows), None, 0
            first_token, first_block = tokens.stop, first_block + len(blocks)


def _addresses(pages, num_rows):
    return (pages[:, None] * BLOCK_TOKENS + np.arange(BLOCK_TOKENS)).ravel()[:num_rows]


def _logits(token, histories):
    logits = np.frombuffer(hashlib.sha256(histories).digest(), np.uint8, VOCAB_SIZE) / 64
    logits[(token + 1) % VOCAB_SIZE] += 3.2
    return logits
