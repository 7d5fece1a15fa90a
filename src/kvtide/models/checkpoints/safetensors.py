"""Tensors from a folder of safetensors files."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from kvtide.models.checkpoints import mxfp4
from kvtide.models.checkpoints.text_model import text_names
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
_LFS_POINTER = b"version https://git-lfs"


class _Entry(NamedTuple):
    path: Path
    offset: int
    nbytes: int  # once it is read
    dtype: str
    shape: tuple[int, ...]
    scales: "_Entry | None" = None  # of MXFP4, which is read as bfloat16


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
        self._entries = _pair_mxfp4({new: self._entries[old] for old, new in text_names(folder, self._entries).items()})
        self.nbytes = sum(entry.nbytes for entry in self._entries.values())
        self.num_values = sum(math.prod(entry.shape) for entry in self._entries.values())
        largest = max(self._entries.values(), key=lambda entry: entry.nbytes, default=None)
        self.dtype = _DTYPES.get(largest.dtype) if largest else None  # of the largest tensor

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
            if entry.scales:
                _widen_into(rest[: entry.nbytes], entry, entry.scales)
            else:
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
    """The files that hold the text model's weights, present or not. Any other file in the folder is ignored."""
    return sorted(set(_read_index(folder).values())) if _is_sharded(folder) else [folder / SINGLE_FILE]


def _pair_mxfp4(entries: dict[str, _Entry]) -> dict[str, _Entry]:
    """NAME_blocks and NAME_scales become one tensor, under the first name."""
    for name in [name for name in entries if name.endswith("_blocks")]:
        blocks, scales = entries[name], entries.get(other := name.removesuffix("blocks") + "scales")
        if not scales or {blocks.dtype, scales.dtype} != {"U8"} or len(scales.shape) != 3:
            raise KvtideError(f"{blocks.path}: {name} has no MXFP4 scales; use a bf16, f16 or f32 checkpoint")
        if blocks.shape != (*scales.shape, mxfp4.BLOCK_BYTES):
            raise KvtideError(f"{blocks.path}: {name} does not match {other}; {_fetch_again(blocks.path)}")
        shape = (*scales.shape[:2], scales.shape[2] * 2 * mxfp4.BLOCK_BYTES)
        entries[name] = blocks._replace(nbytes=4 * blocks.nbytes, dtype="BF16", shape=shape, scales=entries.pop(other))
    return entries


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
    return {name: folder / shards[name] for name in text_names(folder, shards)}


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


def _widen_into(buffer: memoryview, blocks: _Entry, scales: _Entry) -> None:
    """One expert at a time, to keep the temporaries small."""
    experts = np.frombuffer(buffer, np.uint32).reshape(blocks.shape[0], -1, mxfp4.BLOCK_BYTES)
    codes, exponents = np.empty(experts.shape[1:], np.uint8), np.empty(experts.shape[1], np.uint8)
    for index, expert in enumerate(experts):
        _read_into(codes.reshape(-1).data, blocks, index * codes.size)
        _read_into(exponents.data, scales, index * exponents.size)
        expert[:] = mxfp4.widen(codes, exponents)


def _read_into(buffer: memoryview, entry: _Entry, start: int = 0) -> None:
    try:
        with entry.path.open("rb") as file:
            file.seek(entry.offset + start)
            complete = file.readinto(buffer) == len(buffer)
    except OSError as error:
        raise KvtideError(f"cannot read {entry.path}: {error.strerror}; check the file and its disk") from error
    if not complete:
        raise KvtideError(f"{entry.path} was cut short while it was being read; {_fetch_again(entry.path)}")
