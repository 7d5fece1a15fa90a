"""What is measured: a context, which the cache holds, and the tokens that follow it."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import NamedTuple

from kvtide.lab.needles import plant
from kvtide.lab.prompts import made_up_name
from kvtide.support.errors import KvtideError
from kvtide.text.tokenizer import Tokenizer

DEPTHS = (0.1, 0.3, 0.5, 0.7, 0.9)
_THINGS = ("vault", "lighthouse", "library", "garden gate", "observatory", "cellar", "workshop", "archive", "boathouse")


@dataclass(frozen=True, kw_only=True)
class Sample:
    """How much is measured."""

    context: int = 1024
    scored: int = 128  # tokens after each context
    passages: int = 4
    recall_passages: int = 2
    facts: int = len(DEPTHS)  # in each of those, evenly spread
    seed: int = 0

    @property
    def length(self) -> int:
        return self.context + 1 + self.scored

    @property
    def num_texts(self) -> int:
        return max(self.passages, self.recall_passages)


class Fact(NamedTuple):
    depth: float  # the nearest of DEPTHS
    answer: slice  # of the passage's targets


@dataclass(frozen=True, eq=False)
class Passage:
    prompt: list[int]  # the context and one more token, so that a tier can supply the whole context
    targets: list[int]  # fed to the engine one by one, as if it had drawn them
    facts: Sequence[Fact] = ()  # with any, only their recall is scored
    salt: str = ""  # passages of one text must not share blocks, or their bytes and their work would count only once


class _Quiz(NamedTuple):
    statements: list[tuple[float, str]]  # each with its depth
    questions: list[int]
    facts: list[Fact]


def cut_texts(tokenizer: Tokenizer, tokens: list[int], sample: Sample) -> list[list[int]]:
    """Consecutive stretches, each begun as the model expects a text to begin."""
    starts = range(0, sample.num_texts * sample.length, sample.length)
    return [(tokenizer.encode("") + tokens[start : start + sample.length])[: sample.length] for start in starts]


def make_passages(tokenizer: Tokenizer, texts: Sequence[list[int]], sample: Sample) -> list[Passage]:
    split = sample.context + 1
    passages = [Passage(text[:split], text[split:]) for text in texts[: sample.passages]]
    for text, (statements, questions, facts) in zip(texts, _quizzes(tokenizer, sample), strict=False):
        context = plant(tokenizer, text, statements, sample.context)
        passages.append(Passage(context + questions[:1], questions[1:], facts))
    return [replace(passage, salt=str(at)) for at, passage in enumerate(passages)]


def longest_passage(tokenizer: Tokenizer, sample: Sample) -> int:
    """In tokens, whatever the text."""
    return max([sample.length, *(sample.context + len(quiz.questions) for quiz in _quizzes(tokenizer, sample))])


def _quizzes(tokenizer: Tokenizer, sample: Sample) -> Iterator[_Quiz]:
    """The questions come after the context, so no policy knows them when it chooses its rows."""

    def encode(words: str) -> list[int]:
        return tokenizer.encode(words, add_special_tokens=False)

    rng, count = random.Random(sample.seed), sample.facts
    for _ in range(sample.recall_passages):
        things = islice(cycle(rng.sample(_THINGS, min(count, len(_THINGS)))), count)
        facts: dict[str, tuple[float, str]] = {}  # by their opening, which must be no other's
        for at, thing in enumerate(things):
            while (opening := f"The secret code of the {made_up_name(rng)} {thing} is") in facts:
                pass
            facts[opening] = (at + 0.5) / count, str(rng.randint(10_000, 99_999))
        statements = [(depth, f" {opening} {code}.") for opening, (depth, code) in facts.items()]
        if (needed := 2 * sum(len(encode(statement)) for _, statement in statements)) > sample.context:
            raise KvtideError(
                f"a context of {sample.context:,} tokens is too short to hide {count} facts in; "
                f"raise it to {needed:,}, lower --facts, or give --recall-passages 0"
            )
        questions, asked = encode("\n\n"), []
        for opening, (depth, code) in rng.sample([*facts.items()], count):
            # Encoded whole, since a tokenizer may join the space to the first digit.
            start = len(questions) + len(encode(f" {opening}"))
            questions += encode(f" {opening} {code}")
            asked.append(Fact(DEPTHS[int(depth * len(DEPTHS))], slice(start - 1, len(questions) - 1)))
            questions += encode(".")
        yield _Quiz(statements, questions, asked)
