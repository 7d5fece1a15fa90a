"""Replaces two servers in turn while chats go on, behind HAProxy. Run it from the repository's root:

    python -m benchmarks.restart MODEL

It needs haproxy on the PATH. Neither the balancer nor the clients send a request twice.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from testkit.servers import HOST, free_ports

CLIENTS, FIRST_TOKENS, TURN_TOKENS, REPLY_TOKENS = 4, 1024, 4, 16
SETTLE_SECONDS = 6  # for the balancer to send requests to a new server
BALANCER = """
defaults
  mode http
  retries 0
  timeout connect 1s
  timeout client 5m
  timeout server 5m
listen kvtide
  bind {host}:{0}
  balance roundrobin
  option httpchk GET /ready
  default-server check inter 1s fall 2 rise 1
  server first {host}:{1}
  server second {host}:{2}
"""


def start(stack, command):
    process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
    stack.callback(process.kill)
    return process


def serve(stack, model, port, folder, *further):
    flags = f"--port={port} --kv-tier={folder} --threads=1 --quantization=w8a8 --request-log=off"
    process = start(stack, [sys.executable, "-m", "kvtide", "serve", model, *flags.split(), *further])
    assert any(line.startswith("Ready") for line in process.stderr), "a server did not start"
    return process


def chat(port, seed, has_begun, is_over):
    """The usage of each turn after the first, or None for one that failed."""
    dice, usages = random.Random(seed), []
    prompt = dice.choices(range(300, 20_000), k=FIRST_TOKENS)
    with closing(HTTPConnection(HOST, port, timeout=300)) as connection:
        while not is_over.is_set():
            body = {"prompt": prompt, "max_tokens": REPLY_TOKENS, "ignore_eos": True}
            try:
                connection.request("POST", "/v1/completions", json.dumps(body))
                usages.append(json.load(connection.getresponse())["usage"])
            except (OSError, HTTPException, ValueError, KeyError):
                usages.append(None)
                connection.close()
            if len(usages) == 1:
                has_begun.wait()
            prompt += dice.choices(range(300, 20_000), k=TURN_TOKENS)
    return usages[1:]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    model, (front, *ports) = parser.parse_args().model, free_ports(3)
    has_begun, is_over = threading.Barrier(CLIENTS + 1), threading.Event()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        servers = [serve(stack, model, port, folder) for port in ports]
        (folder / "haproxy.cfg").write_text(BALANCER.format(front, *ports, host=HOST))
        start(stack, ["haproxy", "-db", "-f", folder / "haproxy.cfg"])
        time.sleep(1)
        pool = stack.enter_context(ThreadPoolExecutor(CLIENTS))
        stack.callback(is_over.set)
        chats = [pool.submit(chat, front, seed, has_begun, is_over) for seed in range(CLIENTS)]
        has_begun.wait()
        for server, port in zip(servers, ports, strict=True):
            server.terminate()
            assert server.wait() == 0
            serve(stack, model, port, folder)
            time.sleep(SETTLE_SECONDS)
        is_over.set()
        turns = [usage for each in chats for usage in each.result()]
    shares = [turn["prompt_tokens_details"]["cached_tokens"] / turn["prompt_tokens"] for turn in turns if turn]
    print(f"{turns.count(None)} of {len(turns)} returning turns failed.")
    print(f"Their prompts were {sum(shares) / len(shares):.1%} cached on average, and at least {min(shares):.1%}.")


if __name__ == "__main__":
    main()
