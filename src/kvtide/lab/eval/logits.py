"""The exact cache's logits, which every candidate is compared with."""

import os
import shutil
import tempfile
import weakref

import numpy as np

from kvtide.contract.step import Floats
from kvtide.lab.eval.passages import Passage
from kvtide.support.errors import KvtideError
from kvtide.support.sizes import format_size

Place = tuple[Passage, int]  # in its targets
_REMEDY = "lower --passages or --scored, or set TMPDIR to another folder"


class LogitFile:
    """In a file without a name: they take the scored tokens times the vocabulary, and are read one row at a time."""

    def __init__(self, num_rows: int, vocab_size: int) -> None:
        self._folder, self._row_bytes = tempfile.gettempdir(), 4 * vocab_size
        if (needed := num_rows * self._row_bytes) > (free := shutil.disk_usage(self._folder).free):
            raise KvtideError(
                f"the exact cache's logits take {format_size(needed)} but {self._folder} has {format_size(free)} "
                f"free; {_REMEDY}"
            )
        with tempfile.TemporaryFile(prefix="kvtide-eval-") as file:
            self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self._offsets: dict[Place, int] = {}

    def __setitem__(self, place: Place, logits: Floats) -> None:
        offset, row = self._offsets.setdefault(place, len(self._offsets) * self._row_bytes), logits.tobytes()
        try:
            while row:
                count = os.pwrite(self._descriptor, row, offset)
                offset, row = offset + count, row[count:]
        except OSError as error:
            raise KvtideError(f"cannot keep logits in {self._folder} ({error.strerror}); {_REMEDY}") from error

    def get(self, place: Place) -> Floats | None:
        if (offset := self._offsets.get(place)) is None:
            return None
        return np.frombuffer(os.pread(self._descriptor, self._row_bytes, offset), np.float32)
