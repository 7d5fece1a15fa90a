"""Reads a batch, orders it by its prompts' prefixes, and keeps the engine full."""

import asyncio
import logging
import sqlite3
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import uvloop
from tqdm import tqdm  # type: ignore[import-untyped]

from kvtide.runtime import Runtime, load
from kvtide.runtime.intake import Intake
from kvtide.server.batch.lines import Line, answer_row, error_row, read_lines, row_id, translate
from kvtide.server.batch.output import Output
from kvtide.server.batch.spool import Spool
from kvtide.server.bridge import Bridge
from kvtide.server.http.body import parse_object
from kvtide.server.http.errors import EXPECTED, Problem, describe
from kvtide.server.reply import Job
from kvtide.server.run import calm_collector
from kvtide.server.service import Service
from kvtide.settings import ServerSettings
from kvtide.support import host
from kvtide.support.errors import EngineDeadError, InvalidRequestError, KvtideError
from kvtide.support.sizes import format_size

logger = logging.getLogger(__name__)

# The batch bounds its own queue, and nobody could ask for a stored response.
_FIXED = {"max_waiting_requests": 2**31, "max_stored_response_bytes": 0}
_KEY_BYTES = 4  # of each block's key. A collision costs only some hits
_QUEUED = 8  # lines beyond the engine's seats, so that none is empty while the next is prepared
_LOG_SECONDS = 30  # between reports of progress, where no terminal shows them
_LOG_LINE = "{desc}: {n:,} of {total:,} lines in {elapsed}, and {remaining} to go\n"


@dataclass
class Summary:
    num_lines: int = 0
    num_resumed: int = 0
    num_failed: int = 0
    first_failure: tuple[int, str] | None = None  # its line and its cause
    prompt_tokens: int = 0
    cached_tokens: int = 0


def run_batch(settings: ServerSettings, source: Path, target: Path) -> Summary:
    """Both files are checked before the model loads."""
    try:
        with closing(Spool()) as spool, ExitStack() as files:
            return _Batch(settings.model_copy(update=_FIXED), spool).run(source, target, files)
    except sqlite3.OperationalError as error:
        raise KvtideError(f"cannot keep a temporary copy of the batch: {error}; set TMPDIR to a larger disk") from error


class _Batch:
    _output: Output

    def __init__(self, settings: ServerSettings, spool: Spool) -> None:
        self._settings, self._spool, self._summary = settings, spool, Summary()

    def run(self, source: Path, target: Path, files: ExitStack) -> Summary:
        spool, summary = self._spool, self._summary
        self._read(source)
        self._output = Output(target, spool, files)
        summary.num_lines, summary.num_resumed = spool.num_lines, spool.num_rows - summary.num_failed
        if spool.num_rows < summary.num_lines:
            with closing(load(self._settings)) as runtime:
                calm_collector()
                uvloop.run(self._answer_all(runtime))
            self._output.rewrite()
        return summary

    def _read(self, source: Path) -> None:
        opening = ending = b""
        for number, text in read_lines(source, self._settings.max_body_bytes):
            opening, ending = opening or text[:1], text[-1:]
            given = None
            with suppress(InvalidRequestError):  # it is refused again when its turn comes
                given = self._parse(text).get("custom_id")
            line = Line(number, row_id(self._settings.model, text), given if isinstance(given, str) else None, text)
            if earlier := self._spool.number_of_custom_id(line.custom_id):
                line = line._replace(custom_id=None)
                problem = Problem(400, f"custom_id {str(given)[:200]!r} is also line {earlier}'s", "custom_id")
                self._spool.set_row(number, self._failure(line, problem))
            self._spool.add_line(line)
        if not self._spool.num_lines:
            raise KvtideError(f"{source} is empty; give one request on each line")
        if opening + ending == b"[]":  # each line's own error would hide the cause
            raise KvtideError(f"{source} is a JSON array; give one request on each line, as `jq -c '.[]'` writes them")

    async def _answer_all(self, runtime: Runtime) -> None:
        bridge: Bridge = Bridge(runtime.engine, self._settings.max_request_logprobs, lambda error: bridge.fail(error))
        spool, threads = self._spool, host.usable_threads()
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(threads))
        try:
            with closing(Intake(runtime)) as intake:
                service = Service(runtime, self._settings, bridge, intake)
                with _progress("Ordering", spool) as bar:
                    lines = spool.unanswered()
                    await asyncio.gather(*(self._order_each(service, lines, bar) for _ in range(2 * threads)))
                with _progress("Running", spool) as bar:
                    lines, seats = spool.by_prefix(), range(runtime.engine.config.max_num_seqs + _QUEUED)
                    await asyncio.gather(*(self._answer_each(service, lines, bar) for _ in seats))
        finally:
            bridge.thread.stop()

    async def _order_each(self, service: Service, lines: Iterator[Line], bar: tqdm) -> None:
        for line in lines:
            keys = []
            with suppress(Exception):  # it fails again when its turn comes
                keys = service.runtime.engine.prepare((await self._job(service, line)).requests[0]).table.keys()
            self._spool.set_prefix(line.number, b"".join(key[:_KEY_BYTES] for key in keys))
            bar.update()

    async def _answer_each(self, service: Service, lines: Iterator[Line], bar: tqdm) -> None:
        for line in lines:
            try:
                row = answer_row(line, await self._answer(service, line))
            except EngineDeadError:
                raise
            except Exception as error:
                if not isinstance(error, EXPECTED):
                    logger.exception("line %d failed", line.number)
                row = self._failure(line, describe(error))
            self._output.add(line.number, row)
            bar.update()

    async def _answer(self, service: Service, line: Line) -> bytes:
        job = await self._job(service, line)
        await service.constrain(job)
        with service.bridge.generate(job.requests, streamed=False) as generation:
            deltas = await generation.take()
            job.check_grammar()
        self._summary.prompt_tokens += generation.prompt_tokens
        self._summary.cached_tokens += generation.cached_tokens
        return b"".join(job.wire.whole(deltas, generation))

    async def _job(self, service: Service, line: Line) -> Job:
        return await asyncio.to_thread(lambda: translate(service, self._parse(line.text)))

    def _failure(self, line: Line, problem: Problem) -> bytes:
        summary, failure = self._summary, (line.number, problem.message)
        summary.num_failed += 1
        summary.first_failure = min(summary.first_failure or failure, failure)
        return error_row(line, problem)

    def _parse(self, text: bytes) -> dict[str, Any]:
        if len(text) > (limit := self._settings.max_body_bytes):
            message = f"the line is longer than {format_size(limit)} (--max-body-bytes)"
            raise InvalidRequestError(message, code="request_too_large")
        return parse_object(text, self._settings.max_json_depth, self._settings.max_json_values, "line")


def _progress(name: str, spool: Spool) -> tqdm:
    """The time left goes by the whole run's rate: the first request on a prefix is far slower than the rest."""
    log = {} if sys.stderr.isatty() else {"mininterval": _LOG_SECONDS, "bar_format": _LOG_LINE}
    return tqdm(desc=name, initial=spool.num_rows, total=spool.num_lines, unit="line", smoothing=0, **log)
