"""A batch's output file, which is also its record of what is done."""

import fcntl
import math
import os
import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import orjson

from kvtide.server.batch.lines import ROW_START, read_lines
from kvtide.server.batch.spool import Spool
from kvtide.support.errors import KvtideError


class Output:
    """Rows are appended as they come, and put in the input's order at the end. `files` closes what it opens."""

    def __init__(self, path: Path, spool: Spool, files: ExitStack) -> None:
        if path.exists() and not path.is_file():
            raise KvtideError(f"{path} is not an ordinary file, which a batch needs in order to resume; change -o")
        self._name, self._path, self._spool, self._files = path, path.resolve(), spool, files
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._file = self._open(self._path, "ab")
        for number, text in read_lines(self._path, math.inf):
            if not self._take_over(text):
                raise KvtideError(
                    f"line {number} of {path} is no answer of this model to a line of this input, so the file is left "
                    "as it is; give another -o, or delete that line or the file"
                )
        self.rewrite()

    def add(self, number: int, row: bytes) -> None:
        self._file.write(row + b"\n")
        self._file.flush()
        self._spool.set_row(number, row)

    def rewrite(self) -> None:
        """Whole or not at all. The file before stays open, and so locked against whoever has just opened it."""
        draft = self._path.with_name(f".{self._path.name}.writing")
        self._file = self._open(draft, "wb")
        try:
            shutil.copymode(self._path, draft)
            self._file.writelines(row + b"\n" for row in self._spool.rows())
            self._file.flush()
            os.fsync(self._file.fileno())
            draft.replace(self._path)
        finally:
            draft.unlink(missing_ok=True)

    def _open(self, path: Path, mode: str) -> IO[bytes]:
        file = self._files.enter_context(path.open(mode))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise KvtideError(f"another run-batch is writing {self._name}; wait for it, or give another -o") from error
        return file

    def _take_over(self, text: bytes) -> bool:
        """Whether the row belongs to this batch. An answer is kept, and a line that failed will be tried again."""
        try:
            row = orjson.loads(text)
        except orjson.JSONDecodeError:  # a crash cuts a row short, and a power cut may leave zeros
            return ROW_START.startswith(text.rstrip(b"\0")[: len(ROW_START)])
        match row:
            case {"id": str(row_id), "error": None} if number := self._spool.number_of_id(row_id):
                self._spool.set_row(number, text)
                return True
            case {"custom_id": str() | None as custom_id, "error": {"line": int()}}:
                return custom_id is None or bool(self._spool.number_of_custom_id(custom_id))
        return False
