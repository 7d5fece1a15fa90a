"""The files in deploy/, against Prometheus's own checker, the settings and the metrics of a real server."""

import json
import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from kvtide.backends.torch.devices.monitor import Reading
from kvtide.server.metrics.gpu import gpu_metrics
from kvtide.server.run import DRAIN_SECONDS
from kvtide.settings import ServerSettings
from tests.server.harness import COMPLETIONS, serving, wait_until
from tests.services import require

ROOT = Path(__file__).parents[2]
RULES, GRAFANA = ROOT / "deploy/prometheus-rules.yml", ROOT / "deploy/grafana-dashboard.json"
METRIC = re.compile(r"\b(?:vllm:|kvtide_)\w+")


CARD = SimpleNamespace(device="cuda:0", reading=Reading(1, 2, 0.5, 60, False))  # the server under test has none
OF_A_GPU = {family.name for family in gpu_metrics(CARD)}


def promtool(*arguments, given=None):
    require(SimpleNamespace(program="promtool", package="Debian's prometheus"))
    command = ["promtool", *arguments]
    return subprocess.run(
        command, input=given, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False
    )


@pytest.fixture(scope="module")
def exposition(hybrid_models, tmp_path_factory):
    overflow = tmp_path_factory.mktemp("overflow")
    tiers, name = ["memory://?size=1MiB&codec=int8"], 'a "model"\\\n<b>'
    with serving(
        hybrid_models["delta_net"], kv_tier=tiers, kv_overflow=str(overflow), served_model_name=[name]
    ) as server:
        server.fetch(COMPLETIONS, {"prompt": [7] * 100})
        wait_until(lambda: {b"kvtide_tier_bytes{", b"kvtide_tier_compression_ratio{"} <= samples(server))
        return server.fetch("/metrics").data.decode()


def samples(server):
    return set(re.findall(rb"^\w+\{", server.fetch("/metrics").data, re.MULTILINE))


def test_promtool_faults_nothing_but_the_colon_in_vllms_names(exposition):
    complaints = promtool("check", "metrics", given=exposition).stdout.splitlines()
    assert {re.sub(r"^vllm:\w+ ", "", line) for line in complaints} <= {"metric names should not contain ':'"}
    assert promtool("check", "metrics", given=exposition.replace("vllm:", "vllm_")).returncode == 0


@pytest.mark.parametrize("path", [RULES, GRAFANA], ids=lambda path: path.name)
def test_every_metric_that_is_named_exists(path, exposition):
    families = text_string_to_metric_families(exposition)
    existing = {sample.name for family in families for sample in family.samples}
    named = set(METRIC.findall(path.read_text()))
    assert len(named) > 4
    assert named - existing - OF_A_GPU == set()


def test_the_manual_lists_each_metric_and_no_other(exposition):
    existing = set(re.findall(r"^# TYPE (\S+)", exposition, re.MULTILINE))
    listed = set(METRIC.findall((ROOT / "docs/reference/monitoring.md").read_text()))
    unmeasured = {"kvtide_compute_seconds_per_block"}  # it appears after a long enough prefill
    assert listed == existing | OF_A_GPU | unmeasured


def test_each_of_grafanas_queries_is_valid(tmp_path):
    panels = json.loads(GRAFANA.read_text())["panels"]
    queries = [target["expr"].replace("$__rate_interval", "1m") for one in panels for target in one.get("targets", ())]
    rules = [{"record": f"query:{number}", "expr": query} for number, query in enumerate(queries)]
    (path := tmp_path / "queries.yml").write_text(yaml.safe_dump({"groups": [{"name": "grafana", "rules": rules}]}))
    assert f"SUCCESS: {len(rules)} rules found" in promtool("check", "rules", path).stdout


def test_prometheus_takes_its_config():
    assert "4 rules found" in promtool("check", "config", ROOT / "deploy/compose/prometheus.yml").stdout


@pytest.mark.parametrize(
    "name", ["Dockerfile", "gpu.Dockerfile", "compose/compose.yaml", "kvtide.service", "kubernetes.yaml"]
)
def test_every_variable_that_is_set_is_a_setting(name):
    """An unknown one would be ignored."""
    named = set(re.findall(r"KVTIDE_(\w+)", (ROOT / "deploy" / name).read_text())) - {"HOME"}
    assert named and named <= {setting.upper() for setting in ServerSettings.model_fields}


@pytest.mark.parametrize("name", ["compose/compose.yaml", "kvtide.service", "kubernetes.yaml"])
def test_a_server_is_not_killed_before_it_has_stopped(name):
    pattern = r"(?:stop_grace_period: |TimeoutStopSec=|terminationGracePeriodSeconds: )(\d+)"
    assert int(re.search(pattern, (ROOT / "deploy" / name).read_text())[1]) >= DRAIN_SECONDS + 10


ALERTS = [  # an alert, its series, and their values each minute when all is well and when it is not
    ("KvtideThrashing", "kvtide_thrashing", "0x10 1 0x10", "1x20"),
    ("KvtideTierFailing", "kvtide_tier_up", "1x18 0 1", "1x10 0x10"),
    ("KvtideTierFailing", 'kvtide_tier_errors_total{operation="read"}', "0+1x20", "0+5x20"),
    ("KvtideQueueFull", "vllm:num_requests_waiting", "50x20", "95x20"),
    ("KvtideQueueFull", 'kvtide_requests_total{outcome="refused"}', "3x20", "0+1x20"),
    ("KvtideGpuHot", "kvtide_gpu_temperature_celsius", "75x20", "85x20"),
]


def test_each_alert_fires_when_it_should_and_not_otherwise(tmp_path):
    limit = {"series": "kvtide_max_waiting_requests", "values": "100x20"}
    tests = []
    for alert, series, *courses in ALERTS:
        for values, firing in zip(courses, ([], [{"labels": f'{{alertname="{alert}"}}', "value": 1}]), strict=True):
            query = 'count by (alertname) (ALERTS{alertstate="firing"})'
            check = {"expr": query, "eval_time": "20m", "exp_samples": firing}
            inputs = [limit, {"series": series, "values": values}]
            tests.append({"interval": "1m", "input_series": inputs, "promql_expr_test": [check]})
    (path := tmp_path / "alerts.yml").write_text(yaml.safe_dump({"rule_files": [str(RULES)], "tests": tests}))
    for result in (promtool("check", "rules", RULES), promtool("test", "rules", path)):
        assert result.returncode == 0, result.stdout
