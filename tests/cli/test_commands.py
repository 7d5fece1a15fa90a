import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from urllib.request import ProxyHandler, build_opener

import pytest
from safetensors.numpy import load_file, save_file

from kvtide import LLM, SamplingParams, __version__
from kvtide.models.config import ModelConfig
from kvtide.server import run
from kvtide.settings import ServerSettings, flag
from kvtide.support import host
from tests.server.harness import serving
from tests.tiny import PROSE

KVTIDE = [sys.executable, "-m", "kvtide"]


@pytest.fixture
def served(monkeypatch):
    """`kvtide serve` stops where it would begin to answer, and leaves its settings here."""
    served = []
    monkeypatch.setattr(run, "serve", lambda runtime, settings, starting: served.append(settings))
    return served


def assert_one_line(outcome, message):
    status, output, errors = outcome
    assert (status, output) == (1, "")
    assert re.fullmatch(rf"kvtide: .*{message}.*\n", errors), errors


def test_version_and_help(kvtide):
    assert kvtide("--version") == (0, f"kvtide {__version__}\n", "")
    status, output, _ = kvtide("serve", "--help")
    assert status == 0
    assert {flag(name) for name in ServerSettings.model_fields} - set(output.split()) == {"--model"}


@pytest.mark.parametrize(
    ("command", "topics"),
    [
        ("serve", {"--quantization": "Model", "--kv-tier": "KV cache", "--port": "Server", "--max-n": "Limits"}),
        ("eval", {"--kv": "Options", "--threads": "Compute", "--kv-cache-dtype": "KV cache"}),
        ("bench", {"--url": "Server", "--rate": "Traces and rates", "--json": "Output"}),
    ],
)
def test_help_groups_flags_by_topic(kvtide, command, topics):
    sections = re.findall(r"(?m)^(\w.*):\n((?:  .*\n)+)", kvtide(command, "--help")[1])
    found = {name: topic for topic, rows in sections for name in re.findall(r"(?m)^  (--[\w-]+)", rows)}
    assert topics.items() <= found.items()


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 0.8, "seed": 3}], ids=str)
def test_generate_prints_what_the_library_gives_and_nothing_else(kvtide, tiny_model, sampling):
    with LLM(tiny_model) as llm:
        text = llm.generate("The tide", SamplingParams(max_tokens=9, **sampling))[0].outputs[0].text
    flags = [f"{flag(name)}={value}" for name, value in sampling.items()]
    assert text
    assert kvtide("generate", tiny_model, "The tide", "--max-tokens", 9, *flags) == (0, text, "")


def test_the_config_flag_replaces_the_config_variable(kvtide, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("KVTIDE_CONFIG", str(tmp_path / "absent.yaml"))
    (tmp_path / "short.yaml").write_text("max-model-len: 4")
    assert_one_line(kvtide("generate", tiny_model, "a b c d e", "--config", tmp_path / "short.yaml"), "length is 4 ")


def test_serve_takes_flags_variables_and_a_file_and_prints_its_plan(kvtide, served, tiny_model, tmp_path, monkeypatch):
    (tmp_path / "kvtide.yaml").write_text(f"model: {tiny_model}\nmax-n: 1\nmax-num-seqs: 1\nserved-model-name: [x, y]")
    monkeypatch.setenv("KVTIDE_MAX_N", "2")
    monkeypatch.setenv("COLUMNS", "200")
    flags = "--port 0 --api-key a --api-key b --no-enable-prefix-caching --max_model_len=1k --kv-cache-memory-bytes 80K"
    status, output, errors = kvtide("serve", "--config", tmp_path / "kvtide.yaml", *flags.split())
    assert (status, output) == (0, "")
    from_flags = {"api_key": ["a", "b"], "enable_prefix_caching": False, "kv_cache_memory_bytes": 80 * 1024}
    from_file = {"model": tiny_model, "max_num_seqs": 1, "served_model_name": ["x", "y"]}
    assert served == [ServerSettings(port=0, max_model_len=1000, max_n=2, **from_flags, **from_file)]
    assert re.search(r"Weights +[\d.]+ KiB", errors)
    assert re.search(r"KV pool +80\.0 KiB, 320 tokens", errors)
    assert re.search(r"Context +1,000 tokens, of which the pool holds 320", errors)


@pytest.mark.parametrize(
    ("kind", "rows"),
    [
        ("delta_net", ["State +SIZE a sequence", "Snapshots +SIZE each"]),
        ("windowed", ["Window rows +up to SIZE a sequence", "Snapshots +up to SIZE each"]),
    ],
)
def test_a_hybrids_plan_has_each_kind_and_the_tokens_that_fit_beside_them(kvtide, served, hybrid_models, kind, rows):
    size = 20 * ModelConfig.read(hybrid_models[kind]).cache.block_bytes
    _, _, errors = kvtide("serve", hybrid_models[kind], "--port=0", "--kv-cache-memory-bytes", size)
    held = (20 - {"delta_net": 2 * 2, "windowed": 2 * 3}[kind]) * 32
    for row in ("KV pool +SIZE, 20 blocks", "Full rows +SIZE a token", *rows, f"of which the pool holds {held}"):
        assert re.search(row.replace("SIZE", r"[\d.]+ \w*B"), errors), errors


def edit_config(**fields):
    def edit(folder):
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | fields))

    return edit


