"""The text that a calibration is fitted to: the user's, or the model's own."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from kvtide.lab.files import read_tokens
from kvtide.lab.generation import as_chat, write_documents
from kvtide.runtime import Runtime
from kvtide.text.tokenizer import Tokenizer

DOCUMENT_TOKENS = 512  # small models ramble beyond this
_OPENINGS = (
    "The history of the city begins in the year",
    "def merge_intervals(intervals):\n",
    "It was nearly midnight when the ferry",
    "Abstract. We study the effect of",
    "Q: How do I reset my router?\nA:",
    "Shares fell sharply on Tuesday after",
    "She was born in 1911 in",
    '{"orders": [{"id": 4821, "customer":',
    "Proof. Suppose that the number",
    "The species is found in",
    "This Agreement is entered into by",
    "Preheat the oven to",
    "The album was released in",
    "La semaine dernière, le gouvernement",
    "Dear Mr. Okafor,\n\nThank you for",
    "During the war, the regiment",
    "#include <stdio.h>\n\nint",
    "The patient, a 54-year-old",
    '"You never told me," he said.',
    "In the second half, the visitors",
    "## Installation\n\nTo install",
    "A train leaves the station at 9:40 and",
    "Die Geschichte des Landes",
    "The storm made landfall near",
    "I bought this last month and",
    "SELECT c.name, SUM(",
    "Philosophers have long argued that",
    "| Year | Winner | Score |\n|",
)
_QUESTIONS = (
    "Explain how vaccines work, step by step.",
    "Write a Python class for a bank account, with tests.",
    "Plan three days in Kyoto for a family of four.",
    "请介绍一下长城的历史。",
)


def write_text(runtime: Runtime, num_tokens: int) -> list[int]:
    """What the model writes after openings of many kinds, end to end. The same each time."""
    prompts = [*map(runtime.tokenizer.encode, _OPENINGS)]
    length = min(DOCUMENT_TOKENS, runtime.engine.max_prompt_tokens)
    for at, question in enumerate(_QUESTIONS):
        prompts.insert(3 + 8 * at, as_chat(runtime, question))
    prompts = list(itertools.islice(itertools.cycle(prompts), -(-num_tokens // length)))
    # A BOS token's row looks like a first row wherever it stands, and the codec keeps those exact.
    skipped = len(runtime.tokenizer.encode(""))
    documents = write_documents(runtime, prompts, length, seed=0)
    return [token for document in documents for token in document[skipped:]][:num_tokens]


def choose_text(paths: Sequence[Path], tokenizer: Tokenizer, least: int, most: int) -> list[int]:
    """The beginning of each file, in shares as equal as their lengths allow."""
    read_tokens(paths, tokenizer, at_least=least, at_most=least)
    texts = [read_tokens([path], tokenizer, at_least=0, at_most=most) for path in paths]
    lengths = [0] * len(texts)
    for done, at in enumerate(sorted(range(len(texts)), key=lambda at: len(texts[at]))):
        lengths[at] = min(len(texts[at]), (most - sum(lengths)) // (len(texts) - done))
    return [token for text, length in zip(texts, lengths, strict=True) for token in text[:length]]
