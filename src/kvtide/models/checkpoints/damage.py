"""What the formats say alike of a file that is not whole."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

from kvtide.support.errors import KvtideError

LFS_POINTER = b"version https://git-lfs"
_CHUNK_BYTES = 2**16


class Placed(Protocol):
    @property
    def offset(self) -> int: ...
    @property
    def shape(self) -> tuple[int, ...]: ...


def fetch_again(path: Path) -> str:
    # In the hub's cache the path is a link, and the client would link to the same damaged file again.
    return f"delete {path.resolve() if path.is_symlink() else 'it'} and download or copy it again"


def damaged(path: Path, cause: object) -> KvtideError:
    return KvtideError(f"{path} is damaged or incomplete ({cause}); {fetch_again(path)}")


def check_filled(path: Path, tensors: Iterable[Placed]) -> None:
    """Some downloaders give a file its whole size first, so one that was stopped ends in zeros.

    A sound model may have a matrix of zeros, as merged ones do to switch a layer off. It has no two in a row.
    """
    starts = sorted(tensor.offset for tensor in tensors if sum(size > 1 for size in tensor.shape) > 1)
    if len(starts) < 2:
        return
    with path.open("rb") as file:
        for end in range(file.seek(0, os.SEEK_END), starts[-2], -_CHUNK_BYTES):
            start = file.seek(max(end - _CHUNK_BYTES, starts[-2]))
            if file.read(end - start).count(0) < end - start:
                return
    raise damaged(path, "it ends in zeros, as a stopped download does")
