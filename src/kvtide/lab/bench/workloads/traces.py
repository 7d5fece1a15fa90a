"""Read request traces: Mooncake's JSON Lines and Azure's CSV."""

import csv
import math
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from kvtide.support.errors import KvtideError
from kvtide.support.files import read_text

HASH_BLOCK_TOKENS = 512
"""How many prompt tokens one Mooncake hash id stands for."""

MAX_TOKENS = 10_000_000
"""No model has a longer context, so a greater length is a fault and would only fill the memory."""

_AZURE_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
_DATE_FORMATS = ("%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%m/%d/%Y", "%d/%m/%Y")
_TIME_FORMATS = ("%H:%M:%S", "%H:%M:%S.%f", "%I:%M:%S %p", "%I:%M:%S.%f %p")


@dataclass(frozen=True, slots=True)
class TraceRequest:
    arrival_s: float
    input_length: int
    output_length: int
    hash_ids: tuple[int, ...] = ()
    """One id for each block of the prompt, the last of which may be partial. Equal ids mean equal prefixes."""


def read_trace(path: Path) -> list[TraceRequest]:
    """The requests of a trace in either format, in order of arrival, the first at 0 s."""
    lines = read_text(path).split("\n")
    first_line = next((line for line in map(str.strip, lines) if line), "")
    is_json = first_line.startswith("{") or path.suffix.lower() in (".jsonl", ".json")
    requests = _read_mooncake(path, lines) if is_json else _read_azure(path, lines)
    if not requests:
        raise KvtideError(f"{path} holds no requests; give a Mooncake JSONL or Azure CSV trace")
    return from_zero(requests)


def from_zero(requests: list[TraceRequest]) -> list[TraceRequest]:
    """Sort by arrival, and move the first arrival to 0 s."""
    ordered = sorted(requests, key=lambda request: request.arrival_s)
    return [replace(request, arrival_s=round(request.arrival_s - ordered[0].arrival_s, 6)) for request in ordered]


class _MooncakeLine(BaseModel):
    timestamp: Annotated[float, Field(allow_inf_nan=False)]
    input_length: Annotated[int, Field(ge=0, le=MAX_TOKENS)]
    output_length: Annotated[int, Field(ge=0, le=MAX_TOKENS)]
    hash_ids: tuple[Annotated[int, Field(ge=0)], ...]


def _read_mooncake(path: Path, lines: list[str]) -> list[TraceRequest]:
    requests = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            row = _MooncakeLine.model_validate_json(line)
        except ValidationError as error:
            fault = error.errors()[0]
            cause = f"{fault['loc'][0]}: {fault['msg']}" if fault["loc"] else "not a complete JSON object"
            raise KvtideError(
                f"{path}, line {number}: {cause}; each line of a Mooncake trace is one object with timestamp, "
                "input_length, output_length and hash_ids"
            ) from error
        num_blocks = math.ceil(row.input_length / HASH_BLOCK_TOKENS)
        if len(row.hash_ids) != num_blocks:
            raise KvtideError(
                f"{path}, line {number}: {len(row.hash_ids)} hash_ids for an input_length of {row.input_length}; "
                f"give {num_blocks}, one for each {HASH_BLOCK_TOKENS} tokens"
            )
        requests.append(TraceRequest(row.timestamp / 1000, row.input_length, row.output_length, row.hash_ids))
    return requests


def _read_azure(path: Path, lines: list[str]) -> list[TraceRequest]:
    header_line, delimiter, names = _find_header(path, lines)
    columns = [names.index(name.lower()) for name in _AZURE_COLUMNS]
    rows = csv.reader(lines[header_line:], delimiter=delimiter, skipinitialspace=True, strict=True)
    requests = []
    try:
        for row in rows:
            cells = [cell.strip() for cell in row]
            if not any(cells):
                continue
            if len(cells) <= max(columns) or any(cells[len(names) :]):
                raise ValueError(f"{len(cells)} cells under a header of {len(names)}; repair or remove the line")
            arrival, context, generated = (cells[column] for column in columns)
            requests.append(TraceRequest(_seconds(arrival), _count(context), _count(generated)))
    except (ValueError, csv.Error) as error:
        raise KvtideError(f"{path}, line {header_line + rows.line_num}: {error}") from error
    return requests


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """The header's line number, delimiter and plain column names. Spreadsheets may put a title above it."""
    wanted = {name.lower() for name in _AZURE_COLUMNS}
    for number, line in enumerate(lines[:20], 1):
        for delimiter in ",;\t|":
            names = [re.sub(r"[\W_]", "", cell).lower() for cell in line.split(delimiter)]
            if wanted <= set(names):
                return number, delimiter, names
    raise KvtideError(
        f"{path}, line 1: found no header with {', '.join(_AZURE_COLUMNS)}; give an Azure CSV or Mooncake JSONL trace"
    )


def _count(text: str) -> int:
    if whole := re.fullmatch(r"(\d+)([.,]00?)?", text):
        count = int(whole[1])
    # "2.000" is two in one country and two thousand in the next.
    elif re.fullmatch(r"\d{1,3}([.,'\s]\d{3})+", text) and not re.fullmatch(r"\d+[.,]000", text):
        count = int(re.sub(r"\D", "", text))
    elif re.fullmatch(r"\d+([.,]\d+)?[eE][+-]?\d{1,3}", text) and (value := Decimal(text.replace(",", "."))) == int(
        value
    ):
        count = int(value)
        if count and int(value.as_tuple().exponent) > 0:  # 1.31E+03 is anything from 1,305 to 1,314
            raise ValueError(
                f"{text!r} has lost its last digits; use the original trace, or format the column as whole numbers "
                "and save it again"
            )
    else:
        raise ValueError(f"cannot read {text!r} as a number of tokens; write a whole number in digits only")
    if count > MAX_TOKENS:
        raise ValueError(f"{count:,} tokens is over the limit of {MAX_TOKENS:,}; repair or remove the line")
    return count


def _seconds(text: str) -> float:
    # Without its seconds, which spreadsheets like to drop, a time says nothing about the gaps between arrivals.
    readings = _read_time(text) if re.search(r"\d:\d\d:\d\d", text) else set()
    if len(readings) != 1:
        cause = "could be day first or month first" if readings else "is not a date with a time to the second"
        raise ValueError(f"{text!r} {cause}; write it as 2023-11-16 18:15:46.68")
    moment = readings.pop()
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _read_time(text: str) -> set[datetime]:
    """Every moment that the text could mean."""
    with suppress(ValueError):
        return {datetime.fromisoformat(text)}
    text = re.sub(r"(:\d\d)[.,](\d{1,6})\d*", r"\1.\2", text)
    readings = set()
    for date_format in _DATE_FORMATS:
        for time_format in _TIME_FORMATS:
            with suppress(ValueError):
                readings.add(datetime.strptime(text, f"{date_format} {time_format}"))
    return readings
