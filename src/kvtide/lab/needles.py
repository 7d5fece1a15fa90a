"""Put sentences into a text at chosen depths."""

from collections.abc import Sequence

from kvtide.text.tokenizer import Tokenizer

_REACH = 32  # how many tokens a piece may move back to follow the end of a sentence


def plant(tokenizer: Tokenizer, tokens: list[int], pieces: Sequence[tuple[float, str]], length: int) -> list[int]:
    """`length` tokens: the beginning of `tokens`, with each piece whole at about its depth, from 0 to 1."""
    encoded = [(depth, tokenizer.encode(text, add_special_tokens=False)) for depth, text in sorted(pieces)]
    filler = tokens[: max(0, length - sum(len(piece) for _, piece in encoded))]
    planted: list[int] = []
    used = 0
    for depth, piece in encoded:
        wanted = max(used, round(depth * len(filler)))
        nearby = range(wanted, max(used, wanted - _REACH), -1)
        place = next((at for at in nearby if tokenizer.token_bytes(filler[at - 1]).endswith((b".", b"\n"))), wanted)
        planted += filler[used:place] + piece
        used = place
    return (planted + filler[used:])[:length]
