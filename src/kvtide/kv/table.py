from dataclasses import dataclass, field

from kvtide.kv.keys import block_key
from kvtide.layout import BLOCK_TOKENS


@dataclass(slots=True, eq=False)
class BlockTable:
    """One sequence's map from logical to physical blocks. Only KVCache changes it; its owner appends tokens.

    tokens  |-- in full blocks, never rewritten --|-- in a block of its own --|-- not computed yet --|
                                                                         num_computed           len(tokens)
    """

    tokens: list[int]
    root: bytes
    blocks: list[int] = field(default_factory=list)
    num_computed: int = 0
    _keys: list[bytes] = field(default_factory=list)

    def keys(self) -> list[bytes]:
        """The key of each block that the tokens fill."""
        keys = self._keys
        for start in range(len(keys) * BLOCK_TOKENS, len(self.tokens) - BLOCK_TOKENS + 1, BLOCK_TOKENS):
            keys.append(block_key(keys[-1] if keys else self.root, self.tokens[start : start + BLOCK_TOKENS]))
        return keys
