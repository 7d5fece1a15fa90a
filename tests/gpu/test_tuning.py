"""The choice of tiles, on a CPU whose products notice which tile they were given."""

import logging
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from kvtide.backends.torch import portable
from kvtide.backends.torch.devices.base import Device
from kvtide.backends.torch.operands import HOPPER_SHARED_BYTES, ExpertWeights
from kvtide.backends.torch.tiles import TOKEN_COUNTS, Product, Tiles
from kvtide.backends.torch.weights.loading import Packer
from kvtide.backends.torch.weights.packed import STEP_BITS
from kvtide.models.layers import ExpertsSpec, LayerSpec
from tests.gpu.check.packed import random_weight
from tests.gpu.check.rig import TINY, small_model

triton = pytest.importorskip("triton")
from kvtide.backends.torch import tuning  # noqa: E402

_EXPERTS = LayerSpec(TINY.layers[0].mixer, ExpertsSpec(4, 2, 24, True, (("router", "gate_ups", "downs"),)))
CONFIG = replace(TINY, layers=(TINY.layers[0], _EXPERTS))


class Card(Device):
    """Tiles of more tokens are faster. `effect` is what a tile adds to the results."""

    def __init__(self, name="a card", effect=lambda tile: 0):
        super().__init__()
        self.name, self.launches = name, []

        def launch(output, tile):
            self.launches.append(tile)
            output.fill_(effect(tile))

        self.kernels = SimpleNamespace(
            multiply=lambda x, matrix, output, epilogue, tile: launch(output, tile),
            experts=lambda x, routing, spec, weights, residual, tile: launch(residual, tile),
            route=portable.route,
        )


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("KVTIDE_HOME", str(tmp_path))
    monkeypatch.setattr(tuning, "_seconds", lambda _, works: [1 / work.args[2].tokens for work in works])
    return tmp_path


def tuned(card, max_tokens=64):
    tuning.tune(small_model(CONFIG, card, torch.float16), max_tokens)
    return card


def most_tokens(card):
    return max(tile.tokens for tile in card.tiles.chosen.values())


def test_each_product_gets_its_fastest_tile_and_a_second_start_times_only_what_is_new():
    first, second, longer = tuned(Card()), tuned(Card()), tuned(Card(), 128)
    shapes = {(300, 48), (256, 48), (48, 128), (160, 48), (48, 80), (4, 48), (4, 48, 48)}
    assert {(each.shape, each.tokens) for each in first.tiles.chosen} == {(s, n) for s in shapes for n in (16, 32, 64)}
    assert most_tokens(first) > 16
    assert second.tiles.chosen == first.tiles.chosen and not second.launches
    assert 0 < len(longer.launches) < len(first.launches) and not tuned(Card(), 128).launches
    assert tuned(Card("another card")).launches


def test_a_tile_that_changes_a_bit_or_does_not_fit_is_never_chosen():
    def overflow(tile):
        if tile.tokens > 16:
            raise triton.OutOfResources(2, 1, "shared memory")
        return 0

    assert most_tokens(tuned(Card("rounds otherwise", lambda tile: tile.tokens > 16))) == 16
    assert most_tokens(tuned(Card("too small", overflow))) == 16


def test_a_damaged_store_is_made_again(home):
    chosen = tuned(Card()).tiles.chosen
    (path,) = home.glob("tiles/*")
    whole = path.read_bytes()
    for damaged in (whole[:-9], whole[:-9] + b"\7" + whole[-8:]):
        path.write_bytes(damaged)
        assert tuned(Card()).tiles.chosen == chosen and not tuned(Card()).launches


def test_a_store_that_cannot_be_written_costs_only_a_warning(home, caplog):
    (home / "tiles").touch()
    with caplog.at_level(logging.WARNING):
        assert most_tokens(tuned(Card())) > 16
    assert "set KVTIDE_HOME to a writable folder" in caplog.text


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("bits", [(), (4,), (8, 0)])
def test_the_smallest_card_has_a_tile_for_any_product(dtype, bits):
    for tokens in TOKEN_COUNTS:
        assert Tiles().candidates(Product((4096, 4096), dtype, bits, tokens, 0))
        assert Tiles().candidates(Product((512, 1024, 2048), dtype, bits, tokens, 10))


def test_experts_with_one_packed_matrix_get_a_tile_that_unpacking_can_take():
    packed = Packer(torch.device("meta"), torch.float16)(random_weight("Q4_0", 256).regroup(4, -1), "linear")
    floats = torch.empty((4, 1200, 64), dtype=torch.float16, device="meta")
    tile = Tiles(HOPPER_SHARED_BYTES).pick(ExpertWeights(floats, packed), 2048, _EXPERTS.feed_forward)
    assert tile.depth == STEP_BITS and tile.rows == 64
