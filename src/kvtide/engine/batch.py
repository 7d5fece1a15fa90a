"""Turns scheduled chunks into the arrays of a Step."""

from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from kvtide.contract.layout import BLOCK_TOKENS, blocks_for
from kvtide.contract.step import DRAW, EDIT, Ints, Masks, PageLists, ReadBudgets, Rows, States, Step
from kvtide.engine.sampler import LogitEdits, uniform
from kvtide.engine.scheduling.policy import Chunk
from kvtide.engine.sequence import Sequence
from kvtide.kv.groups.state import StateBlocks
from kvtide.kv.table import BlockTable

_NO_EDITS = np.empty(0, EDIT)


class _Rows:
    """One group's."""

    def __init__(self) -> None:
        self._slots, self._row_counts, self._tables = array("i"), array("i"), array("i")

    def add(self, blocks: "list[int] | array[int]", rows: range, *, is_listed: bool = False) -> None:
        for row in rows:
            self._slots.append(blocks[row // BLOCK_TOKENS] * BLOCK_TOKENS + row % BLOCK_TOKENS)
        self._row_counts.append(0 if is_listed else rows.stop)
        if not is_listed:
            self._tables += array("i", blocks[: blocks_for(rows.stop)])

    def finish(self) -> Rows:
        return Rows(*(np.frombuffer(numbers, np.int32) for numbers in (self._slots, self._row_counts, self._tables)))


class _States:
    def __init__(self) -> None:
        self._blocks: list[list[int]] = []
        self._sources: list[int] = []
        self._targets: list[int] = []

    def add(self, state: StateBlocks, positions: range, known_end: int) -> None:
        source = state.source(positions.start)
        self._sources.append(len(self._blocks) if source else -1)
        self._blocks += [source] if source else []
        targets = [-1] * len(positions)
        for end, blocks in state.targets(positions.start, known_end).items():
            targets[end - 1 - positions.start] = self._sources[-1] if blocks is source else len(self._blocks)
            self._blocks += [] if blocks is source else [blocks]
        self._targets += targets

    def finish(self) -> States | None:
        parts = self._blocks, self._sources, self._targets
        return States(*(np.array(part, np.int32) for part in parts)) if self._sources else None


class _Budgets:
    def __init__(self) -> None:
        self._sequences: list[int] = []
        self._runs: list[tuple[slice, int]] = []  # of the step's tokens, each with the pages that it reads

    def add(self, sequence: int, table: BlockTable, rows: range, first_token: int) -> None:
        self._sequences.append(sequence)
        num_exact = max(0, table.skips_from - rows.start)
        self._runs.append((slice(first_token + num_exact, first_token + len(rows)), table.read_pages))

    def finish(self, num_tokens: int) -> ReadBudgets | None:
        if not self._sequences:
            return None
        pages = np.zeros(num_tokens, np.int32)
        for tokens, count in self._runs:
            pages[tokens] = count
        return ReadBudgets(pages, np.array(self._sequences, np.int32))


class Batch:
    """A chunk's draws come in this order: its scored prompt tokens, its next token, and one after each draft.
    A chunk with `logprob_token_ids` has no drafts, and in their place a draw that reports on each of those.

    `drawing` has the sequences whose chunk starts with a token that the running step chooses, each with that draw.
    """

    def __init__(self, chunks: list[Chunk[Sequence]], drawing: Mapping[Sequence, int] | None = None) -> None:
        self.chunks = chunks
        self.num_scored: list[int] = []  # for each chunk
        self.first_tokens: list[int] = []  # likewise, into the step's tokens
        self.first_draws: list[int] = []
        self.dropped: set[Sequence] = set()  # whose masks came too late, so that their chunks do not count
        self._draws: list[tuple[float, ...]] = []
        self._edits: list[NDArray[np.void]] = []
        self._masks: dict[int, Ints] = {}  # by draw
        tokens: list[int] = []
        positions: list[int] = []
        token_counts: list[int] = []
        groups: defaultdict[int, _Rows] = defaultdict(_Rows)
        states, budgets = _States(), _Budgets()
        page_lists: list[PageLists] = []
        listed_blocks: list[int] = []
        wants_gates = wants_logits = False
        drawn: dict[int, int] = {}  # by token
        draws_later = bool(drawing and any(one in drawing and one.reads_last_token for one, _, _ in chunks))
        for sequence, num_known, draft in chunks:
            kv = sequence.kv
            blocks, first_row = kv.table.blocks, kv.table.num_computed + kv.num_ahead
            rows = range(first_row, first_row + num_known + len(draft))
            start = first_row + kv.table.num_dropped
            known_end, span = start + num_known, range(start, start + len(rows))
            self.first_tokens.append(len(tokens))
            self.first_draws.append(len(self._draws))
            offset = len(tokens) - start  # from a position to its place in the batch
            if drawing and sequence in drawing:
                drawn[len(tokens)] = drawing[sequence]
                tokens.append(0)
            else:
                tokens += sequence.tokens[start:known_end]
            tokens += draft
            positions += span
            if lists := None if kv.is_dense else kv.page_lists(len(token_counts), rows):
                page_lists.append(lists)
                listed_blocks += blocks
            if blocks:
                groups[0].add(blocks, rows, is_listed=bool(lists))
            if trail := kv.trail:
                for window in trail.windows:
                    groups[window.part].add(window.blocks, span)
                if trail.state:
                    states.add(trail.state, span, known_end)
            if kv.table.skips_from < sequence.group.max_len - 1:  # its last token is never computed
                budgets.add(len(token_counts), kv.table, rows, self.first_tokens[-1])
            token_counts.append(len(rows))
            wants_gates |= kv.wants_gates
            wants_logits |= bool(sequence.group.request.forced)
            self.num_scored.append(self._score_prompt(sequence, span, offset) if start < sequence.prompt_len else 0)
            if known_end >= len(sequence.tokens) and sequence.params.max_tokens != 0:
                self._draw_all(sequence, draft, known_end - 1, offset, None if draws_later else sequence.edits)
        first, *further = (groups[part].finish() for part in range(len(groups)))
        self.step = Step(
            np.array(tokens, np.int32),
            np.array(positions, np.int32),
            first.slots,
            np.array(token_counts, np.int32),
            first.row_counts,
            first.block_tables,
            *self._finish_draws(),
            page_lists=page_lists,
            further_rows=further,
            states=states.finish(),
            read_budgets=budgets.finish(len(tokens)),
            wants_gates=wants_gates,
            wants_logits=wants_logits,
            drawn=np.array([drawn.get(at, -1) for at in range(len(tokens))], np.int32) if drawn else None,
            masks=self._finish_masks(),
            draws_later=draws_later,
            listed_blocks=listed_blocks,
        )

    @contextmanager
    def counted_as_done(self) -> Iterator[dict[Sequence, int] | None]:
        """To plan the next step while this one runs. Gives that step's `drawing`, or None if it has to wait."""
        drawing, must_wait = {}, False
        for (sequence, num_known, draft), first_draw, num_scored in zip(
            self.chunks, self.first_draws, self.num_scored, strict=True
        ):
            if not sequence.is_running:  # were it admitted again, it would take this step's result
                must_wait |= sequence in sequence.group.unfinished
            elif sequence not in self.dropped:
                sequence.kv.num_ahead = num_known
                if sequence.is_drawing:
                    drawing[sequence] = first_draw + num_scored
                    if draft or (sequence.guide and sequence.waits_for_draw):  # a draft decides where it goes on
                        must_wait = True
        try:
            yield None if must_wait else drawing
        finally:
            for chunk in self.chunks:
                chunk.sequence.kv.num_ahead = 0

    def with_draws(self) -> Step:
        """For a step with `draws_later`, once the one before it is recorded."""
        planned, positions, self._draws, self._masks = self._draws, self.step.positions.tolist(), [], {}
        ends = [*self.first_draws[1:], len(planned)]
        for (sequence, num_known, draft), first_token, first, num_scored, end in zip(
            self.chunks, self.first_tokens, self.first_draws, self.num_scored, ends, strict=True
        ):
            self._draws += planned[first : first + num_scored]
            if first + num_scored < end:
                start = positions[first_token]
                self._draw_all(sequence, draft, start + num_known - 1, first_token - start, sequence.edits)
            if sequence.guide and sequence.guide.masks is None:
                self.dropped.add(sequence)
        draws, edits = self._finish_draws()
        return self.step._replace(draws=draws, edits=edits, masks=self._finish_masks(), draws_later=False)

    def _finish_masks(self) -> Masks | None:
        return Masks(np.array([*self._masks], np.int32), np.stack([*self._masks.values()])) if self._masks else None

    def _finish_draws(self) -> tuple[NDArray[np.void], NDArray[np.void]]:
        if not self._edits:
            return np.array(self._draws, DRAW), _NO_EDITS
        # As records, NumPy would compare the fields of each.
        return np.array(self._draws, DRAW), np.concatenate([each.view(np.int32) for each in self._edits]).view(EDIT)

    def _draw_all(
        self, sequence: Sequence, draft: list[int], position: int, offset: int, edits: LogitEdits | None
    ) -> None:
        self._draw(sequence, position, offset, edits)
        for count, token in enumerate(draft, 1):
            edits = edits and edits.assuming(token)
            self._draw(sequence, position + count, offset, edits, count)

    def _score_prompt(self, sequence: Sequence, span: range, offset: int) -> int:
        first, num_logprobs = sequence.group.first_unscored, sequence.params.prompt_logprobs
        if first is None or num_logprobs is None:
            return 0
        positions = range(max(first, span.start), min(span.stop, sequence.prompt_len - 1))
        self._draws += [(offset + at, sequence.tokens[at + 1], num_logprobs, 0, 0, 1, 0, 0, 0) for at in positions]
        return len(positions)

    def _draw(
        self, sequence: Sequence, position: int, offset: int, edits: LogitEdits | None, num_guessed: int = 0
    ) -> None:
        params, forced = sequence.params, sequence.group.request.forced
        token = forced[position + 1 - sequence.prompt_len] if forced else sequence.forced_token
        if sequence.guide and sequence.guide.masks is not None:
            self._masks[len(self._draws)] = sequence.guide.masks[num_guessed]
        num_edits = 0
        if edits:
            self._edits.append(edits.after(position + 1 - sequence.prompt_len))
            num_edits = len(self._edits[-1])
        self._draws.append(
            (
                offset + position,
                -1 if token is None else token,
                0 if params.logprob_token_ids else -1 if params.logprobs is None else params.logprobs,
                num_edits,
                max(params.top_k, 0),
                params.top_p,
                params.min_p,
                params.temperature,
                uniform(sequence.seed, position) if params.temperature else 0,
            )
        )
        if params.logprob_token_ids:
            self._draws += [(offset + position, asked, 0, 0, 0, 1, 0, 0, 0) for asked in params.logprob_token_ids]
