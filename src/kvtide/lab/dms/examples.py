"""Training examples: stretches of text, with facts planted early and asked for late.

Plain text seldom needs a distant row, so gates trained on it alone drop what a later question is about.
"""

import math
import random
import string
from collections.abc import Sequence

from kvtide.lab.dms.recipe import Recipe
from kvtide.lab.needles import plant
from kvtide.lab.prompts import made_up_name
from kvtide.text.tokenizer import Tokenizer

# A statement, and a later passage that needs it. None is among those of `kvtide eval`.
_FACTS = (
    (" {name}'s {thing} is {value}.", "\nQuestion: What is {name}'s {thing}?\nAnswer: {name}'s {thing} is {value}.\n"),
    (" Note that {value} is the {thing} of {name}.", " As noted, the {thing} of {name} is {value}."),
    ("\n{name} {thing}: {value}\n", "\nTo repeat, {name} {thing}: {value}\n"),
    (" {name} wrote down {value} as the {thing}.", " What {name} wrote down as the {thing} was {value}."),
    (' "My {thing} is {value}," said {name}.', ' {name} said again, "My {thing} is {value}."'),
    (" They gave {name} the {thing} {value} that year.", " Earlier they gave {name} the {thing} {value}."),
    (" In {name}, people use {value} for a {thing}.", " Remember that in {name}, people use {value} for a {thing}."),
)
_THINGS = (
    *("ticket", "address", "nickname", "account", "locker", "motto", "call sign", "booking reference", "score"),
    *("licence", "user name", "lucky charm", "seat", "invoice", "pet", "home town", "favourite thing", "order"),
)
_WORDS = (
    *("lantern", "walnut", "harbour", "violet", "copper", "meadow", "falcon", "pepper", "winter", "saddle", "river"),
    *("marble", "candle", "tiger", "orchard", "yellow", "hammer", "cloud", "piano", "bridge", "silver", "onion"),
)
_TOKENS_FOR_EACH_FACT = 256  # at least


class Examples:
    """Example i depends on the seed and i alone, so a resumed run sees what an unbroken one would."""

    def __init__(self, tokenizer: Tokenizer, documents: Sequence[list[int]], text: list[int], recipe: Recipe) -> None:
        self._tokenizer, self._documents, self._text, self._recipe = tokenizer, documents, text, recipe

    def __getitem__(self, index: int) -> list[int]:
        rng, context = random.Random(f"{self._recipe.seed} {index}"), self._recipe.context
        # The model's own documents range wider than most texts, so they make up to three examples in four.
        share = min(0.75, len(self._documents) / self._recipe.num_examples) if self._text else 1
        document = math.ceil(index * share)
        if document == math.ceil((index + 1) * share):
            start = rng.randint(0, len(self._text) - context)
            tokens = self._tokenizer.encode("") + self._text[start : start + context]
        else:
            tokens = self._documents[document % len(self._documents)]
        pieces = []
        for _ in range(rng.randint(0, context // _TOKENS_FOR_EACH_FACT)):
            words = {"name": made_up_name(rng), "thing": rng.choice(_THINGS), "value": _value(rng)}
            statement, question = (template.format(**words) for template in rng.choice(_FACTS))
            pieces += [(rng.uniform(0.02, 0.5), statement), (rng.uniform(0.6, 1), question)]
        return plant(self._tokenizer, tokens, pieces, context)


def _value(rng: random.Random) -> str:
    def drawn(alphabet: str, low: int, high: int) -> str:
        return "".join(rng.choices(alphabet, k=rng.randint(low, high)))

    return rng.choice(
        [
            drawn(string.digits, 2, 7),
            f"{drawn(string.ascii_uppercase, 1, 3)}-{drawn(string.digits, 2, 4)}",
            made_up_name(rng),
            " ".join(rng.sample(_WORDS, rng.randint(1, 2))),
        ]
    )
