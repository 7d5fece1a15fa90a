"""The container, whole and damaged."""

import random
import shutil
import struct
import tracemalloc

import gguf
import numpy as np
import pytest

from kvtide.models.checkpoints.checkpoint import Checkpoint
from kvtide.models.checkpoints.gguf.file import Strings, read_gguf, read_header
from kvtide.models.checkpoints.hub import locate
from kvtide.models.config import ModelConfig
from kvtide.support.errors import KvtideError


@pytest.fixture
def parts(converted, tmp_path):
    return [tmp_path / shutil.copy(path, tmp_path) for path in sorted(converted.glob("llama-split-*"))]


def test_it_reads_what_the_gguf_package_reads(converted):
    ours, theirs = read_gguf(converted / "gemma4.gguf"), gguf.GGUFReader(converted / "gemma4.gguf")
    assert {
        key: value.read() if isinstance(value, Strings) else np.asarray(value).tolist()
        for key, value in ours.metadata.items()
    } == {key: field.contents() for key, field in theirs.fields.items() if not key.startswith("GGUF.")}
    assert {name: (one.offset, one.nbytes, one.type.name, one.shape[::-1]) for name, one in ours.tensors.items()} == {
        one.name: (one.data_offset, one.n_bytes, one.tensor_type.name, tuple(one.shape)) for one in theirs.tensors
    }


def test_a_file_is_parsed_once_until_it_changes(converted, tmp_path):
    path = tmp_path / shutil.copy(converted / "llama.gguf", tmp_path)
    assert read_gguf(path) is read_gguf(path)
    shutil.copy(converted / "qwen2.gguf", path)
    assert read_gguf(path).metadata["general.architecture"] == "qwen2"


def with_type(data, number):
    at = data.index(b"token_embd.weight") + len(b"token_embd.weight") + 4 + 2 * 8
    return data[:at] + struct.pack("<I", number) + data[at + 4 :]


DAMAGE = {
    r"incomplete \(it has [\d,]+ bytes of [\d,]+\); delete it and download": lambda data: data[:-1000],
    "incomplete .its header runs past its end": lambda data: data[:3000],
    "its header runs past": lambda data: data[:8] + struct.pack("<Q", 2**60) + data[16:],
    "it ends in zeros, .*; delete it": lambda data: data[: len(data) // 2].ljust(len(data), b"\0"),
    "it is empty": lambda _: b"",
    "is not a GGUF file, despite its name": lambda _: b"<html>",
    "is a Git LFS pointer": lambda _: b"version https://git-lfs.github.com/spec/v1\n",
    "is GGUF version 1; use": lambda data: b"GGUF\1\0\0\0" + data[8:],
    "is big-endian": lambda data: b"GGUF\0\0\0\3" + data[8:],
    "token_embd.weight has the tensor type IQ2_XXS, .* such as Q4_K_M": lambda data: with_type(data, 16),
    "token_embd.weight has the tensor type 999, ": lambda data: with_type(data, 999),
    "not whole blocks of Q4_K": lambda data: with_type(data, 12),
    "its tensors overlap": lambda data: with_type(data, 0),
}


@pytest.mark.parametrize(("message", "damage"), DAMAGE.items(), ids=range(len(DAMAGE)))
def test_damage_is_named(converted, tmp_path, message, damage):
    (path := tmp_path / "m.gguf").write_bytes(damage((converted / "llama.gguf").read_bytes()))
    with pytest.raises(KvtideError, match=message):
        locate(str(path))


def test_a_missing_part_is_named(parts):
    parts[1].unlink()
    with pytest.raises(KvtideError, match=f"{parts[1].name} is missing; put all"):
        locate(str(parts[0]))


def test_a_part_under_another_name_is_named(parts, tmp_path):
    with pytest.raises(KvtideError, match=r"is part 2 of 3; name it NAME-00002-of-00003\.gguf"):
        locate(shutil.copy(parts[1], str(tmp_path / "model.gguf")))
    shutil.copy(parts[2], parts[1])
    with pytest.raises(KvtideError, match=f"{parts[1].name} is part 3 of 3"):
        locate(str(parts[0]))


def test_a_folder_serves_if_it_holds_one_model(converted, parts, tmp_path):
    for name in ("mmproj-F16.gguf", "._llama.gguf", "config.json"):
        (tmp_path / name).touch()
    assert locate(str(tmp_path)) == parts[0]
    shutil.copy(converted / "qwen2.gguf", tmp_path)
    with pytest.raises(KvtideError, match=f"has 2 GGUF models; give the path of one of {parts[0].name}, qwen2.gguf"):
        locate(str(tmp_path))
    (tmp_path / "model.safetensors").touch()
    assert locate(str(tmp_path)) == tmp_path


@pytest.mark.parametrize("name", ["llama-3", "qwen3_5", "gemma4", "deepseek_v3", "granite-4", "nemotron_h-experts"])
def test_a_garbled_header_gives_a_model_or_one_line_and_takes_little_memory(converted, tmp_path, name):
    draw, data, refusals = random.Random(name), (converted / f"{name}.gguf").read_bytes(), set()
    file = read_gguf(converted / f"{name}.gguf")
    names = [key.encode() for key in (*file.metadata, *draw.sample(list(file.tensors), 10))]
    # The numbers after each name are those that matter, and most of the header is the vocabulary.
    places = [data.index(struct.pack("<Q", len(key)) + key) + 8 + len(key) for key in names]
    for attempt in range(40):
        garbled, path = bytearray(data), tmp_path / f"{attempt}.gguf"
        at = draw.choice([8, *places]) + draw.choice([0, 4, 4, 4, 4, 8, 12, 20, 24])
        garbled[at : at + 4] = struct.pack("<I", draw.choice([0, 1, 3, 6, 2**30, 2**32 - 1, draw.getrandbits(32)]))
        path.write_bytes(garbled[: draw.choice([None] * 9 + [draw.randrange(len(data))])])
        tracemalloc.start()
        try:
            read_header("start", bytes(garbled[:5000]))
            ModelConfig.read(path), Checkpoint(path)
        except KvtideError as error:
            refusals.add(str(error).removeprefix(str(path)))
        finally:
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        assert peak < 2**22
    assert len(refusals) > 5
    assert all("\n" not in message and "; " in message for message in refusals)
