"""Factors that multiply a matrix's inputs and divide its weights, so that both lose less to quantization."""

import hashlib

import numpy as np

from kvtide.contract.step import Floats
from kvtide.models.checkpoints.weight import Weight
from kvtide.models.operands import Role

_SAMPLED_ROWS = 256


def balancing_factors(weight: Weight) -> Floats:
    """Shares the unevenness of a matrix's columns between weights and inputs.

    This is SmoothQuant (arXiv:2211.10438) with all inputs taken as equally large, so it needs no calibration text.
    """
    # Bounded, so that a dead column cannot blow up its neighbours.
    factors: Floats = np.sqrt(np.clip(_relative(np.sqrt(_column_squares(weight))), 1 / 64, 64))
    return factors


def random_signs(count: int) -> Floats:
    """Without them, the kernels' Hadamard transform would pile a group's common offset onto one value."""
    coins = np.frombuffer(hashlib.shake_128(b"kvtide").digest(count), np.uint8) & 1
    return np.where(coins, 1, -1).astype(np.float32)


class InputSizes:
    """Guesses how large each input of a matrix is, from the rows that write it. It sees matrices in the model's order.

    The stream's channels grow with the embedding's columns and with the rows of each projection back to the stream.
    An MLP's inner channel grows with the product of its gate's row and its up projection's.
    """

    def __init__(self) -> None:
        self._streams: dict[int, Floats] = {}  # mean squares, by width: a model may have a second embedding
        self._inner: list[Floats] = []  # of the last MLP, or of each of its experts

    def factors(self, role: Role, width: int, expert: int = 0) -> Floats | float:
        """SmoothQuant's other half: large inputs are made smaller, and their weights larger."""
        if role == "output":
            squares = self._inner[expert] if expert < len(self._inner) else None
        else:
            squares = self._streams.get(width)
        if squares is None or len(squares) != width:
            return 1.0
        factors: Floats = np.clip(_relative(squares), 8.0**-4, 8.0**4) ** -0.25
        return factors

    def note(self, weight: Weight, role: Role) -> None:
        """Call it after `factors`."""
        if role in ("embedding", "head"):
            self._streams.setdefault(weight.shape[1], _relative(_column_squares(weight)))
        elif role == "output":
            squares = _row_squares(weight).mean(axis=0)
            self._streams[len(squares)] = self._streams.get(len(squares), 0) + _relative(squares)
            self._inner = []
        elif role != "linear":
            squares = _row_squares(weight)
            first, second = (squares, squares) if role == "relu2" else np.split(squares, 2, axis=1)
            self._inner = list(first * second)


def _column_squares(weight: Weight) -> Floats:
    sample = weight.floats(np.float32, slice(None, None, max(1, weight.shape[0] // _SAMPLED_ROWS)))
    squares: Floats = np.square(sample).mean(axis=0)
    return squares


def _row_squares(weight: Weight) -> Floats:
    """[experts, rows]. No sample would do: a single large weight can make a channel an outlier."""
    matrix = weight.regroup(-1)
    slices = (matrix.floats(np.float32, rows) for rows in matrix.slices())
    return np.concatenate([np.einsum("ij,ij->i", rows, rows) for rows in slices]).reshape(-1, weight.shape[-2])


def _relative(values: Floats) -> Floats:
    relative: Floats = values / (values.mean() or 1)
    return relative
