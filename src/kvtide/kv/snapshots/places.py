"""Where a sequence's snapshots are taken, and what each is worth. A place counts whole blocks from the start."""

from collections.abc import Iterable, Mapping
from typing import Literal

from kvtide.contract.layout import BLOCK_TOKENS

Place = Literal[
    "system",  # the end of what many conversations share: the system prompt and the tools
    "message",  # the start of the last message, for an edit of it
    "turn",  # its end, for a next turn whose template rewrites the reply
    "prompt",  # the prompt's end, for a retry and for other samples
    "reply",  # as far as the sequence came
    "fork",  # where the prompt left one that was known
    "interval",  # for an edit in the middle of a long prompt
    "source",  # where the sequence itself resumed
]

# Of the requests that come back to a sequence, roughly the share that has no use for any later snapshot.
# The places without an entry are those that the sequence's rows are kept for.
_ODDS: dict[Place, float] = {"message": 0.05, "interval": 0.05, "source": 0.05, "fork": 0.25}
_MOST_FOR_A_DETOUR = 0.5


def choose_places(
    given: Iterable[tuple[int, Place]], prompt_len: int, start: int, departure: int, interval: int
) -> dict[int, Place]:
    """For a sequence that resumes at `start`, and whose first `departure` blocks were known. `given` counts tokens."""
    end = (prompt_len - 1) // BLOCK_TOKENS  # a retry computes the last token again
    wanted: list[tuple[int, Place]] = [(at, "interval") for at in range(interval, end, interval)]
    wanted += [(start, "source"), (min(departure, end), "fork"), (end, "prompt")]
    wanted += ((min(num_tokens // BLOCK_TOKENS, end), place) for num_tokens, place in given)
    places: dict[int, Place] = {}
    for at, place in sorted(wanted, key=lambda entry: _ODDS.get(entry[1], 1)):
        is_needless = place in _ODDS and place != "source" and at <= start + 1  # it would spare a block at most
        if at >= max(start, 1) and not is_needless:
            places[at] = place
    return places


def weigh(places: Mapping[int, Place], sizes: Mapping[int, int]) -> dict[int, float]:
    """For each of a sequence's snapshots, the blocks of computing that a return is spared by each block of memory.

    The rows up to a snapshot are of no use without it, so they go with it and count as its memory. Only a detour's
    rows are there anyway, for a later snapshot.
    """
    weights, previous, last_main, last = {}, 0, 0, max(places, default=0)
    for at, place in sorted(places.items()):
        if place in _ODDS and at != last:
            weights[at] = min(_ODDS[place] * (at - previous) / max(1, sizes[at]), _MOST_FOR_A_DETOUR)
        else:
            weights[at], last_main = (at - last_main) / (at - last_main + sizes[at]), at
        previous = at
    return weights
