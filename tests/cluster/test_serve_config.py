from pathlib import Path

import pytest
import yaml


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
