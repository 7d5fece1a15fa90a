"""The real vllm-router, on loopback."""

import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress

from testkit.servers import free_ports


@contextmanager
def vllm_router(*flags):
    """Yields its URL."""
    port, metrics_port = free_ports(2)
    command = [sys.executable, "-m", "vllm_router.launch_router", "--host=127.0.0.1", f"--port={port}"]
    command += ["--log-level=error", "--prometheus-host=127.0.0.1", f"--prometheus-port={metrics_port}", *flags]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as router:
        try:
            while router.poll() is None:
                with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}"
        finally:
            router.kill()
