"""The real hub client, against a small hub on loopback."""

import hashlib
import json
import re
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants, hf_hub_download

from kvtide.models.checkpoints.hub import locate
from kvtide.models.checkpoints.safetensors import INDEX_FILE, SINGLE_FILE, Checkpoint
from kvtide.support.errors import KvtideError
from tests.tiny import make_checkpoint

NAME = "acme/tiny"
COMMIT = "c0ffee" * 6 + "c0de"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
OPTIONAL = ["generation_config.json", "special_tokens_map.json", "chat_template.jinja", TOOL_TEMPLATE]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(path)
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


def test_a_file_is_not_a_model(tiny_model):
    with pytest.raises(KvtideError, match="is a file; give the folder"):
        locate(str(tiny_model / "model.safetensors"))
