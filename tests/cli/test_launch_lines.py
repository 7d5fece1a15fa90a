"""Launch lines and config files that were written for vLLM."""

import json
import re
import shlex
from pathlib import Path

import pytest

from kvtide.cli.launch_line import read_launch_line
from kvtide.cli.serve import _checks
from kvtide.settings import ServerSettings, flag
from kvtide.settings.vllm_flags import FLAGS, SHORT_FORMS
from kvtide.support.errors import KvtideError

MANUAL = Path(__file__).parents[2] / "docs/reference/vllm-flags.md"
EVENTS = "--kv-events-config.enable_kv_cache_events true"
NGRAM = """'{"method": "ngram", "num_speculative_tokens": 5}'"""


def resolve(words):
    line = read_launch_line(shlex.split(words))
    [model] = line.rest or [None]
    return ServerSettings.resolve({"model": model} | line.flags, as_flags=True, checks=_checks())


def asked(words):
    return resolve(words).model_dump(exclude_unset=True, exclude={"model"})


@pytest.mark.parametrize(
    ("words", "settings"),
    [
        ("--model m --served-model-name a b --port=1", {"served_model_name": ["a", "b"], "port": 1}),
        ("--served-model-name a m", {"served_model_name": ["a"]}),
        ("m --api_key a b --api-key c", {"api_key": ["a", "b", "c"]}),
        ("--trust-remote-code m --tensor_parallel_size=1 -pp 1 -O3 -O 2 -cc.mode=3 --no-enable-lora", {}),
        ("m --cudagraph-capture-sizes 1 2 4 --enable-chunked-prefill False --hf-token --seed -1", {"seed": -1}),
        ("m --tensor-parallel 1 --kv-cache-memory 1G", {"kv_cache_memory_bytes": 2**30}),
        ("m --max-model-len -1 --device auto -q awq_marlin -dp 1", {}),
        ("m --max-model-len auto --no-enable-prefix-caching", {"enable_prefix_caching": False}),
        ("m --enable-prefix-caching=false --port 1 --port 2", {"enable_prefix_caching": False, "port": 2}),
        ("m --kv-cache-dtype fp8_e4m3 -q fp8", {"kv_cache_dtype": "int8", "quantization": "int8"}),
        ("m --quantization fp4", {}),
        ("m --kv-tier /a --kv-transfer-config.kv_role kv_producer", {"kv_tier": ["/a"], "kv_role": "prefill"}),
        ("m -dp 2 -dpl 2 -ep", {"replicas": 2}),
        ("m --kv-tier /a --kv-offloading-size 0.5", {"kv_tier": [f"memory://?size={2**29}", "/a"]}),
        (f"m --speculative-config {NGRAM}", {"speculate": 5}),
        (f"m -sc {NGRAM} -sc.num_speculative_tokens 2", {"speculate": 2}),
        ("m --speculative_config.method suffix", {"speculate": 24}),
        ("m --speculative-model '[ngram]' --num-speculative-tokens 3", {"speculate": 3}),
        ("m --spec-method mtp --spec-tokens 3", {}),
        (
            "m --rope-theta 5 --hf-overrides.rope_scaling.factor 2",
            {"hf_overrides": {"rope_scaling": {"factor": 2}, "rope_theta": 5}},
        ),
        (
            "m --default-chat-template-kwargs.a_b=false --default-chat-template-kwargs.c+ x,y",
            {"default_chat_template_kwargs": {"a_b": False, "c": ["x", "y"]}},
        ),
        ("m --revision a --tokenizer-revision a --allowed-methods '[\"*\"]' --runner generate", {"revision": "a"}),
        ("m --structured-outputs-config.backend xgrammar --reasoning-config.reasoning_end_str '</think>'", {}),
        ("m --root-path llm/", {"root_path": "/llm"}),
        (f"m {EVENTS}", {"kv_events_config": {"enable_kv_cache_events": True}}),
        ("m --kv-events-config None", {}),
    ],
)
def test_a_launch_line_means_what_it_does_to_vllm(words, settings):
    assert asked(words) == settings


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--max-model-le 5", "there is no flag --max-model-le; did you mean '--max-model-len'?"),
        ("--kv-cache 5", "there is no flag --kv-cache"),
        ("-xyz", "there is no flag -xyz"),
        ("--no-port", "there is no flag --no-port"),
        ("--tool-call-parser --api-key hunter2", "--tool-call-parser needs a value"),
        ("--enforce-eager=maybe", "is a switch"),
        ("--port.a 1", "--port must be a valid integer"),
        ("-dp two", "--data-parallel-size must be a whole number"),
        ("-dp 4 -dpl 2", "--data-parallel-size-local cannot be served"),
        ("-sc.method ngram", "must have num_speculative_tokens"),
        ("--kv-offloading-size nan", "must be a number of GiB"),
        ("--load-format dummy --runner pooling", "2 things"),
        ("--tokenizer-revision other", "give a folder as --tokenizer"),
        ("--structured-outputs-config.disable_any_whitespace true", "cannot be served"),
        ("--reasoning-config.reasoning_end_str 'Time is up. </think>'", "cannot be served"),
        ("-ac.use_non_causal true", "cannot be served"),
        ("--allowed-methods '[\"GET\"]'", "have a proxy"),
        ("--kv-transfer-config.password hunter2 --api-kye hunter2", "must have a kv_role of kv_producer or"),
        ("--kv-role decode", "--kv-role decode needs a tier that the servers share"),
        ("--prefill-replicas 1 --kv-tier memory://", "--prefill-replicas needs a tier that the servers share"),
        ("--prefill-replicas 1 --kv-role both --kv-tier /a", "leave out --kv-role"),
        ("--kv-events-config on", "--kv-events-config must be a JSON object"),
        ("--kv-events-config.endpont a", "must set only enable_kv_cache_events, publisher, endpoint"),
        ("--kv-events-config.publisher kafka", "key publisher must be 'null' or 'zmq'"),
        ("--kv-events-config.hwm -1", "key hwm must be greater than or equal to 0"),
        ("--kv-events-config.endpoint localhost:5557", "key endpoint must be tcp://*:PORT"),
        ("--kv-events-config.replay_endpoint tcp://*:70000", "key replay_endpoint must be tcp://*:PORT"),
        (f"{EVENTS} --no-enable-prefix-caching", "--kv-events-config needs prefix caching"),
        (f"{EVENTS} -dp 2 --kv-events-config.endpoint tcp://*:65535", "leaves no port for replica 1"),
        (f"{EVENTS} -dp 2 --kv-events-config.replay_endpoint tcp://127.0.0.1:5558", "replays at one address"),
    ],
)
def test_what_would_change_an_answer_or_a_protection_is_refused_as_is_a_slip(words, message):
    with pytest.raises(KvtideError, match=re.escape(message)) as failure:
        resolve(f"m {words}")
    assert "hunter2" not in str(failure.value)


