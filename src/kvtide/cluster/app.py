"""The Serve application. A Serve config file names `kvtide.cluster.app:build`."""

from collections.abc import Mapping
from typing import Any, cast

from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.handle import DeploymentHandle
from starlette.applications import Starlette
from starlette.types import Receive, Scope, Send

from kvtide.cluster import split
from kvtide.cluster.gateway import Gateway
from kvtide.cluster.replica import Replica
from kvtide.cluster.router import ConversationRouter
from kvtide.runtime.roles import check_role
from kvtide.server.app import guard
from kvtide.server.run import drain_seconds
from kvtide.settings import ServerSettings
from kvtide.support.errors import KvtideError

_ROUTER: dict[str, Any] = {"request_router_class": ConversationRouter}  # Ray mistypes these keywords


def build(args: Mapping[str, Any]) -> serve.Application:
    """`args` are the settings of `kvtide serve`."""
    settings = ServerSettings.resolve({name.replace("-", "_"): value for name, value in args.items()}).reported()
    for name in ("ssl_certfile", "ssl_keyfile", "ssl_cert_reqs", "download_dir", "hf_token"):
        if getattr(settings, name):
            raise KvtideError(f"{name} is for `kvtide serve`; set it in Serve's http_options or runtime_env")
    ingress = serve.deployment(
        name="gateway",
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=_capacity(settings) * (settings.replicas or 1),
        logging_config={"enable_access_log": False},
    )(serve.ingress(_ToGateway())(_Ingress))
    return ingress.bind(replicas(settings, has_gpu=settings.device not in (None, "cpu")), settings)


def replicas(settings: ServerSettings, *, has_gpu: bool) -> serve.Application:
    check_role(settings)
    threads, count = settings.threads or 1, settings.replicas or 1
    deployment = serve.deployment(
        ray_actor_options={"num_cpus": threads, "num_gpus": int(has_gpu)},
        max_ongoing_requests=_capacity(settings),
        health_check_period_s=2,
        graceful_shutdown_wait_loop_s=0.2,
        graceful_shutdown_timeout_s=drain_seconds(settings),
        max_constructor_retry_count=1,
        logging_config={"enable_access_log": False, "log_level": "WARNING"},
    )(Replica)
    own_threads = None if has_gpu or settings.backend == "reference" else threads
    # Keys stop at the gateway. A replica gets as many stand-ins, since their number decides what it may show.
    stand_ins = [f"key {number}" for number in range(settings.num_tenants)]
    without_secrets: dict[str, object] = {"api_key": stand_ins, "tenants": {}, "hf_token": None}
    own, prefills = settings.model_copy(update={"threads": own_threads, **without_secrets}), None
    if settings.prefill_replicas:
        own = own.model_copy(update={"prefill_replicas": None, "kv_role": "decode"})
        prefills = deployment.options(name=split.DEPLOYMENT, num_replicas=settings.prefill_replicas).bind(
            own.model_copy(update={"kv_role": "prefill", "kv_events_config": {}}), count, None
        )
    routing = RequestRouterConfig(**_ROUTER)
    return deployment.options(name="engine", num_replicas=count, request_router_config=routing).bind(own, 0, prefills)


def _capacity(settings: ServerSettings) -> int:
    """More than an engine takes, so that its own 429 answers a full queue, and Ray's queue never hides one."""
    return 2 * (settings.max_num_seqs + settings.max_waiting_requests)


class _Ingress:
    def __init__(self, engines: "DeploymentHandle[Any]", settings: ServerSettings) -> None:
        self.front = guard(Gateway(engines, settings), settings)


class _ToGateway:
    """Serve wants the ASGI application before the deployment that it belongs to exists."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await Starlette()(scope, receive, send)
            return
        path = scope["path"].removeprefix(scope.get("root_path", "")) or "/"
        ingress = cast(_Ingress, serve.get_replica_context().servable_object)
        await ingress.front({**scope, "path": path, "root_path": ""}, receive, send)
