import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from kvtide.models.checkpoints.checkpoint import Checkpoint
from kvtide.models.checkpoints.safetensors import INDEX_FILE, SINGLE_FILE
from kvtide.support.errors import KvtideError

A = np.arange(6, dtype=np.float32).reshape(2, 3)
B = A[:1] + 10


def write_index(folder, **shards):
    (folder / INDEX_FILE).write_text(json.dumps({"weight_map": shards}))


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32])
def test_tensors_are_stacked_across_shards_in_their_own_dtype(tmp_path, dtype):
    save_file({"a": A.astype(dtype), "b": np.zeros((1, 3), dtype)}, tmp_path / "1.safetensors")
    save_file({"b": B.astype(dtype)}, tmp_path / "2.safetensors")
    write_index(tmp_path, a="1.safetensors", b="2.safetensors")
    checkpoint = Checkpoint(tmp_path)
    stacked = checkpoint.weight({"b": 1, "a": 2}, 3).values
    assert stacked.dtype == dtype
    assert stacked.tolist() == [*B.tolist(), *A.tolist()]
    assert (checkpoint.num_values, checkpoint.nbytes) == (9, stacked.nbytes)


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("absent", (2, 3), "has no weight absent"),
        ("a", (3, 2), r"a has shape \[2, 3\], not \[3, 2\]"),
        ("packed", (2, 3), "packed has dtype I8; use bf16, f16 or f32 weights"),
    ],
)
def test_a_weight_that_is_not_as_the_config_says_is_named(tmp_path, name, shape, message):
    save_file({"a": A, "packed": A.astype(np.int8)}, tmp_path / SINGLE_FILE)
    with pytest.raises(KvtideError, match=message):
        Checkpoint(tmp_path).tensor(name, shape)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:5],
        lambda data: data[:-1],
        lambda data: data + b"\0",
        lambda data: b"\xff" * 8 + data[8:],
        lambda data: data.replace(b"[2,3]", b"[9,3]"),
        lambda data: b"<!doctype html><title>Sign in</title>",
    ],
    ids=["empty", "no header", "cut short", "too long", "header size", "shape", "a web page"],
)
def test_a_damaged_file_is_named(tmp_path, damage):
    path = tmp_path / SINGLE_FILE
    save_file({"a": A}, path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(KvtideError, match=r"model\.safetensors is damaged or incomplete .*download or copy it again"):
        Checkpoint(tmp_path)


def test_two_matrices_of_zeros_at_the_end_are_a_stopped_download_and_one_is_not(tmp_path):
    zeros = np.zeros((300, 300), np.float32)
    save_file({"a": A, "b": zeros, "c": zeros[0]}, tmp_path / SINGLE_FILE)
    assert not Checkpoint(tmp_path).tensor("b", zeros.shape).any()
    save_file({"a": A, "b": zeros, "c": zeros}, tmp_path / SINGLE_FILE)
    with pytest.raises(KvtideError, match="it ends in zeros"):
        Checkpoint(tmp_path)


def test_a_clone_without_git_lfs_is_recognised(tmp_path):
    (tmp_path / SINGLE_FILE).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 269060552\n")
    with pytest.raises(KvtideError, match="git lfs pull"):
        Checkpoint(tmp_path)


def test_a_file_that_shrinks_after_opening_is_not_read_as_weights(tmp_path):
    path = tmp_path / SINGLE_FILE
    save_file({"a": A}, path)
    checkpoint = Checkpoint(tmp_path)
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(KvtideError, match="cut short"):
        checkpoint.tensor("a", (2, 3))


def test_a_folder_of_pickles_is_refused(tmp_path):
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(KvtideError, match="use a checkpoint in the safetensors format"):
        Checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("shards", "message"),
    [
        ({}, "has no weight_map"),
        ({"a": "gone.safetensors"}, r"gone\.safetensors is missing"),
        ({"a": "../other.safetensors"}, "not a safetensors file beside it"),
        ({"a": "weights.bin"}, "not a safetensors file beside it"),
        ({"a": 1}, "not a safetensors file beside it"),
    ],
)
def test_a_wrong_index_is_refused(tmp_path, shards, message):
    write_index(tmp_path, **shards)
    with pytest.raises(KvtideError, match=message):
        Checkpoint(tmp_path)
