"""GGUF files for tests: those that convert.py has made, and edited copies."""

import tarfile
from pathlib import Path

import numpy as np

from kvtide.models.checkpoints.gguf.file import Strings, read_gguf

ARCHIVE = Path(__file__).with_name("converted.tar.xz")
TOKENS = np.random.default_rng(0).integers(515, size=70).tolist()


def case_names():
    with tarfile.open(ARCHIVE) as archive:
        return [name.removesuffix(".npy") for name in archive.getnames() if name.endswith(".npy")]


def unpack(folder):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    return folder


def rewrite(source, path, metadata=None, edit=None):
    """A copy in float32 by the gguf package. `edit` gives new tensors for the old. None takes a key or tensor away."""
    import gguf  # late, since convert.py must find the converter's own

    file, tensors = read_gguf(source), {}
    for name, tensor in file.tensors.items():
        stored = np.fromfile(tensor.path, np.uint8, tensor.nbytes, offset=tensor.offset)
        kind = gguf.GGMLQuantizationType[tensor.type.name]
        tensors[name] = gguf.dequantize(stored.reshape(*tensor.shape[:-1], -1), kind)
    values = file.metadata | (metadata or {})
    writer = gguf.GGUFWriter(path, values.pop("general.architecture"))
    for key, value in values.items():
        if isinstance(value, Strings | np.ndarray | list):
            writer.add_array(key, value.read() if isinstance(value, Strings) else np.asarray(value).tolist())
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in (tensors | (edit(tensors) if edit else {})).items():
        if tensor is not None:
            writer.add_tensor(name, np.ascontiguousarray(tensor, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
