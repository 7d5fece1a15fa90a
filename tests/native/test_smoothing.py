"""What w8a8 makes of outliers that the weights give away."""

import numpy as np
import pytest

from kvtide.backends.cpu.packing import ABSENT, Packer
from kvtide.models.checkpoints.weight import Weight
from tests.native.programs import normal
from tests.native.rig import add_matrix, bare_model, read_rows

WIDTH, LOUD = 96, 5


@pytest.mark.parametrize(
    ("writer", "shape", "reader"),
    [
        ("output", (WIDTH, 40), "linear"),
        ("swiglu", (2 * WIDTH, 40), "output"),
        ("relu2", (WIDTH, 40), "output"),
        ("swiglu", (3, 2 * WIDTH, 40), "output"),
    ],
)
def test_a_channel_that_a_large_row_writes_costs_less(writer, shape, reader):
    written, inputs, weights = normal(*shape), normal(8, WIDTH), normal(*shape[:-2], 50, WIDTH)[..., ::-1].copy()
    last = (-1,) * (len(shape) - 2)  # of experts, only the last has the row
    written[last][LOUD] *= 10 if writer == "relu2" else 100
    inputs[:, LOUD] *= 100

    def error(earlier):
        pack = Packer(model := bare_model(), "w8a8")
        pack(Weight.of(earlier), writer)
        matrix = np.ravel(pack(Weight.of(weights), reader))[-1]
        model.head(model.select(model.embed(add_matrix(model, inputs))), ABSENT, int(matrix))
        return np.linalg.norm(read_rows(model, range(8), 50) - inputs @ weights[last].T)

    assert error(written) < 0.5 * error(np.zeros_like(written))
