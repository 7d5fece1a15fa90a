"""`kvtide serve --replicas`: the replicas run on Ray, and the gateway in this process, which spares a proxy's hop."""

import logging
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from kvtide.cluster import connect
from kvtide.models.checkpoints import hub
from kvtide.server import run
from kvtide.server.app import guard
from kvtide.settings import ServerSettings
from kvtide.support.errors import KvtideError

if TYPE_CHECKING:
    from ray.serve import Application
    from ray.serve.handle import DeploymentHandle


def serve_replicas(settings: ServerSettings, port: int, starting: run.Starting) -> None:
    connect.check(settings)
    if not settings.ray_address:
        hub.locate(settings.model, settings.revision)  # one download, with its progress in view
    with connect.connected(settings.ray_address) as nodes:
        from kvtide.cluster.app import replicas
        from kvtide.cluster.gateway import Gateway

        threads, has_gpu = connect.threads_for_each(settings, nodes), connect.uses_gpus(settings, nodes)
        run.say(f"Starting replicas: {settings.num_engines}, each with {threads} CPU{' and a GPU' * has_gpu}")
        application = replicas(settings.model_copy(update={"threads": threads}), has_gpu=has_gpu)
        name = f"kvtide-{socket.gethostname()}-{port}"
        with _deployed(application, name, is_private=not settings.ray_address) as handle:
            gateway = Gateway(handle, settings)
            run.calm_collector()
            starting.run(lambda listener: listener.answer_with(guard(gateway, settings), gateway.fail))


@contextmanager
def _deployed(application: "Application", name: str, *, is_private: bool) -> Iterator["DeploymentHandle[Any]"]:
    from ray import serve

    from kvtide.cluster.replica import REFUSAL

    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno > logging.INFO)  # Serve resets levels
    was_running = serve.context._get_global_client(raise_if_no_controller_running=False) is not None
    try:
        if not was_running:
            serve.start(proxy_location="Disabled", logging_config={"log_level": "CRITICAL"})
        try:
            handle = serve.run(application, name=name, route_prefix=None)
        except RuntimeError as error:
            status = serve.status().applications.get(name)
            report = "\n".join(each.message for each in status.deployments.values()) if status else str(error)
            cause = re.findall(f"RuntimeError: {REFUSAL}(.*)", report)
            raise KvtideError(cause[-1] if cause else f"the replicas did not start: {report}") from error
        yield handle
    finally:
        serve.delete(name)
        if not (is_private or was_running) and not serve.status().applications:
            serve.shutdown()
