"""Matrix products. Each result is summed over its columns in an order that neither the batch nor the tile changes."""

from torch import Tensor

from kvtide.backends.torch.kernels.products.dense import multiply_dense
from kvtide.backends.torch.kernels.products.packed import multiply_packed
from kvtide.backends.torch.operands import Epilogue
from kvtide.backends.torch.tiles import Tile
from kvtide.backends.torch.weights.packed import Matrix, Packed


def multiply(x: Tensor, matrix: Matrix, output: Tensor, epilogue: Epilogue, tile: Tile) -> Tensor:
    if isinstance(matrix, Packed):
        multiply_packed(x, matrix, output, epilogue, tile)
    else:
        multiply_dense(x, matrix, output, epilogue, tile)
    return output
