import re
from pathlib import Path

import pytest

from kvtide.settings import ServerSettings, Settings
from kvtide.support.errors import KvtideError


@pytest.fixture
def from_file(tmp_path):
    def resolve(text, encoding="utf-8", settings=ServerSettings, **given):
        (tmp_path / "kvtide.yaml").write_bytes(text.encode(encoding))
        return settings.resolve({"model": "m", "config": tmp_path / "kvtide.yaml", **given})

    return resolve


def test_flags_beat_variables_which_beat_the_file(from_file, monkeypatch):
    monkeypatch.setenv("KVTIDE_MAX_N", "2")
    monkeypatch.setenv("KVTIDE_PORT", "2")
    settings = from_file("port: 1\nmax-n: 1\nmax-num-seqs: 1\n", port="3", max_n=None)
    assert (settings.port, settings.max_n, settings.max_num_seqs, settings.host) == (3, 2, 1, "127.0.0.1")


def test_variables_can_give_everything(tmp_path, monkeypatch):
    (tmp_path / "kvtide.yaml").write_text("port: 1")
    variables = {"MODEL": "m", "API_KEY": "a, b", "ENABLE_PREFIX_CACHING": "off", "CONFIG": tmp_path / "kvtide.yaml"}
    for name, value in variables.items():
        monkeypatch.setenv(f"KVTIDE_{name}", str(value))
    expected = ServerSettings(model="m", api_key=["a", "b"], enable_prefix_caching=False, port=1)
    assert ServerSettings.resolve({}) == expected


def test_vllms_variable_gives_one_key_unless_another_setting_does(from_file, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "a,b")
    assert [from_file(text).api_key for text in ("", "api-key: c")] == [["a,b"], ["c"]]
    monkeypatch.setenv("VLLM_API_KEY", "")
    with pytest.raises(KvtideError, match="VLLM_API_KEY must not be empty"):
        from_file("")
    assert from_file("", settings=Settings).model == "m"


def test_an_empty_variable_and_the_port_that_kubernetes_sets_are_ignored(monkeypatch):
    monkeypatch.setenv("KVTIDE_THREADS", "")
    monkeypatch.setenv("KVTIDE_HF_TOKEN", "")
    monkeypatch.setenv("KVTIDE_PORT", "tcp://10.0.0.1:80")
    assert ServerSettings.resolve({"model": "m"}) == ServerSettings(model="m")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("max-model-len:\xa04096\nenable-prefix-caching: false\nbackend: reference\n", "utf-8"),
        ("version: 1\r\nmax_model_len: 4K\r\nenable_prefix_caching: No\r\nbackend: Reference", "utf-8-sig"),
        ("---\n# café\nMAX_MODEL_LEN: '4096'\nno-enable-prefix-caching: true\n--backend: reference\nport:\n", "utf-16"),
        ('{"max_model_len": 4096, "enable_prefix_caching": false, "backend": "reference", "threads": null}', "utf-8"),
    ],
)
def test_a_file_reads_the_same_however_it_is_spelled(from_file, text, encoding):
    expected = ServerSettings(model="m", max_model_len=4096, enable_prefix_caching=False, backend="reference")
    assert from_file(text, encoding) == expected


def test_values_in_a_file_stay_text(from_file):
    settings = from_file("revision: 0123\napi-key: [1e3, no]\nserved-model-name: 1.10")
    assert (settings.revision, settings.api_key, settings.served_model_name) == ("0123", ["1e3", "no"], ["1.10"])