@pytest.mark.parametrize(
    ("words", "names"),
    [
        ("--enforce-eager=maybe --enable-lora --port", ["--enforce-eager", "--enable-lora", "--port"]),
        ("--override-generation-config.temperature -1 --ssl-keyfile k.pem", ["temperature", "--ssl-keyfile"]),
        ("--port a --kv-tier /a --no-enable-prefix-caching", ["--port", "--kv-tier"]),
        ("--config absent.yaml --generation-config absent", ["absent.yaml", "--generation-config"]),
    ],
)
def test_one_message_lists_faults_of_every_sort(words, names):
    with pytest.raises(KvtideError, match=f"^{len(names) + 1} things") as failure:
        resolve(f"m -tp 2 {words}")
    assert [name for name in ("--tensor-parallel-size", *names) if name not in str(failure.value)] == []


def test_a_config_file_takes_the_same_and_flags_beat_it(tmp_path):
    (tmp_path / "vllm.yaml").write_text(
        """
        model: m
        tensor-parallel-size: 8
        trust_remote_code: true
        enable-lora: false
        no-enable-sleep-mode: true
        lora-modules: []
        hf-token:
        data-parallel-size: 4
        compilation-config: '{"mode": 3}'
        speculative-config: {method: ngram}
        speculative-config.num_speculative_tokens: 4
        default-chat-template-kwargs:
          enable_thinking: false
        """
    )
    expected = {"replicas": 2, "speculate": 4, "default_chat_template_kwargs": {"enable_thinking": False}}
    assert asked(f"--config {tmp_path}/vllm.yaml -tp 1 --replicas 2") == expected


def test_fp8_names_a_quantized_model_and_rounds_it_no_further():
    assert [resolve(f"m -q {name}").for_quantized_model().quantization for name in ("fp8", "int8")] == [None, "int8"]


def rows():
    return [line.split(" | ") for line in MANUAL.read_text(encoding="utf-8").splitlines() if line.startswith("| `-")]


def test_the_manual_lists_each_flag_once_with_its_short_form():
    listed = [name for cell, *_ in rows() for name in re.findall(r"`(-[\w-]+)", cell)]
    theirs = [name for name in listed if name[2:].replace("-", "_") not in ServerSettings.model_fields]
    assert sorted(theirs) == sorted([*map(flag, FLAGS), *SHORT_FORMS])


def test_each_flag_is_of_the_kind_that_the_manual_says():
    for cell, kind, _ in rows():
        for name, usual in re.findall(r"`--([\w-]+)`(?: \(but for ([^)]*)\))?", cell):
            if (theirs := FLAGS.get(name.replace("-", "_"))) is None:
                assert kind == "Done", name
                continue
            value = json.dumps({"use_non_causal": 1}) if name.endswith("-config") else "7"
            words = f"m --{name} {shlex.quote(value) * (theirs.takes != 'nothing')}"
            if kind == "No effect":
                assert asked(words) == {}, name
            elif kind == "Done":
                assert theirs.kind == "translated", name
            else:
                with pytest.raises(KvtideError, match=f"--{name}.* cannot be served"):
                    resolve(words)
                assert re.findall("`(.+?)`", usual) == list(theirs.neutral), name
                assert all(asked(f"m --{name} {neutral}") == {} for neutral in theirs.neutral)
