"""The digest of a model's files. Only a first start reads them all: later ones find it in KVTIDE_HOME."""

import json
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_128, xxh3_128_hexdigest

from kvtide.support.artifacts import Artifact, default_path
from kvtide.support.errors import KvtideError

KIND, VERSION = "digest", 1
_SECOND = 10**9


class _Identity(NamedTuple):
    """Any write changes ctime, which no program can set back."""

    device: int
    inode: int
    size: int
    mtime: int
    ctime: int

    @classmethod
    def of(cls, path: Path) -> "_Identity":
        status = path.stat()
        return cls(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def is_settled(self, now: int) -> bool:
        """Whether the file system's clock has ticked since: a second write within a tick would leave no trace."""
        return now - self.ctime > (_SECOND // 10 if self.ctime % _SECOND else 2 * _SECOND)


def digest_files(paths: Sequence[Path]) -> str:
    """Of every byte: a name, a size or a sample would miss a fine-tune."""
    try:
        now, identities = time.time_ns(), [_Identity.of(path) for path in paths]
        # One note for each place, so that a file that keeps changing leaves no trail.
        name, identity = _digest([str(path.resolve()) for path in paths]), _digest(identities)
        with suppress(KvtideError, KeyError, RuntimeError):  # the last, for a user with no home
            note = Artifact.read(default_path(KIND, name), KIND, VERSION)
            if note.model == identity:
                return note.tensors["digest"].tobytes().hex()
        digest = _read_all(paths)
        if all(old.is_settled(now) and old == _Identity.of(path) for old, path in zip(identities, paths, strict=True)):
            with suppress(KvtideError, RuntimeError):  # a read-only home only costs time
                note = Artifact(KIND, VERSION, identity, {"digest": np.frombuffer(digest, np.uint8)})
                note.write(default_path(KIND, name))
    except OSError as error:
        raise KvtideError(f"cannot read {error.filename or paths[0]}: {error.strerror}; check the file") from error
    return digest.hex()


def _read_all(paths: Sequence[Path]) -> bytes:
    """At several GB/s, and without the GIL."""
    state, buffer = xxh3_128(), memoryview(bytearray(2**20))
    for path in paths:
        with path.open("rb", buffering=0) as file:
            while size := file.readinto(buffer):
                state.update(buffer[:size])
    return state.digest()


def _digest(value: object) -> str:
    return xxh3_128_hexdigest(json.dumps(value).encode())
