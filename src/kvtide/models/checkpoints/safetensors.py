"""Tensors from a folder of safetensors files."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from kvtide.models.checkpoints.weight import Tensor, Weight
from kvtide.support.errors import KvtideError
from kvtide.support.files import read_json

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"

_DTYPES: dict[str, np.dtype[Any]] = {
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F16": np.dtype(np.float16),
    "F32": np.dtype(np.float32),
}
_WRAPPED = re.compile(r"(?:model\.)?language_model\.(?:model\.)?(.+)")
_LFS_POINTER = b"version https://git-lfs"


class _Entry(NamedTuple):
    path: Path
    offset: int
    nbytes: int
    dtype: str
    shape: tuple[int, ...]


class Checkpoint:
    """Opening one reads only the headers. No file stays open or mapped, so only what the caller keeps is resident."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.files = weight_files(folder)
        headers = {path: _read_header(path) for path in self.files}
        if _is_sharded(folder):
            places = {name: headers[path] for name, path in _read_index(folder).items()}
            self._entries = {name: header[name] for name, header in places.items() if name in header}
        else:
            self._entries = headers[folder / SINGLE_FILE]
        self._entries = _text_model(self._entries)
        self.nbytes = sum(entry.nbytes for entry in self._entries.values())
        self.num_values = sum(math.prod(entry.shape) for entry in self._entries.values())

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return self.stack({name: shape[0]}, shape[1:])

    def weight(self, rows: Mapping[str, int], *row_shape: int) -> Weight:
        return Weight.of(self.stack(rows, row_shape))

    def stack(self, rows: Mapping[str, int], row_shape: tuple[int, ...]) -> Tensor:
        """Join tensors, given as name and number of rows, along their first axis."""
        entries = [self._entry(name, (count, *row_shape)) for name, count in rows.items()]
        if len({entry.dtype for entry in entries}) > 1:
            parts = [self.stack({name: count}, row_shape) for name, count in rows.items()]
            return np.concatenate([part.astype(np.float32) for part in parts])
        stacked = np.empty((sum(rows.values()), *row_shape), _DTYPES[entries[0].dtype])
        rest = stacked.reshape(-1).view(np.uint8).data
        for entry in entries:
            _read_into(rest[: entry.nbytes], entry)
            rest = rest[entry.nbytes :]
        return stacked

    def _entry(self, name: str, shape: tuple[int, ...]) -> _Entry:
        entry = self._entries.get(name)
        advice = "check that config.json and the weights are from the same model"
        if entry is None:
            raise KvtideError(f"{self._folder} has no weight {name}; {advice}")
        if entry.dtype not in _DTYPES:
            raise KvtideError(f"{entry.path}: {name} has dtype {entry.dtype}; use a bf16, f16 or f32 checkpoint")
        if entry.shape != shape:
            raise KvtideError(f"{entry.path}: {name} has shape {list(entry.shape)}, not {list(shape)}; {advice}")
        return entry


def weight_files(folder: Path) -> list[Path]:
    """The files that hold the weights, present or not. Any other file in the folder is ignored."""
    return sorted(set(_read_index(folder).values())) if _is_sharded(folder) else [folder / SINGLE_FILE]


def _text_model(entries: dict[str, _Entry]) -> dict[str, _Entry]:
    """Of a model that also sees images, only the text model's tensors, named as they would be without the rest."""
    inner = {match[1]: entry for name, entry in entries.items() if (match := _WRAPPED.fullmatch(name))}
    if not inner:
        return entries
    heads = {name: entry for name, entry in (entries | inner).items() if name.startswith("lm_head.")}
    return {f"model.{name}": entry for name, entry in inner.items() if name not in heads} | heads


def _is_sharded(folder: Path) -> bool:
    # As in transformers, a single file wins over an index.
    return (folder / INDEX_FILE).is_file() and not (folder / SINGLE_FILE).is_file()


def _fetch_again(path: Path) -> str:
    # In the hub's cache the path is a link, and the client would link to the same damaged file again.
    return f"delete {path.resolve() if path.is_symlink() else 'it'} and download or copy it again"


def _read_index(folder: Path) -> dict[str, Path]:
    path = folder / INDEX_FILE
    shards = read_json(path).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise KvtideError(f"{path} has no weight_map; {_fetch_again(path)}")
    for shard in shards.values():
        # Shards lie beside the index: a downloaded one must not make us fetch or read anything else.
        if not (isinstance(shard, str) and shard.isprintable() and shard.endswith(".safetensors") and "/" not in shard):
            raise KvtideError(
                f"{path} names {shard!r}, which is not a safetensors file beside it; {_fetch_again(path)}"
            )
    return {name: folder / shard for name, shard in shards.items()}


def _read_header(path: Path) -> dict[str, _Entry]:
    if not path.is_file():
        if path.name == SINGLE_FILE:
            raise KvtideError(
                f"{path.parent} has neither {SINGLE_FILE} nor {INDEX_FILE}; use a checkpoint in the safetensors format"
            )
        raise KvtideError(f"the shard {path} is missing; download or copy it again")
    try:
        with path.open("rb") as file:
            if file.peek().startswith(_LFS_POINTER):
                raise KvtideError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull` in its folder")
            # The library checks the header against the file's size. It does not tell where the tensors lie, and
            # reading through its mapping would hold each one twice.
            with safe_open(path, "numpy"):
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            data_start = file.tell()
    except SafetensorError as error:
        raise KvtideError(f"{path} is damaged or incomplete ({error}); {_fetch_again(path)}") from error
    except OSError as error:
        raise KvtideError(f"cannot read {path}: {error.strerror or error}; check its permissions") from error
    header.pop("__metadata__", None)
    entries = {}
    for name, info in header.items():
        start, end = info["data_offsets"]
        entries[name] = _Entry(path, data_start + start, end - start, info["dtype"], tuple(info["shape"]))
    return entries


def _read_into(buffer: memoryview, entry: _Entry) -> None:
    try:
        with entry.path.open("rb") as file:
            file.seek(entry.offset)
            complete = file.readinto(buffer) == entry.nbytes
    except OSError as error:
        raise KvtideError(f"cannot read {entry.path}: {error.strerror}; check the file and its disk") from error
    if not complete:
        raise KvtideError(f"{entry.path} was cut short while it was being read; {_fetch_again(entry.path)}")
