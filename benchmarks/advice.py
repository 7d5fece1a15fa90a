"""The advised hit rates at two and four times a pool's size, beside replays at those sizes.

python -m benchmarks.advice [conversation_trace.jsonl]

No model runs: requests go through the real cache on the workload's own clock. One hash id of a Mooncake trace becomes
one block.
"""

import argparse
import logging
import sys
import time
from pathlib import Path

from kvtide.lab.bench.workloads.traces import read_trace
from kvtide.support.errors import KvtideError
from testkit.hit_rates import Arrival, chats, documents, replay, replayed_rates, rounds


def mooncake(path: Path) -> list[Arrival]:
    numbers: dict[int, int] = {}  # a hash id can be too large for a token
    return [(one.arrival_s, [numbers.setdefault(id, len(numbers)) for id in one.hash_ids]) for one in read_trace(path)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", type=Path, nargs="?", help="a Mooncake trace, in JSON Lines")
    trace = parser.parse_args().trace
    logging.disable(logging.WARNING)  # small pools thrash, and say so
    cases = [
        ("chats", chats(6000), (100, 400)),
        ("chats, short", chats(500), (100, 400)),
        ("documents", documents(4000), (100, 500)),
        ("rounds", rounds(3000), (150, 400)),
        ("rounds, short", rounds(250), (200,)),
    ]
    try:
        cases += [("Mooncake", mooncake(trace), (1000, 4000, 16_000))] if trace else []
    except KvtideError as error:
        sys.exit(str(error))
    print("workload        blocks  hit rate  2x advised  replayed  4x advised  replayed  ms to advise")
    for name, arrivals, sizes in cases:
        for num_blocks in sizes:
            hit_rates, _ = replay(arrivals, num_blocks)
            start = time.process_time()
            advice = hit_rates.estimate()
            cost = time.process_time() - start
            pairs = zip(advice.estimates.values(), replayed_rates(arrivals, num_blocks, advice), strict=True)
            figures = "".join(f"{advised:12.1%}{replayed:10.1%}" for advised, replayed in pairs)
            print(f"{name:14}{num_blocks:8,}{advice.hit_rate:10.1%}{figures}{1000 * cost:14.1f}", flush=True)


if __name__ == "__main__":
    main()