def test_one_file_serves_the_server_and_the_library(from_file):
    assert from_file("port: 1\nmax-n: 5", settings=Settings) == Settings(model="m", max_n=5)
    assert from_file("# nothing yet\n") == ServerSettings(model="m")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("port: 1\nmax-model-length: 5", "line 2: max-model-length is not a setting; did you mean 'max-model-len'?"),
        ("max-n: 1\nmax_n: 2", "line 2: max_n is already set on line 1"),
        ("port: 99999", "line 1: port must be less than or equal to 65535, not '99999'"),
        ("port: [1]", "port must be a valid integer"),
        ("no-enable-prefix-caching: maybe", "must be a valid boolean"),
        ("server:\n  port: 1", "line 1: server is not a setting, and settings do not nest"),
        ("port:\n  a: 1", "line 1: settings do not nest"),
        ("port:\n  a: 1\nmax-n: 1\nmax-n: 2", "do not nest; write `name: value` lines. (2) "),
        ("port=1", "must hold lines such as"),
        ("port: 1\n\tmax-n: 2", "line 2: not valid YAML"),
        ("port: \x07", "holds control characters"),
        ("new-key: 1\nversion: 2", "has version '2', but this kvtide reads version 1"),
    ],
)
def test_a_fault_in_a_file_is_named_with_its_line(from_file, text, message):
    with pytest.raises(KvtideError, match=rf"kvtide\.yaml.*{re.escape(message)}"):
        from_file(text)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"model": None}, "no model given"),
        ({"model": ""}, "model must not be empty"),
        ({"max_model_length": 5}, "there is no setting 'max_model_length'; did you mean 'max_model_len'?"),
        ({"port": 1}, "port is only for `kvtide serve`"),
        ({"threads": True}, "threads must be a number, not True"),
        ({"max_num_seqs": 0}, "max_num_seqs must be greater than 0, not 0"),
        ({"kv_cache_memory_bytes": "lots"}, "kv_cache_memory_bytes must be a size such as"),
        ({"kv_read_budget": 127}, "kv_read_budget must be at least 128 ("),
        ({"kv_read_budget": -1}, "kv_read_budget must be at least 128 ("),
        ({"quantization": "int3"}, "quantization must be 'int8'"),
        ({"data_parallel_size": 2}, "data_parallel_size is only for `kvtide serve`"),
        ({"tensor_parallel_size": 2}, "tensor_parallel_size 2 cannot be served"),
        ({"hf_overrides": {"architectures": ["X"]}}, "hf_overrides must set only"),
        ({"override_generation_config": "{top_k: 1}"}, "override_generation_config must be a JSON object"),
        ({"config": "~nobody-here/kvtide.yaml"}, "cannot read ~nobody-here/kvtide.yaml"),
    ],
)
def test_a_wrong_keyword_is_named(given, message):
    with pytest.raises(KvtideError, match=re.escape(message)):
        Settings.resolve({"model": "m"} | given)


def test_a_wrong_variable_is_named(monkeypatch):
    monkeypatch.setenv("KVTIDE_THREADS", "many")
    with pytest.raises(KvtideError, match="KVTIDE_THREADS must be a valid integer, not 'many'"):
        Settings.resolve({"model": "m"})


@pytest.mark.parametrize("text", ["api-key:", "api-key: ''", "api-key: [a, '']", "api-key: [a, null]", "api-key: []"])
def test_an_empty_key_in_a_file_does_not_open_the_server(from_file, text):
    with pytest.raises(KvtideError, match="api-key must"):
        from_file(text)


def test_an_empty_key_in_a_variable_does_not_open_the_server(monkeypatch):
    monkeypatch.setenv("KVTIDE_API_KEY", "")
    with pytest.raises(KvtideError, match="KVTIDE_API_KEY must not be empty"):
        ServerSettings.resolve({"model": "m"})


def test_keys_are_never_shown(from_file):
    assert "hunter2" not in repr(from_file("api-key: hunter2"))
    for text in ("api-key: [hunter2, null]", "api-key: [hunter2", "api-key: *hunter2", "api-key: !hunter2!x y"):
        with pytest.raises(KvtideError) as failure:
            from_file(text)
        assert "hunter2" not in str(failure.value)


def test_the_manual_lists_every_setting():
    manual = (Path(__file__).parents[1] / "docs/reference/configuration.md").read_text(encoding="utf-8")
    listed = {name.replace("-", "_") for name in re.findall(r"(?m)^\| `--(?:no-)?([\w-]+)`", manual)}
    assert listed == ServerSettings.model_fields.keys() - {"model"}
