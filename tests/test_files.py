from pathlib import Path

import pytest

from kvtide.support.errors import KvtideError
from kvtide.support.files import read_json, read_text


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [("", "utf-8"), *(("\ufeff", name) for name in ("utf-8", "utf-16-le", "utf-16-be"))],
)
def test_text_reads_the_same_however_it_was_saved(tmp_path, mark, encoding, newline):
    (tmp_path / "file").write_bytes(f"{mark}café{newline}潮{newline}".encode(encoding))
    assert read_text(tmp_path / "file") == "café\n潮\n"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_json_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "file").write_bytes('{"café":\r\n"潮"}'.encode(encoding))
    assert read_json(tmp_path / "file") == {"café": "潮"}


@pytest.mark.parametrize(
    ("encoding", "message"),
    [("cp1252", r"not UTF-8 text \(byte 3\)"), ("utf-32", "save it as UTF-8"), ("utf-16-le", "save it as UTF-8")],
)
def test_text_in_another_encoding_is_refused(tmp_path, encoding, message):
    (tmp_path / "file").write_bytes(("café" if encoding == "cp1252" else "tide").encode(encoding))
    with pytest.raises(KvtideError, match=message):
        read_text(tmp_path / "file")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ('"café"'.encode("cp1252"), "not valid JSON .*utf-8"),
        (b'{\n"a": }', "not valid JSON .*line 2"),
        (b"", "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b"[]", "must hold a JSON object"),
    ],
    ids=["code page", "syntax", "empty", "deep", "list"],
)
def test_an_unreadable_file_is_refused_with_the_cause(tmp_path, data, message):
    (tmp_path / "file").write_bytes(data)
    with pytest.raises(KvtideError, match=message):
        read_json(tmp_path / "file")


def test_a_missing_file_or_a_folder_is_named(tmp_path):
    with pytest.raises(KvtideError, match="absent: No such file"):
        read_text(tmp_path / "absent")
    with pytest.raises(KvtideError, match="Is a directory"):
        read_text(tmp_path)


def test_a_path_may_begin_with_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "file").write_text("here")
    assert read_text(Path("~/file")) == "here"
