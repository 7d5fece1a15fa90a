"""Brings blocks in from one tier: probe, then fetch, check, decode and install, a batch a job."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from itertools import compress
from typing import TypeVar

import numpy as np

from kvtide.contract.blocks import BlockStore, SavedBlock
from kvtide.kv.offload.transfers.coding import Coding
from kvtide.kv.offload.transfers.connector import Connector
from kvtide.kv.offload.transfers.load import Load, Source
from kvtide.kv.offload.transfers.workers import Workers
from kvtide.kv.offload.transfers.writer import Writer
from kvtide.kv.table import Piece
from kvtide.kv.tiers import record
from kvtide.support.executor import resolve

_PROBE_STRIDE = 8
_WAKE_SECONDS = 0.01  # between two reports of mere progress. The engine's round would keep the readers from the GIL

T = TypeVar("T")


class Reader:
    """What it cannot bring, it passes on to the reader `below`."""

    def __init__(
        self,
        connector: Connector,
        workers: Workers,
        memory: BlockStore,
        wake: Callable[[], None],
        above: Sequence[Writer],
        below: "Reader | None",
    ) -> None:
        self.connector = connector
        self.workers = workers
        self._memory = memory
        self._wake, self._woke_at = wake, -math.inf
        self._below = below
        # Other blocks are promoted from the pool. Those of a lossy tier must go up as they were encoded.
        self._peers = [
            writer
            for writer in above
            if connector.is_lossy
            and not writer.connector.save
            and writer.connector.coding.identity == connector.coding.identity
        ]
        self._spare_buffers: list[list[memoryview]] = []

    @property
    def is_answering(self) -> bool:
        return self.connector.reads.allows_calls and not self.connector.cost.is_stalled

    def call(self, function: Callable[[], T]) -> Future[T]:
        """Run `function` ahead of the fetches, and wake the engine after it."""
        future: Future[T] = Future()
        self._submit(partial(resolve, future, function), urgent=True)
        return future

    def ask(self, load: Load, indices: list[int]) -> None:
        connector = self.connector
        if load.options.exact and connector.is_lossy:
            self._pass_on(load, indices)
        elif self.is_answering:
            load.route(indices, Source(connector, False))
            self._submit(partial(self._probe, load, indices, load.piece(indices[0])), urgent=True)
        else:
            self._miss(load, indices)

    def has(self, tenant: bytes, pieces: Sequence[Piece]) -> Future[bool]:
        """Whether the tier holds all of these blocks."""
        connector, answer = self.connector, Future[bool]()

        def look() -> None:
            found = False
            with connector.reads.guard(is_light=True):
                found = all(connector.contains(tenant, pieces))
            answer.set_result(found)

        if self.is_answering:
            self._submit(look)
        else:
            answer.set_result(False)
        return answer

    def _probe(self, load: Load, indices: list[int], first: Piece) -> None:
        """Find about where the stored run ends. A sample is enough, since tiers evict tails first."""
        connector, indices = self.connector, load.wanted(indices)
        if not indices:
            self._contains(load.tenant, [first])  # or a tier that was slow once would be passed over for good
            return
        last = len(indices) - 1
        sample = sorted({0, min(1, last), *range(0, last, _PROBE_STRIDE), last})
        found = self._contains(load.tenant, [load.piece(indices[at]) for at in sample])
        reach = max(compress([*sample[1:], len(indices)], found), default=0)
        likely = indices[:reach][::-1] if load.is_from_the_back else indices[:reach]
        load.route(likely, Source(connector, True))
        self._miss(load, indices[reach:])
        size = connector.fetch_blocks
        for at in range(0, reach, size):
            batch = likely[at : at + size]
            load.when_there_is_room(len(batch), partial(self._submit, partial(self._fetch, load, batch)))

    def _contains(self, tenant: bytes, pieces: Sequence[Piece]) -> Sequence[bool]:
        """It measures the latency too. A tier that fails has none of them."""
        connector, found = self.connector, [False] * len(pieces)
        if connector.reads.allows_calls:
            with connector.reads.guard(is_light=True):
                start = connector.cost.clock()
                found = connector.contains(tenant, pieces)
                connector.cost.latency.observe(connector.cost.clock() - start)
        return found

    def _fetch(self, load: Load, indices: list[int]) -> bool:
        """True if all went as expected, and more is to come."""
        connector = self.connector
        for coding in connector.codings:
            if (wanted := load.wanted(indices)) and connector.reads.allows_calls:
                buffers, pieces = self._take_buffers(), {index: load.piece(index) for index in wanted}
                with (
                    connector.reads.guard(),
                    connector.cost.fetch() as fetched,
                    self._memory.staging(0 if connector.save else len(wanted)) as staged,
                ):
                    fetched += self._read(load, pieces, coding, [*staged, *buffers][: len(wanted)])
                self._spare_buffers.append(buffers)
        if missed := load.wanted(sorted(indices)):
            self._miss(load, missed)
        return not missed and load.expects_from(connector)

    def _read(self, load: Load, pieces: dict[int, Piece], coding: Coding, buffers: list[memoryview]) -> list[int]:
        """Returns the blocks that the tier had."""
        connector = self.connector
        keys = {index: coding.key(load.tenant, piece.key, piece.part) for index, piece in pieces.items()}
        with connector.read_traffic.call() as sizes:
            records = zip(keys, connector.get(list(keys.values()), buffers), strict=True)
            found = {index: data for index, data in records if data is not None}
            sizes += map(len, found.values())
        whole, payloads = set(), {}
        for index, data in found.items():
            if isinstance(data, SavedBlock):
                load.install(index, data, connector)
                whole.add(index)
            else:
                with suppress(record.RecordError):
                    payloads[index] = record.unpack(keys[index], coding.name(pieces[index]), data)
        blocks = coding.decode(list(payloads.values()), [pieces[index] for index in payloads])
        for index, contents in zip(payloads, blocks, strict=True):
            if contents is not None:
                load.install(index, contents, connector)
                whole.add(index)
                for writer in self._peers if load.options.store and coding is connector.coding else ():
                    writer.forward(load.tenant, pieces[index], payloads[index])
        if damaged := found.keys() - whole:
            connector.count("damaged", len(damaged))
            with connector.writes.guard(is_light=True):  # so that the recomputed block takes its place
                connector.tier.delete([keys[index] for index in damaged])
        return list(found)

    def _miss(self, load: Load, indices: list[int]) -> None:
        indices = load.wanted(indices)  # those that the step has claimed are counted already
        self.connector.count("missed", len(indices))
        self._pass_on(load, indices)

    def _pass_on(self, load: Load, indices: list[int]) -> None:
        if self._below and indices:
            self._below.ask(load, indices)
        else:
            load.route(indices, None)

    def _submit(self, job: Callable[[], bool | None], *, urgent: bool = False) -> None:
        """The engine is woken after the job, unless that says that it has only made progress."""
        cost = self.connector.cost

        def run() -> None:
            is_progress = None
            try:
                is_progress = job()
            finally:
                cost.end_job()
                if not is_progress or cost.clock() >= self._woke_at + _WAKE_SECONDS:
                    self._woke_at = cost.clock()
                    self._wake()

        cost.begin_job()
        self.workers.submit(run, urgent=urgent)

    def _take_buffers(self) -> list[memoryview]:
        try:
            return self._spare_buffers.pop()
        except IndexError:
            size = record.HEADER_BYTES + max(coding.max_payload_bytes for coding in self.connector.codings)
            return [np.empty(size, np.uint8).data for _ in range(self.connector.batch_blocks)]
