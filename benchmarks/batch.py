"""What `kvtide run-batch` saves: shuffled questions on documents, of which the pool holds few.

usage: python benchmarks/batch.py MODEL [--requests N] [--documents N] [--tokens N] [--held N] [FLAGS OF run-batch]

The first run is killed halfway, and a second finishes it.
"""

import argparse
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from kvtide.contract.layout import BLOCK_TOKENS, blocks_for
from kvtide.models.checkpoints import hub
from kvtide.models.config import ModelConfig

QUESTION_TOKENS, REPLY_TOKENS = 4, 2


def write_batch(path, options, vocabulary):
    dice = random.Random(0)
    documents = [dice.choices(vocabulary, k=options.tokens) for _ in range(options.documents)]
    with path.open("w") as file:
        for number in dice.sample(range(options.requests), options.requests):
            prompt = documents[number % options.documents] + dice.choices(vocabulary, k=QUESTION_TOKENS)
            body = {"prompt": prompt, "max_tokens": REPLY_TOKENS, "ignore_eos": True}
            print(json.dumps({"custom_id": str(number), "url": "/v1/completions", "body": body}), file=file)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    for name, default in (("requests", 10_000), ("documents", 100), ("tokens", 256), ("held", 5)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options, flags = parser.parse_known_args()
    config = ModelConfig.read(hub.locate(options.model))
    pool_bytes = options.held * blocks_for(options.tokens + QUESTION_TOKENS) * config.cache.block_bytes
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        write_batch(source, options, range(300, config.vocab_size))
        command = [sys.executable, "-m", "kvtide", "run-batch", options.model, "-i", source, "-o", target]
        command += ["--kv-cache-memory-bytes", str(pool_bytes), *flags]
        target.touch()
        start = time.monotonic()
        with subprocess.Popen(command) as process:
            while process.poll() is None and target.read_bytes().count(b"\n") < options.requests // 2:
                time.sleep(0.5)
            process.kill()
        subprocess.run(command, check=True)
        seconds, rows = time.monotonic() - start, [*map(json.loads, target.read_bytes().splitlines())]

    assert sorted(int(row["custom_id"]) for row in rows) == [*range(options.requests)], "a line is lost or doubled"
    cached = sum(row["response"]["body"]["usage"]["prompt_tokens_details"]["cached_tokens"] for row in rows)
    possible = (options.requests - options.documents) * (options.tokens // BLOCK_TOKENS * BLOCK_TOKENS)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
    print(f"{cached / possible:.2%} of the possible hits, each line once, in {seconds:.0f} s and {peak:,.0f} MiB")


if __name__ == "__main__":
    main()
