import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from kvtide.cluster import loopback
from tests.cluster.rig import PATIENCE, running

# A cluster on loopback where Serve already runs. It answers each line with the actors that it has.
HEAD = """
import sys
from kvtide.cluster import connect
with connect.connected(None):
    import ray
    from ray import serve
    serve.start(proxy_location="Disabled")
    print("head:", ray.get_runtime_context().gcs_address, flush=True)
    for _ in sys.stdin:
        alive = [actor["ActorClassName"] for actor in ray._private.state.actors().values() if actor["State"] != "DEAD"]
        print("head:", *sorted(alive), flush=True)
"""


@pytest.fixture(scope="module")
def head():
    """Its address, and a function that lists its actors."""
    job = {"runtime_env": {"worker_process_setup_hook": loopback.WORKER_HOOK}}
    with (
        subprocess.Popen([sys.executable, "-c", HEAD], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as ray,
        pytest.MonkeyPatch.context() as patch,
    ):
        answers = (line.split()[1:] for line in ray.stdout if line.startswith("head:"))

        def actors():
            print(file=ray.stdin, flush=True)
            return next(answers)

        for name, value in {**loopback.VARIABLES, "RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps(job)}.items():
            patch.setenv(name, value)
        try:
            yield next(answers)[0], actors
        finally:
            ray.communicate()


@pytest.mark.timeout(900)
def test_a_joined_cluster_is_left_as_it_was_found(head, tiny_model, tmp_path):
    address, actors = head
    before = actors()
    with running(tmp_path, tiny_model, "--ray-address", address, "--threads", "1") as joined:
        assert joined.fetch("/v1/completions", {"prompt": "Hello", "max_tokens": 1}).status == 200
        assert actors() != before
        joined.process.send_signal(signal.SIGTERM)
        assert joined.process.wait(PATIENCE) == 0, joined.log
    assert actors() == before


@pytest.mark.timeout(900)
def test_a_replica_that_cannot_start_gives_its_reason_in_one_line(head, tiny_model):
    flags = ["--ray-address", head[0], "--threads=1", "--port=0", "--max-model-len=9999"]
    command = [sys.executable, "-m", "kvtide", "serve", tiny_model, *flags]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=2 * PATIENCE)
    assert ended.returncode == 1
    assert "\nkvtide: --max-model-len is 9,999 but the model's context is 2,048 tokens" in ended.stderr


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_example_config_builds_two_replicas_behind_the_cache_aware_router():
    from ray.serve.schema import ServeDeploySchema

    from kvtide.cluster import app
    from kvtide.cluster.router import ConversationRouter

    text = (Path(__file__).parents[2] / "examples" / "ray_serve.yaml").read_text()
    (config,) = ServeDeploySchema(**yaml.safe_load(text)).applications
    assert config.import_path == f"{app.__name__}:{app.build.__name__}"
    engines = app.build(config.args)._bound_deployment.init_args[0]._bound_deployment
    assert (engines.num_replicas, engines.ray_actor_options["num_cpus"]) == (2, 1)
    routing = engines._deployment_config.request_router_config
    assert routing.get_request_router_class().__name__ == ConversationRouter.__name__