def drop_a_weight(folder):
    tensors = load_file(folder / "model.safetensors")
    del tensors["model.layers.1.mlp.up_proj.weight"]
    save_file(tensors, folder / "model.safetensors")


FAULTS = {
    "there is no folder": shutil.rmtree,
    '"gemma" is not supported': edit_config(model_type="gemma"),
    '"longrope" is not supported': edit_config(rope_parameters={"rope_type": "longrope"}),
    r"mlp\.gate_proj\.weight has shape": edit_config(intermediate_size=64),
    r"no weight model\.layers\.1\.mlp\.up_proj\.weight": drop_a_weight,
    r"model\.safetensors is damaged": lambda folder: os.truncate(folder / "model.safetensors", 100_000),
    r"config\.json is not valid JSON": lambda folder: os.truncate(folder / "config.json", 100),
    r"tokenizer\.json is not a valid": lambda folder: os.truncate(folder / "tokenizer.json", 100),
    "template is not valid Jinja": lambda folder: os.truncate(folder / "chat_template.jinja", 50),
}


@pytest.mark.parametrize("message", FAULTS)
@pytest.mark.parametrize("command", [("serve", "--port=0"), ("generate", "Hi")], ids=lambda command: command[0])
def test_a_faulty_model_ends_in_one_line(kvtide, served, tiny_model, tmp_path, command, message):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    FAULTS[message](folder)
    assert_one_line(kvtide(command[0], folder, command[1]), message)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["Hi", "--kv-cache-memory-bytes", "lots"], "--kv-cache-memory-bytes must be a size such as"),
        (["Hi", "--kv-cache-memory-bytes", "900TiB"], "of memory is available beside the model; lower it"),
        (["Hi", "--temperature", "-1"], "temperature must be"),
        (["Hi", "--config", "no\nsuch\x1b[0m.yaml"], r"cannot read no such\\x1b\[0m\.yaml"),
        (["Hi", "--chat-template", "~nobody-here/chat.jinja"], "cannot read ~nobody-here"),
        ([""], "the prompt is empty"),
    ],
)
def test_a_wrong_argument_ends_in_one_line(kvtide, tiny_model, arguments, message):
    assert_one_line(kvtide("generate", tiny_model, *arguments), message)


def test_too_little_memory_ends_in_one_line(kvtide, tiny_model, monkeypatch):
    monkeypatch.setattr(host, "available_memory", lambda: 2**20)
    assert_one_line(kvtide("generate", tiny_model, "Hi"), r"but 1\.0 MiB is available; free some")


