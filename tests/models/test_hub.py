"""The real hub client, against a small hub on loopback."""

import hashlib
import json
import os
import re
import shutil
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants, hf_hub_download

from kvtide import LLM
from kvtide.cli.main import app
from kvtide.models.checkpoints.checkpoint import Checkpoint
from kvtide.models.checkpoints.hub import locate
from kvtide.models.checkpoints.safetensors import INDEX_FILE, SINGLE_FILE
from kvtide.support.errors import KvtideError
from tests.models.gguf.files import rewrite
from tests.tiny import make_checkpoint

NAME = "acme/tiny"
COMMIT = "c0ffee" * 6 + "c0de"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
OPTIONAL = ["generation_config.json", "special_tokens_map.json", "chat_template.jinja", TOOL_TEMPLATE]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(path)
        hub.authorization = self.headers["Authorization"]
        match = re.fullmatch(rf"/api/models/{NAME}(?:/revision/(\w+))?|/{NAME}/resolve/(\w+)/(.+)", path)
        if not match:
            self.reply(401, code="RepoNotFound")
        elif (match[1] or match[2]) not in (None, "main", "v1", COMMIT):
            self.reply(404, code="RevisionNotFound")
        elif not match[3]:
            files = [{"rfilename": name, "size": len(data)} for name, data in contents(hub.folder).items()]
            self.reply(200, json.dumps({"id": NAME, "sha": COMMIT, "siblings": files}).encode())
        elif match[3] in hub.gated:
            self.reply(403, code="GatedRepo")
        else:
            self.reply(200, (hub.folder / match[3]).read_bytes())

    do_HEAD = do_GET

    def reply(self, status, body=b"", code=""):
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("X-Error-Code", code)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def point_client_at(port, monkeypatch):
    endpoint = f"http://127.0.0.1:{port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)


@pytest.fixture(autouse=True)
def _only_loopback(monkeypatch):
    """A later client may keep the hub's address somewhere else, and must not get out then."""
    resolve = socket.getaddrinfo

    def resolve_loopback(host, *arguments, **options):
        if host != "127.0.0.1":
            pytest.fail(f"the client tried to reach {host}")
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback)


