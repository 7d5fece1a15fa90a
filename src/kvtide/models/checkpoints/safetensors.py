"""Tensors from a folder of safetensors files."""

import json
import math
import re
from pathlib import Path

from safetensors import SafetensorError, safe_open

from kvtide.models.checkpoints.damage import LFS_POINTER, check_filled, damaged, fetch_again
from kvtide.models.checkpoints.quantized.methods import take_weights
from kvtide.models.checkpoints.quantized.module import Method
from kvtide.models.checkpoints.stored import FLOAT_TYPES, Entry, FileFloats
from kvtide.models.checkpoints.text_model import text_names
from kvtide.models.checkpoints.weight import Weight
from kvtide.support.errors import KvtideError
from kvtide.support.files import read_json

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"

_CODES = re.compile(r"(.*\.)(?:qweight|weight_packed)")


def read_tensors(folder: Path, method: Method | None) -> tuple[list[Path], dict[str, Weight | KvtideError]]:
    """A tensor that cannot be read is a fault only if the model asks for it."""
    files = weight_files(folder)
    headers = {path: _read_header(path) for path in files}
    if _is_sharded(folder):
        entries = {name: headers[path][name] for name, path in _read_index(folder).items() if name in headers[path]}
    else:
        entries = headers[folder / SINGLE_FILE]
    entries = {new: entries[old] for old, new in text_names(folder, entries).items()}
    quantized = take_weights(entries, method) if method else {}
    tensors = {name: _floats(name, entry) for name, entry in entries.items()}
    # Codes that no method has taken are why a matrix is missing.
    untaken = {match[1] + "weight": tensors[name] for name in tensors if (match := _CODES.fullmatch(name))}
    return files, {name: why for name, why in untaken.items() if isinstance(why, KvtideError)} | tensors | quantized


def weight_files(folder: Path) -> list[Path]:
    """The files that hold the text model's weights, present or not. Any other file in the folder is ignored."""
    return sorted(set(_read_index(folder).values())) if _is_sharded(folder) else [folder / SINGLE_FILE]


def _floats(name: str, entry: Entry) -> Weight | KvtideError:
    if entry.dtype not in FLOAT_TYPES:
        advice = "use bf16, f16 or f32 weights, or quantized ones with the quantization_config that describes them"
        return KvtideError(f"{entry.path}: {name} has dtype {entry.dtype}; {advice}")
    if not entry.nbytes:
        return KvtideError(f"{entry.path}: {name} is empty; {fetch_again(entry.path)}")
    rows = entry.shape[:-1]
    return Weight.whole(FileFloats(name, entry.float_type, math.prod(rows), entry.extent), *rows)


def _is_sharded(folder: Path) -> bool:
    # As in transformers, a single file wins over an index.
    return (folder / INDEX_FILE).is_file() and not (folder / SINGLE_FILE).is_file()


def _read_index(folder: Path) -> dict[str, Path]:
    path = folder / INDEX_FILE
    shards = read_json(path).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise KvtideError(f"{path} has no weight_map; {fetch_again(path)}")
    for shard in shards.values():
        # Shards lie beside the index: a downloaded one must not make us fetch or read anything else.
        if not (isinstance(shard, str) and shard.isprintable() and shard.endswith(".safetensors") and "/" not in shard):
            raise KvtideError(f"{path} names {shard!r}, which is not a safetensors file beside it; {fetch_again(path)}")
    return {name: folder / shards[name] for name in text_names(folder, shards)}


def _read_header(path: Path) -> dict[str, Entry]:
    if not path.is_file():
        if path.name == SINGLE_FILE:
            raise KvtideError(
                f"{path.parent} has neither {SINGLE_FILE} nor {INDEX_FILE}; use a checkpoint in the safetensors format"
            )
        raise KvtideError(f"the shard {path} is missing; download or copy it again")
    try:
        with path.open("rb") as file:
            if file.peek().startswith(LFS_POINTER):
                raise KvtideError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull` in its folder")
            # The library checks the header against the file's size. It does not tell where the tensors lie, and
            # reading through its mapping would hold each one twice.
            with safe_open(path, "numpy"):
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            data_start = file.tell()
    except SafetensorError as error:
        raise damaged(path, error) from error
    except OSError as error:
        raise KvtideError(f"cannot read {path}: {error.strerror or error}; check its permissions") from error
    header.pop("__metadata__", None)
    entries = {}
    for name, info in header.items():
        start, end = info["data_offsets"]
        entries[name] = Entry(path, data_start + start, end - start, info["dtype"], tuple(info["shape"]))
    check_filled(path, entries.values())
    return entries
