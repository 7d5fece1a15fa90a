"""The container: its metadata, and where each tensor lies, in one file or in numbered parts.

The `gguf` package's reader builds arrays for every token, which takes many seconds of a large vocabulary.
"""

import math
import mmap
import os
import struct
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kvtide.models.checkpoints import ggml
from kvtide.models.checkpoints.damage import LFS_POINTER, check_filled, damaged, fetch_again
from kvtide.models.checkpoints.gguf.names import part_names
from kvtide.support.errors import KvtideError

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")


class StoredTensor(NamedTuple):
    path: Path
    offset: int
    nbytes: int
    type: ggml.GgmlType
    shape: tuple[int, ...]  # the slowest axis first, as in NumPy


@dataclass(frozen=True)
class Strings:
    """An array of strings, which stays in the file until it is asked for."""

    path: Path
    offset: int
    nbytes: int
    count: int

    def __len__(self) -> int:
        return self.count

    def read(self) -> list[str]:
        """Bytes that are not UTF-8 become U+FFFD."""
        strings, end, length_at = [], 0, _LENGTH.unpack_from
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset)
                data = file.read(self.nbytes)
            for _ in range(self.count):
                start = end + 8
                end = start + length_at(data, end)[0]
                strings.append(data[start:end].decode("utf-8", "replace"))
        except (OSError, struct.error, OverflowError) as error:
            raise KvtideError(f"{self.path} changed while it was being read; start again") from error
        return strings


class GgufFile(NamedTuple):
    parts: tuple[Path, ...]
    metadata: dict[str, Any]  # each a bool, int, float, str, read-only NumPy array or Strings
    tensors: dict[str, StoredTensor]

    @property
    def path(self) -> Path:
        return self.parts[0]


def is_gguf(path: Path) -> bool:
    """Of what `hub.locate` returns: any other model is a folder."""
    return path.is_file()


def read_gguf(path: Path) -> GgufFile:
    """`path` is any of the parts."""
    paths = tuple(map(path.with_name, part_names(path.name)))
    try:
        states = tuple((one.st_ino, one.st_size, one.st_mtime_ns, one.st_ctime_ns) for one in map(os.stat, paths))
        return _read_parts(paths, states)
    except FileNotFoundError as error:
        raise KvtideError(f"{error.filename} is missing; put all of the model's parts in one folder") from error
    except OSError as error:
        raise KvtideError(f"cannot read {error.filename or path}: {error.strerror}; check its permissions") from error


def read_header(name: str, start: bytes) -> GgufFile | None:
    """Of a file that is elsewhere, if these first bytes hold all of it."""
    try:
        return _Parser(Path(name), start).parse() if start.startswith(b"GGUF") else None
    except EOFError:
        return None


@lru_cache(maxsize=2)  # a start asks for the config, the tokenizer and the weights; `_states` tells of a change
def _read_parts(paths: tuple[Path, ...], _states: object) -> GgufFile:
    parts = [_read_part(path) for path in paths]
    for index, part in enumerate(parts):
        number, count = part.metadata.get("split.no", 0), part.metadata.get("split.count", 0)
        if type(number) is not int or type(count) is not int:
            raise damaged(part.path, "its part has no number")
        if (number, count or 1) != (index, len(parts)):
            name = f"NAME-{number + 1:05}-of-{count:05}.gguf" if count > 1 else "NAME.gguf"
            raise KvtideError(
                f"{part.path} is part {number + 1} of {count or 1}; name it {name}, and keep a model's parts together"
            )
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    stated = parts[0].metadata.get("split.tensors.count", len(tensors))
    if type(stated) is not int or not stated == len(tensors) == sum(len(part.tensors) for part in parts):
        raise KvtideError(f"the parts of {paths[0]} are not those of one model; download all of them again")
    return GgufFile(paths, parts[0].metadata, tensors)