@pytest.fixture
def hub(tiny_model, tmp_path, monkeypatch):
    """Offers `hub.folder` as NAME to a client with an empty cache."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.requests, server.gated = shutil.copytree(tiny_model, tmp_path / "offered"), [], ()
        point_client_at(server.server_port, monkeypatch)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def offer_optional_files(hub):
    (hub.folder / TOOL_TEMPLATE).parent.mkdir()
    (hub.folder / TOOL_TEMPLATE).write_text("{{ tools }}")
    (hub.folder / "special_tokens_map.json").write_text("{}")


def download_with_another_tool(names):
    for name in names:
        hf_hub_download(NAME, name)


def test_a_first_start_downloads_what_it_needs_and_says_so(hub, tiny_model, capsys):
    for stray in ("consolidated.safetensors", "pytorch_model.bin"):
        (hub.folder / stray).touch()
    assert contents(locate(NAME)) == contents(tiny_model)
    output = capsys.readouterr()
    assert re.search(rf"Downloading {NAME}: model\.safetensors, [\d.]+ KiB\n", output.err)
    assert output.out == ""


@pytest.mark.parametrize("user", ["server", "library"])
def test_a_download_uses_the_given_token_and_folder_and_leaves_neither_set(hub, tmp_path, monkeypatch, user):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    monkeypatch.setattr("kvtide.server.run.serve", lambda *_: None)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # Typer replaces it
    monkeypatch.setenv("HF_TOKEN", "usual")
    if user == "server":
        app(["serve", NAME, "--port=0", "--hf-token=given", f"--download-dir={tmp_path}/own"], standalone_mode=False)
    else:
        LLM(NAME, hf_token="given", download_dir=tmp_path / "own").close()
    assert hub.authorization == "Bearer given"
    assert [path.relative_to(tmp_path).parts[0] for path in tmp_path.glob("*/models--*")] == ["own"]
    assert (os.environ["HF_TOKEN"], Path(constants.HF_HUB_CACHE).name) == ("usual", "cache")


@pytest.mark.parametrize("revision", [None, "v1", COMMIT])
def test_a_cached_model_needs_no_network(hub, capsys, revision):
    folder = locate(NAME, revision)
    hub.requests.clear()
    capsys.readouterr()
    assert locate(NAME, revision) == locate(NAME, COMMIT) == folder
    assert (hub.requests, capsys.readouterr().err) == ([], "")


def test_an_interrupted_download_is_completed(hub, tmp_path):
    hub.folder = make_checkpoint(tmp_path / "sharded", max_shard_size="100KB")
    folder = locate(NAME)
    last = Checkpoint(folder).files[-1]
    last.resolve().unlink()
    hub.requests.clear()
    assert contents(locate(NAME)) == contents(hub.folder)
    assert {Path(path).name for path in hub.requests if path.endswith(".safetensors")} == {last.name}


def test_a_shard_that_the_text_model_does_not_need_is_not_fetched(hub):
    (hub.folder / SINGLE_FILE).rename(hub.folder / "1.safetensors")
    shards = {"model.language_model.norm.weight": "1.safetensors", "model.visual.norm.weight": "2.safetensors"}
    (hub.folder / "2.safetensors").write_bytes(b"a vision tower")
    (hub.folder / INDEX_FILE).write_text(json.dumps({"weight_map": shards}))
    assert contents(hub.folder).keys() - contents(locate(NAME)).keys() == {"2.safetensors"}
    hub.requests.clear()
    locate(NAME)
    assert hub.requests == []


def test_the_template_for_tools_is_fetched(hub):
    offer_optional_files(hub)
    assert (locate(NAME) / TOOL_TEMPLATE).read_text() == "{{ tools }}"


@pytest.mark.parametrize("absent", ["tokenizer_config.json", *OPTIONAL])
def test_a_cache_that_another_tool_filled_in_part_is_completed_once(hub, absent):
    offer_optional_files(hub)
    download_with_another_tool(contents(hub.folder).keys() - {absent})
    assert contents(locate(NAME)) == contents(hub.folder)
    hub.requests.clear()
    locate(NAME)
    assert hub.requests == []


def test_a_cache_that_another_tool_filled_is_checked_at_its_own_commit(hub):
    download_with_another_tool(contents(hub.folder))
    hub.requests.clear()
    locate(NAME)
    assert hub.requests == [f"/api/models/{NAME}/revision/{COMMIT}"]


def test_a_cache_that_another_tool_filled_starts_without_the_hub(hub, monkeypatch):
    download_with_another_tool(contents(hub.folder))
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        point_client_at(deaf.getsockname()[1], monkeypatch)
        assert contents(locate(NAME)) == contents(hub.folder)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert contents(locate(NAME)) == contents(hub.folder)


def test_a_model_that_lost_a_file_does_not_start_until_it_is_fetched(hub, monkeypatch):
    (locate(NAME) / "generation_config.json").unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(KvtideError, match="is not fully downloaded"):
        locate(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert contents(locate(NAME)) == contents(hub.folder)


def test_the_advice_for_a_damaged_download_works(hub, tiny_model):
    (locate(NAME) / "model.safetensors").write_bytes(b"damaged")
    with pytest.raises(KvtideError) as failure:
        Checkpoint(locate(NAME))
    Path(re.search(r"delete (.+) and download", str(failure.value))[1]).unlink()
    assert contents(locate(NAME)) == contents(tiny_model)


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub):
    (hub.folder / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(KvtideError, match='"gpt2" is not supported'):
        locate(NAME)
    assert not any(path.endswith(".safetensors") for path in hub.requests)


@pytest.mark.parametrize(
    ("absent", "message"),
    [("model.safetensors", "with safetensors weights"), ("tokenizer.json", r"has no tokenizer\.json")],
)
def test_a_model_in_another_format_is_refused(hub, absent, message):
    (hub.folder / absent).unlink()
    with pytest.raises(KvtideError, match=message):
        locate(NAME)


def test_an_unknown_name_or_revision_is_named(hub):
    with pytest.raises(KvtideError, match="acme/tinny is neither a folder nor a model that the hub offers"):
        locate("acme/tinny")
    with pytest.raises(KvtideError, match="has no revision 'v2'"):
        locate(NAME, "v2")


def test_a_gated_model_says_how_to_get_in(hub):
    hub.gated = ("config.json",)
    with pytest.raises(KvtideError, match=r"is gated; .* HF_TOKEN"):
        locate(NAME)


def test_offline_mode_is_obeyed_and_named(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(KvtideError, match="HF_HUB_OFFLINE is set"):
        locate(NAME)
    assert hub.requests == []


def test_an_unreachable_hub_is_named(hub, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        point_client_at(deaf.getsockname()[1], monkeypatch)
        with pytest.raises(KvtideError, match=r"cannot download acme/tiny \(.*refused"):
            locate(NAME)


@pytest.mark.parametrize("model", ["./absent", "/no/such/folder", "~nobody-here/model", "two words", "x" * 5000])
def test_a_missing_folder_is_not_asked_of_the_hub(hub, model):
    with pytest.raises(KvtideError, match="there is no folder"):
        locate(model)
    assert hub.requests == []


def test_a_folder_wins_over_a_hub_name(hub, tmp_path, monkeypatch):
    (tmp_path / NAME).mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert locate(NAME).resolve() == locate(f"~/{NAME}").resolve() == (tmp_path / NAME).resolve()


def test_a_safetensors_file_is_not_a_model(tiny_model):
    with pytest.raises(KvtideError, match="is not a GGUF file; give one, or a folder"):
        locate(str(tiny_model / "model.safetensors"))


GGUF_FILES = (
    "README.md",
    "config.json",
    "Tiny-Q4_K_M.gguf",
    "Tiny-UD-Q4_K_M.gguf",
    "Tiny-UD-Q4_K_XL.gguf",
    "Tiny-Q4_K.gguf",
    "tiny_q8_0.GGUF",
    "Tiny-BF16.gguf",
    "Tiny.F16.gguf",
    "Tiny-IQ4_XS-imatrix.gguf",
    "Tiny-imatrix.gguf",
    "mmproj-Tiny-F16.gguf",
    "mtp-Tiny-Q8_0.gguf",
    "Tiny-Q5_0-00001-of-00002.gguf",
    "Tiny-Q5_0-00002-of-00002.gguf",
    "Tiny-Q5_0.gguf",
)
PARTS = [f"Q6_K/Tiny-Q6_K-0000{number}-of-00003.gguf" for number in (1, 2, 3)]


@pytest.fixture
def gguf_hub(hub, converted, tmp_path):
    hub.folder = tmp_path / "gguf"
    (hub.folder / "Q6_K").mkdir(parents=True)
    for name in GGUF_FILES:
        shutil.copy(converted / "llama.gguf", hub.folder / name)
    for name, part in zip(PARTS, sorted(converted.glob("llama-split-*")), strict=True):
        shutil.copy(part, hub.folder / name)
    return hub


def cached_files(tmp_path):
    return set(contents(tmp_path / "cache" / "models--acme--tiny" / "snapshots" / COMMIT))


@pytest.mark.parametrize(
    ("wanted", "names"),
    [
        ("Q4_K_M", ["Tiny-Q4_K_M.gguf"]),
        ("ud-q4_k_m", ["Tiny-UD-Q4_K_M.gguf"]),
        ("Q4_K_XL", ["Tiny-UD-Q4_K_XL.gguf"]),
        ("Q4_K", ["Tiny-Q4_K.gguf"]),
        ("Q8_0", ["tiny_q8_0.GGUF"]),
        ("f16", ["Tiny.F16.gguf"]),
        ("IQ4_XS", ["Tiny-IQ4_XS-imatrix.gguf"]),
        ("Q5_0", ["Tiny-Q5_0.gguf"]),
        ("Tiny-BF16.gguf", ["Tiny-BF16.gguf"]),
        ("Q6_K", PARTS),
    ],
)
def test_only_the_named_gguf_is_fetched_and_only_once(gguf_hub, tmp_path, capsys, wanted, names):
    path = locate(f"{NAME}:{wanted}")
    assert path.as_posix().endswith(f"{COMMIT}/{names[0]}")
    assert cached_files(tmp_path) == set(names)
    assert re.findall(rf"Downloading {NAME}: (\S+), [\d.]+ KiB\n", capsys.readouterr().err) == names
    gguf_hub.requests.clear()
    assert locate(f"{NAME}:{wanted}") == locate(f"{NAME}:{wanted}", COMMIT) == path
    assert gguf_hub.requests == []


def test_several_gguf_models_or_none_of_the_name_get_the_choices(gguf_hub):
    locate(f"{NAME}:Q8_0")  # what happens to be cached does not decide
    choices = "Q6_K, BF16, IQ4_XS, Q4_K, Q4_K_M, Q5_0, UD-Q4_K_M, UD-Q4_K_XL, F16, q8_0"
    with pytest.raises(KvtideError, match=f"has 10 GGUF models; give {NAME}:NAME with one of {choices}$"):
        locate(NAME)
    with pytest.raises(KvtideError, match=f"has no GGUF model named Q2_K; give {NAME}:NAME with one of {choices}$"):
        locate(f"{NAME}:Q2_K")


def test_the_only_gguf_model_needs_no_name_and_a_lost_part_is_fetched_again(gguf_hub):
    for name in GGUF_FILES:
        if "mmproj" not in name:
            (gguf_hub.folder / name).unlink()
    first = locate(NAME)
    gguf_hub.requests.clear()
    assert (locate(NAME), gguf_hub.requests) == (first, [])
    (last := Checkpoint(first).files[-1]).resolve().unlink()
    assert (locate(NAME), last.is_file()) == (first, True)


def test_safetensors_win_unless_a_gguf_model_is_named(hub, converted):
    with pytest.raises(KvtideError, match="has no GGUF model; choose one that has, or leave out :Q8_0"):
        locate(f"{NAME}:Q8_0")
    shutil.copy(converted / "llama.gguf", hub.folder / "tiny-Q8_0.gguf")
    assert locate(f"{NAME}:Q8_0").parent == locate(NAME)


def test_a_gguf_file_from_another_tool_or_an_earlier_commit_needs_no_network(gguf_hub, tmp_path):
    download_with_another_tool(["Tiny-Q4_K_M.gguf"])
    gguf_hub.requests.clear()
    path = locate(f"{NAME}:Q4_K_M")
    (path.parents[1] / "later").mkdir()
    (path.parents[2] / "refs" / "main").write_text("later")
    assert (locate(f"{NAME}:Q4_K_M"), gguf_hub.requests) == (path, [])


def test_a_gguf_model_that_cannot_run_is_refused_before_it_is_fetched(gguf_hub, converted, tmp_path):
    rewrite(converted / "llama.gguf", gguf_hub.folder / "Tiny-Q4_K.gguf", {"general.architecture": "phi3"})
    (gguf_hub.folder / PARTS[1]).unlink()
    gguf_hub.gated = ("Tiny-BF16.gguf",)
    for wanted, message in {"Q4_K": '"phi3" is not supported', "Q6_K": "lacks the part", "BF16": "is gated"}.items():
        with pytest.raises(KvtideError, match=message):
            locate(f"{NAME}:{wanted}")
    assert not (tmp_path / "cache").exists()


def test_a_missing_gguf_file_is_not_asked_of_the_hub(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(KvtideError, match=r"there is no file 'tiny\.gguf'"):
        locate("tiny.gguf")


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("absent/tiny.gguf", "there is no file"),
        ("own:Q8_0", "is a folder"),
        ("own", r"no model, only what goes with one \(mmproj-F16.gguf\)"),
        ("link.gguf", "is a link to gone.gguf"),
    ],
)
def test_a_slip_in_a_local_path_is_named(tmp_path, monkeypatch, model, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own").mkdir()
    (tmp_path / "own/mmproj-F16.gguf").touch()
    (tmp_path / "link.gguf").symlink_to("gone.gguf")
    with pytest.raises(KvtideError, match=message):
        locate(model)
