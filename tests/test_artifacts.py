import numpy as np
import pytest

from kvtide.support.artifacts import Artifact, default_path
from kvtide.support.errors import KvtideError

BASIS = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.fixture
def stored(tmp_path):
    path = tmp_path / "new" / "basis.safetensors"
    Artifact("calibration", 1, "abc", {"basis": BASIS.T, "step": np.array(2.0)}, {"text": "tides"}).write(path)
    return path


def test_it_reads_back_whole(stored):
    read = Artifact.read(stored, "calibration", 1)
    assert (read.model, read.notes, read.tensors["step"]) == ("abc", {"text": "tides"}, 2)
    assert np.array_equal(read.tensors["basis"], BASIS.T)
    assert list(stored.parent.iterdir()) == [stored]


def test_the_digest_follows_the_contents_and_not_the_notes():
    digest = Artifact("gates", 1, "abc", {"basis": BASIS}).digest
    assert digest == Artifact("gates", 1, "abc", {"basis": BASIS.copy()}, {"steps": "9"}).digest
    assert digest != Artifact("gates", 1, "abc", {"basis": BASIS + 1}).digest
    assert digest != Artifact("gates", 1, "abc", {"basis": BASIS.reshape(4, 3)}).digest


@pytest.mark.parametrize(
    ("change", "kind", "version", "message"),
    [
        (lambda data: data, "gates", 1, "not a kvtide gates file"),
        (lambda data: data, "calibration", 2, "has version '1'"),
        (lambda data: data[:-3], "calibration", 1, "cannot read"),
        (lambda data: data[:-1] + b"\x01", "calibration", 1, "is damaged"),
        (lambda data: b"", "calibration", 1, "cannot read"),
    ],
)
def test_a_wrong_file_is_refused_with_the_cause(stored, change, kind, version, message):
    stored.write_bytes(change(stored.read_bytes()))
    with pytest.raises(KvtideError, match=message):
        Artifact.read(stored, kind, version)


def test_a_folder_that_cannot_be_made_is_named(stored):
    with pytest.raises(KvtideError, match="cannot write the gates file"):
        Artifact("gates", 1, "abc", {"basis": BASIS}).write(stored / "inner")


def test_the_home_follows_the_variables(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("KVTIDE_HOME", str(tmp_path / "mine"))
    assert default_path("gates", "abc") == tmp_path / "mine/gates/abc.safetensors"
    monkeypatch.delenv("KVTIDE_HOME")
    assert default_path("gates", "abc") == tmp_path / "kvtide/gates/abc.safetensors"
