"""What structured output costs its own stream, and a plain one beside it.

python benchmarks/grammars.py [MODEL]
"""

import sys
import threading
import time
from itertools import pairwise
from statistics import median

from kvtide import LLM, SamplingParams, StructuredOutputsParams

NUM_TOKENS = 200
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 30}, "age": {"type": "integer", "maximum": 120}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
PEOPLE = StructuredOutputsParams(json={"type": "array", "items": PERSON, "minItems": 50})


def gaps(llm: LLM, structure: StructuredOutputsParams | None = None) -> list[float]:
    """Milliseconds before each token, the first included."""
    params = SamplingParams(temperature=0, max_tokens=NUM_TOKENS, ignore_eos=True, structured_outputs=structure)
    times = [time.perf_counter()]
    times += [time.perf_counter() for _ in llm.generate_stream("People, as JSON:", params)]
    return [1000 * (later - earlier) for earlier, later in pairwise(times)]


def show(name: str, measured: list[float]) -> None:
    first, *rest = measured
    print(f"{name:38} first token {first:6.1f} ms; then median {median(rest):5.1f} ms, longest {max(rest):5.1f} ms")


def main() -> None:
    with LLM(sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-360M-Instruct", speculate=0) as llm:
        gaps(llm)
        show("Plain, alone", gaps(llm))
        first: list[float] = []
        beside = threading.Timer(0.1, lambda: first.extend(gaps(llm, PEOPLE)))
        beside.start()
        show("Plain, while the first grammar starts", gaps(llm))
        beside.join()
        show("The first grammar", first)
        show("A later grammar, alone", gaps(llm, PEOPLE))


if __name__ == "__main__":
    main()
