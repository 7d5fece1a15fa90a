"""Each block's state, read from outside the engine's thread. A step may pass meanwhile, which a picture can bear."""

from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from kvtide.kv.blocks import BlockManager
from kvtide.kv.eviction.policy import CACHED, REUSED


class State(IntEnum):
    free = 0
    cached = CACHED
    reused = REUSED  # cached, and has been found before
    live = 3
    shared = 4  # live in several sequences
    transfer = 5  # being loaded, or waiting to be stored


def block_states(cache: BlockManager) -> NDArray[np.uint8]:
    states = np.array(cache.policy.marks, np.uint8)
    references = np.array(cache.references)
    np.putmask(states, references > 0, State.live)
    np.putmask(states, references > 1, State.shared)
    if cache.tiers:
        moving = np.array(cache.tiers.blocks_in_transfer(), np.intp)
        states[moving[moving < len(states)]] = State.transfer  # the others are in the overflow
    return states


def count_states(states: NDArray[np.uint8]) -> dict[str, int]:
    return {state.name: int(np.count_nonzero(states == state.value)) for state in State}