def _read_part(path: Path) -> GgufFile:
    with path.open("rb") as file:
        start = file.read(len(LFS_POINTER))
        if start == LFS_POINTER:
            raise KvtideError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull` in its folder")
        if not start:
            raise damaged(path, "it is empty")
        if not start.startswith(b"GGUF"):
            if path.suffix.lower() == ".gguf":
                raise KvtideError(f"{path} is not a GGUF file, despite its name; {fetch_again(path)}")
            raise KvtideError(f"{path} is not a GGUF file; give one, or a folder with config.json and safetensors")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                part, size = _Parser(path, data).parse(), len(data)
            except EOFError:
                raise damaged(path, "its header runs past its end") from None
    spans = sorted((tensor.offset, tensor.offset + tensor.nbytes) for tensor in part.tensors.values())
    if any(end > following for (_, end), (following, _) in pairwise(spans)):
        raise damaged(path, "its tensors overlap")
    if spans and spans[-1][1] > size:
        raise damaged(path, f"it has {size:,} bytes of {spans[-1][1]:,}")
    check_filled(path, part.tensors.values())
    return part


class _Parser:
    """Every count is held against the bytes that are left, before anything is made of it."""

    def __init__(self, path: Path, data: mmap.mmap | bytes) -> None:
        self._path, self._data, self._at = path, data, len(b"GGUF")

    def parse(self) -> GgufFile:
        if (version := self._number("I")) not in (2, 3):
            kind = "big-endian GGUF" if version and not version & 0xFFFF else f"GGUF version {version}"
            raise KvtideError(f"{self._path} is {kind}; use a little-endian file of version 2 or 3")
        num_tensors, num_values = self._count(least_bytes=24), self._count(least_bytes=13)
        metadata: dict[str, Any] = {}
        for _ in range(num_values):
            key = self._name(metadata)
            metadata[key] = self._value()
        tensors: dict[str, StoredTensor] = {}
        for _ in range(num_tensors):
            name = self._name(tensors)
            tensors[name] = self._tensor(name)
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise damaged(self._path, "its alignment is no power of two")
        start = self._at + -self._at % alignment
        tensors = {name: tensor._replace(offset=start + tensor.offset) for name, tensor in tensors.items()}
        return GgufFile((self._path,), metadata, tensors)

    def _tensor(self, name: str) -> StoredTensor:
        """With its offset from the start of the data."""
        if (num_axes := self._number("I")) > 4:
            raise damaged(self._path, f"{name} has {num_axes} axes")
        sizes = [self._number("Q") for _ in range(num_axes)] or [1]
        if not (kind := ggml.TYPES.get(number := self._number("I"))):
            raise KvtideError(
                f"{self._path}: {name} has the tensor type {ggml.NAMES.get(number, number)}, which is not supported; "
                "choose another quantization of the model, such as Q4_K_M or Q8_0"
            )
        if sizes[0] % kind.block or not all(sizes):
            raise damaged(self._path, f"the rows of {name} are not whole blocks of {kind.name}")
        nbytes = math.prod(sizes) // kind.block * kind.block_bytes
        return StoredTensor(self._path, self._number("Q"), nbytes, kind, tuple(reversed(sizes)))

    def _value(self) -> Any:
        if (kind := self._number("I")) == _STRING:
            return self._string()
        if kind != _ARRAY:
            return self._number(self._format(kind))
        if (kind := self._number("I")) == _STRING:
            return self._strings()
        dtype = np.dtype("<" + self._format(kind))
        return np.frombuffer(self._take(self._number("Q") * dtype.itemsize), dtype)

    def _strings(self) -> Strings:
        count = self._count(least_bytes=8)
        data, length_at, start = self._data, _LENGTH.unpack_from, self._at
        end = start
        try:
            for _ in range(count):
                end += 8 + length_at(data, end)[0]
        except (struct.error, OverflowError):
            end = len(data) + 1
        self._require(end - start)
        self._at = end
        return Strings(self._path, start, end - start, count)

    def _format(self, kind: int) -> str:
        if kind not in _NUMBERS:  # llama.cpp does not read arrays of arrays either
            raise damaged(self._path, f"a value has the type {kind}")
        return _NUMBERS[kind]

    def _name(self, earlier: dict[str, Any]) -> str:
        name = self._string(longest=2**16 - 1)
        if not name.isprintable() or name in earlier:
            raise damaged(self._path, f"the name {name[:80]!r} is garbled or repeated")
        return name

    def _string(self, longest: int = 2**30) -> str:
        if (length := self._count(least_bytes=1)) > longest:
            raise damaged(self._path, f"a string has {length:,} bytes")
        return self._take(length).decode("utf-8", "replace")

    def _count(self, least_bytes: int) -> int:
        count: int = self._number("Q")
        self._require(count * least_bytes)
        return count

    def _number(self, code: str) -> Any:
        return struct.unpack("<" + code, self._take(struct.calcsize("<" + code)))[0]

    def _take(self, nbytes: int) -> bytes:
        self._require(nbytes)
        self._at += nbytes
        return self._data[self._at - nbytes : self._at]

    def _require(self, nbytes: int) -> None:
        if self._at + nbytes > len(self._data):
            raise EOFError
