"""Fixtures of real servers. They skip where a program is missing, or fail if KVTIDE_TEST_REQUIRE_SERVICES is set."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from testkit.servers import RedisServer, S3Server, free_ports


def require(service):
    if not shutil.which(service.program):
        give_up = pytest.fail if os.environ.get("KVTIDE_TEST_REQUIRE_SERVICES") else pytest.skip
        give_up(f"{service.program} is not on the PATH; install {service.package}")
    return service


@pytest.fixture
def redis_server(tmp_path_factory):
    """A new, empty server."""
    with require(RedisServer)(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture
def redis_cluster(tmp_path_factory):
    """A node in cluster mode, which is not started yet."""
    options = "--cluster-enabled", "yes", "--cluster-port", str(*free_ports(1))
    return require(RedisServer)(tmp_path_factory.mktemp("redis"), *options)


@pytest.fixture(scope="session", autouse=True)
def shared_s3_server(tmp_path_factory):
    """It sits idle for 15 s as it starts. In a parallel run, which is a long one, other tests use that time."""
    server = S3Server(tmp_path_factory.mktemp("s3"))
    with ThreadPoolExecutor(1) as starter:
        if "PYTEST_XDIST_WORKER" in os.environ and shutil.which(server.program):
            starter.submit(server.start)
        yield server, starter
    server.stop()


@pytest.fixture
def s3_server(shared_s3_server):
    """One server for all tests. To fake its death quickly, close a Proxy."""
    server, starter = shared_s3_server
    starter.submit(require(server).start).result()
    return server
