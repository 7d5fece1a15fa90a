"""What the model is asked to write, when it is given no text."""

import random

from kvtide.lab.generation import as_chat
from kvtide.runtime import Runtime

_OPENINGS = (
    "{name} (born {day} March {year}) is a",
    "{name} was an officer and explorer who, in {year},",
    "The Battle of {place} was fought in {year} between",
    "{place} is a town and civil parish on the",
    '"{place} Nights" is a song written by {name} and',
    "The {year} {place} earthquake",
    "{place} Castle is a ruined fortress. History:",
    "{place}, June {day} (News) - {name}, the chief executive of",
    "The {year} season was the first for {place} United under {name}. The team",
    "The {place} warbler is a species of bird first described by {name} in {year}. It",
    "Chapter {day}\n\n{name} had not been to {place} since",
    "Abstract. We follow {name} ({year}) in measuring",
    "The film, directed by {name} and released in {year}, tells",
    "Minutes of the {place} council, {day} May. Present: {name},",
    "Interview with {name}\n\nQ:",
    "# {place} inventory tool, by {name}\nimport",
)
_REQUESTS = (
    "Write a long story about {name}, who moves to {place} in {year} and meets three strangers.",
    "Write a Python class that keeps the accounts of {name}'s shop in {place}, with tests.",
    "Plan a trip of {day} days to {place} for {name}, with times and prices.",
    "{name} saves {day} coins a week. Set several problems about this, and solve each step by step.",
)
_ONSETS = ("b", "br", "c", "ch", "d", "f", "g", "h", "k", "l", "m", "n", "p", "r", "s", "st", "t", "v", "w", "z")
_RHYMES = ("a", "al", "an", "ar", "e", "el", "en", "er", "i", "ick", "in", "is", "o", "on", "or", "ow", "u", "und")


def made_up_name(rng: random.Random) -> str:
    return "".join(rng.choice(_ONSETS) + rng.choice(_RHYMES) for _ in range(rng.randint(2, 3))).capitalize()


def writing_prompts(runtime: Runtime, count: int, seed: int, *, shuffle: bool = False) -> list[list[int]]:
    """Their names are made up, so that only the context can tell what they are. `shuffle` varies a small count."""
    rng, templates, prompts = random.Random(seed), [*_OPENINGS, *_REQUESTS], []
    if shuffle:
        rng.shuffle(templates)
    for index in range(count):
        template = templates[index % len(templates)]
        text = template.format(
            name=f"{made_up_name(rng)} {made_up_name(rng)}",
            place=made_up_name(rng),
            year=rng.randint(1750, 2015),
            day=rng.randint(2, 28),
        )
        prompts.append(as_chat(runtime, text) if template in _REQUESTS else runtime.tokenizer.encode(text))
    return prompts
