"""The experts against the array ops, with every option, weight format and instruction set."""

from functools import partial

import numpy as np
import pytest

from kvtide.backends.cpu import _native
from kvtide.backends.cpu.packing import ABSENT, pack
from kvtide.models.layers import ExpertsSpec
from kvtide.models.operands import Experts, Linear
from tests.native.programs import Operands, Recorded, error, normal

HIDDEN, INNER, COUNT = 72, 40, 8  # neither width is whole groups
INPUTS = normal(300, HIDDEN)


def mixture(ops, make, x, *, renormalize=True, apart=False, tied=False, choice_bias=0, **options):
    """`apart`: the experts read fewer channels than the router, with a norm of their own, and have no residual."""
    spec, width = ExpertsSpec(COUNT, 3, INNER, renormalize, (), **options), HIDDEN - 32 * apart
    rows, bias = INNER if spec.activation == "relu2" else 2 * INNER, spec.expert_bias
    router = make.linear(COUNT, HIDDEN, role="exact", bias=bias, scale=0.5 if apart else 1)
    experts = Experts(
        spec,
        Linear(make.packed(np.ones((COUNT, HIDDEN)), "exact")) if tied else router,
        make.linear(COUNT, rows, width, role=spec.activation, bias=bias),
        make.linear(COUNT, width, INNER, bias=bias, scale=0.25),
        make.vector(COUNT) * np.float32(choice_bias) if choice_bias else None,
        make.vector(COUNT) if apart else None,
    )
    normalized = ops.norm(x, make.vector(HIDDEN, low=0.5, high=1.5))
    if apart:
        return ops.experts(ops.norm(ops.columns(x, 32, HIDDEN), make.vector(width)), normalized, experts, None)
    return ops.experts(normalized, normalized, experts, x)


OPTIONS = {
    "not_renormalized": {"renormalize": False},
    "tied": {"tied": True},
    "tied_groups": {"tied": True, "sigmoid_scores": True, "expert_groups": (4, 2)},
    "clamped_with_biases": {"activation": "clamped_swiglu", "clamp": (1.7, 1.5), "expert_bias": True},
    "geglu_apart": {"activation": "geglu", "apart": True},
    "relu2_by_sigmoid": {"activation": "relu2", "expert_bias": True, "sigmoid_scores": True, "renormalize": False},
    "biased_softmax": {"choice_bias": 0.1},
    "biased_groups": {"sigmoid_scores": True, "choice_bias": 2, "expert_groups": (2, 1)},
    "groups_of_one": {"expert_groups": (8, 4)},
}


@pytest.mark.parametrize(
    ("weights", "tolerance"),
    [("bfloat16", 1e-5), ("float16", 1e-5), ("float32", 1e-5), ("w8a8", 0.05), ("int8", 0.05), ("int4", 0.3)],
)
def test_experts_agree_with_their_definition(isa, weights, tolerance):
    assert error(isa, partial(mixture, apart=True), INPUTS[:37], weights=weights) < tolerance


# Routing is the same code for all instruction sets, and test_operations.py has each one's activations.
@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize(("weights", "tolerance"), [("float32", 1e-5), ("int8", 0.05)])
def test_each_option_agrees_with_its_definition(name, weights, tolerance):
    program = partial(mixture, **OPTIONS[name])
    assert error(_native.supported_isas()[0], program, INPUTS[:37], weights=weights) < tolerance


@pytest.mark.parametrize("weights", ["bfloat16", "w8a8", "int8", "int4"])
def test_a_row_gets_the_same_bits_in_any_batch_and_on_any_threads(isa, weights):
    program = partial(mixture, **OPTIONS["biased_groups"])  # some experts get more rows than a block holds
    one, three = (Recorded(isa, program, INPUTS, HIDDEN, threads=count, weights=weights) for count in (1, 3))
    whole = one.run(range(300))
    for rows in ([7], [299, 0], range(50, 67), range(299, 99, -1)):
        np.testing.assert_array_equal(three.run(rows), whole[list(rows)])


@pytest.mark.parametrize("options", [{}, OPTIONS["biased_groups"]], ids=["plain", "groups"])
def test_rows_that_are_not_numbers_leave_the_others_alone(isa, options):
    inputs = INPUTS[:9].copy()
    inputs[0], inputs[1] = np.nan, np.inf
    model = Recorded(isa, partial(mixture, **options), inputs, HIDDEN, weights="int8")
    np.testing.assert_array_equal(model.run(range(9))[2:], model.run(range(2, 9)))


def test_experts_that_do_not_fit_are_refused():
    model = _native.Model("portable", 1, np.zeros((1, 2), np.uint16), 0.0)
    make = Operands(partial(pack, model, "int8"))

    def each(*matrices, bias=ABSENT, scale=1):
        return matrices, bias, scale

    x, three = model.embed(make.matrix(8, 8)), np.ones(3, np.float32)
    gate_ups, downs = make.matrix(2, 6, 8, role="swiglu"), make.matrix(2, 8, 3)
    router = make.matrix(2, 8, role="exact")
    good = {"x": (x, ABSENT), "routed_by": (x, ABSENT), "router": each(router), "gate_up": each(*gate_ups)}
    good |= {"down": each(*downs), "activation": (1, 0, 0), "routing": (2, True, False, 1, 1), "residual": x}
    good |= {"choice_bias": ABSENT, "gains": ABSENT}
    model.experts(**good)
    for cause, change in [
        ("no such matrix", {"down": each(downs[0], -1)}),
        ("one matrix", {"router": each()}),
        ("not as wide", {"router": each(make.matrix(2, 9, role="exact"))}),
        ("not as wide", {"x": (model.columns(x, 0, 7), ABSENT)}),
        ("the experts' rows", {"routed_by": (model.select(x), ABSENT)}),
        ("nor quantized", {"router": each(make.matrix(2, 8))}),
        ("needs one expert", {"gate_up": each(), "down": each()}),
        ("needs one expert", {"down": each(downs[0])}),
        ("top_k", {"routing": (0, True, False, 1, 1)}),
        ("top_k", {"routing": (3, True, False, 1, 1)}),
        ("top_k", {"routing": (2, True, False, 2, 1)}),
        ("equal groups", {"routing": (1, True, False, 0, 1)}),
        ("equal groups", {"routing": (1, True, False, 3, 1)}),
        ("must be kept", {"routing": (1, True, False, 2, 3)}),
        ("gated activation", {"activation": (4, 0, 0)}),
        ("plain product of that", {"down": each(*make.matrix(2, 8, 4))}),
        ("one shape", {"down": each(downs[0], make.matrix(9, 3))}),
        ("same smoothing", {"gate_up": each(gate_ups[0], make.matrix(6, 8, role="swiglu"))}),
        ("wrong length", {"gate_up": each(*gate_ups, bias=np.ones((2, 3), np.float32))}),
        ("wrong length", {"down": each(*downs, bias=three[:1])}),
        ("wrong length", {"choice_bias": three}),
        ("wrong length", {"gains": three}),
        ("residual", {"down": each(*make.matrix(2, 9, 3))}),
        ("must be finite", {"down": each(*downs, scale=np.inf)}),
    ]:
        with pytest.raises(ValueError, match=cause):
            model.experts(**good | change)