def test_a_busy_port_is_found_before_the_model_is_looked_for(kvtide, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert_one_line(kvtide("serve", tmp_path / "absent", "--port", taken.getsockname()[1]), "in use; .*--port")


def test_help_does_not_load_what_commands_run_on():
    command = [sys.executable, "-X", "importtime", *KVTIDE[1:], "--help"]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    assert "typer" in imported
    assert not {"numpy", "fastapi", "tokenizers", "huggingface_hub", "matplotlib", "aiohttp"} & set(imported)


def test_a_cached_model_is_served_without_the_hubs_client_and_stops_on_ctrl_c(tiny_model, tmp_path):
    repository = tmp_path / "models--acme--tiny"
    shutil.copytree(tiny_model, repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("0" * 40)
    command = [sys.executable, "-X", "importtime", *KVTIDE[1:], "serve", "acme/tiny", "--port", "0"]
    command += ["--download-dir", tmp_path]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as server:
        try:
            log = ""
            while not (ready := re.search(r"Ready at (\S+)", line := server.stderr.readline())):
                assert line, log
                log += line
            with build_opener(ProxyHandler({})).open(f"{ready[1]}/v1/models") as reply:
                assert json.load(reply)["data"][0]["id"] == "acme/tiny"
            server.send_signal(signal.SIGINT)
            assert "Traceback" not in server.communicate(timeout=60)[1]
        finally:
            server.kill()
    assert server.returncode == 0
    assert "requests with tools get a generic prompt" in log
    slow = {"huggingface_hub.hf_api", "huggingface_hub.file_download", "huggingface_hub.utils", "torch", "transformers"}
    assert not slow & set(log.split())


def test_generate_ends_quietly_when_its_reader_leaves(tiny_model):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as output:
        command = [*KVTIDE, "generate", tiny_model, "Hi", "--temperature=0"]
        finished = subprocess.run(command, stdout=output, stderr=subprocess.PIPE, check=False)
    assert (finished.returncode, finished.stderr) == (1, b"")


def test_a_launch_line_for_vllm_starts_and_one_line_says_what_became_of_it(kvtide, served, tiny_model, caplog):
    flags = "-tp 1 --dtype half --gpu-memory-utilization .9 --kv-cache-dtype fp8 --trust-remote-code --port 0"
    assert kvtide("serve", "--model", tiny_model, *flags.split())[0] == 0
    assert [line for line in caplog.messages if not line.startswith("Measuring")] == [
        "Taking --kv-cache-dtype fp8 as int8. "
        "No effect here: --tensor-parallel-size, --trust-remote-code, --dtype float16, --gpu-memory-utilization"
    ]


@pytest.mark.parametrize(("more", "status"), [("--enforce-eager", 1), ("--enforce-eagre", 2)])
def test_one_message_lists_all_that_stands_in_the_way(kvtide, tmp_path, more, status):
    (tmp_path / "vllm.yaml").write_text("middleware: my.guard\nnnodes: 2\n")
    flags = ["--config", tmp_path / "vllm.yaml", "-tp", 2, "--lora-modules", "a=b", "c=d", "--port", "x", "-n", 1, more]
    outcome = kvtide("serve", "m", *flags)
    assert outcome[:2] == (status, "")
    message = outcome[2].splitlines()[-1]
    for part in (f"{3 + status} things", "line 1: middleware", "-size 2", "--lora-modules", "merge the", "--port must"):
        assert part in message
    assert ("did you mean '--enforce-eager'" in message) == (status == 2)


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("", "must be a JSON object"),
        (" {}", "at least one tenant"),
        (" [hunter2]", "must be a JSON object"),
        ("\n  a: []", "give each a key"),
        ("\n  a: hunter2\n  b:", "not empty"),
        ("\n  a: [hunter2, 0123]", "in quotes"),
        ("\n  a: hunter2\n  b: [' hunter2']", "the same key"),
    ],
)
def test_tenants_that_would_leave_the_server_open_or_mixed_stop_the_start(kvtide, tmp_path, lines, cause):
    (tmp_path / "kvtide.yaml").write_text(f"tenants:{lines}")
    outcome = kvtide("serve", "unused", "--config", tmp_path / "kvtide.yaml")
    assert_one_line(outcome, f"line 1: tenants .*{cause}")
    assert "hunter2" not in outcome[2]


@pytest.mark.parametrize("flags", ["--role system", "--role user", "--role user --system-prompt rules.txt"])
def test_a_warmed_file_is_cached_when_a_chat_sends_it(kvtide, tiny_model, tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    text, rules = PROSE[:900], PROSE[900:1100]
    (tmp_path / "manual.json").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    (tmp_path / "rules.txt").write_bytes(rules.encode())
    system, user = (text, "Why?") if flags == "--role system" else (rules * ("rules" in flags), f"{text} Why?")
    with serving(tiny_model) as server:
        assert kvtide("cache", "warm", "manual.json", "--url", server.url, *flags.split())[0] == 0
        chat = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": user}]
        usage = server.chat(chat).usage
    assert usage.prompt_tokens_details.cached_tokens > usage.prompt_tokens - 64 > 128
