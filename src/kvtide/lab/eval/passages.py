"""What is measured: a context, which the cache holds, and the tokens that follow it."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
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
    recall_passages: int = 2  # each has a fact at every depth
    seed: int = 0

    @property
    def length(self) -> int:
        return self.context + 1 + self.scored

    @property
    def num_texts(self) -> int:
        return max(self.passages, self.recall_passages)


class Fact(NamedTuple):
    depth: float
    answer: slice  # of the passage's targets


@dataclass(frozen=True, eq=False)
class Passage:
    prompt: list[int]  # the context and one more token, so that a tier can supply the whole context
    targets: list[int]  # fed to the engine one by one, as if it had drawn them
    facts: Sequence[Fact] = ()  # with any, only their recall is scored
    salt: str = ""  # passages of one text must not share blocks, or their bytes and their work would count only once


def cut_texts(tokenizer: Tokenizer, tokens: list[int], sample: Sample) -> list[list[int]]:
    """Consecutive stretches, each begun as the model expects a text to begin."""
    starts = range(0, sample.num_texts * sample.length, sample.length)
    return [(tokenizer.encode("") + tokens[start : start + sample.length])[: sample.length] for start in starts]


def make_passages(tokenizer: Tokenizer, texts: Sequence[list[int]], sample: Sample) -> list[Passage]:
    rng, split = random.Random(sample.seed), sample.context + 1
    plain = [Passage(text[:split], text[split:]) for text in texts[: sample.passages]]
    quizzes = [_quiz(tokenizer, text, sample.context, rng) for text in texts[: sample.recall_passages]]
    return [replace(passage, salt=str(at)) for at, passage in enumerate(plain + quizzes)]


def _quiz(tokenizer: Tokenizer, text: list[int], context: int, rng: random.Random) -> Passage:
    """The questions come after the context, so no policy knows them when it chooses its rows."""

    def encode(words: str) -> list[int]:
        return tokenizer.encode(words, add_special_tokens=False)

    facts = [
        (depth, f"The secret code of the {made_up_name(rng)} {thing} is", str(rng.randint(10_000, 99_999)))
        for depth, thing in zip(DEPTHS, rng.sample(_THINGS, len(DEPTHS)), strict=True)
    ]
    statements = [(depth, f" {opening} {code}.") for depth, opening, code in facts]
    if (needed := 2 * sum(len(encode(statement)) for _, statement in statements)) > context:
        raise KvtideError(
            f"a context of {context:,} tokens is too short to hide {len(facts)} facts in; "
            f"raise it to {needed:,}, or give --recall-passages 0"
        )
    questions, asked = encode("\n\n"), []
    for depth, opening, code in rng.sample(facts, len(facts)):
        # Encoded whole, since a tokenizer may join the space to the first digit.
        start = len(questions) + len(encode(f" {opening}"))
        questions += encode(f" {opening} {code}")
        asked.append(Fact(depth, slice(start - 1, len(questions) - 1)))
        questions += encode(".")
    return Passage(plant(tokenizer, text, statements, context) + questions[:1], questions[1:], asked)
