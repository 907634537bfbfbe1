"""`rms_norm` with a gate and with groups, against its definition written out in float64, and its gradients."""

import numpy as np
import pytest
import scipy.special

import numbakern as nk
from numbakern.base.hardware import H100
from tests.nn.test_norm_softmax import assert_rounded, rms, use
from tests.scans.calls import backward_programs
from tests.support.checks import epsilon, guarded, random, wide
from tests.support.compiling import compiled, float64_arithmetic
from tests.support.gradients import check_against_numpy, check_differences

BF16, exhaustive = nk.bfloat16, pytest.mark.exhaustive
on_host, everywhere = pytest.mark.targets("numpy", gpu=False), pytest.mark.targets("numpy", "sm_90")
either_order = pytest.mark.parametrize("gate_first", [False, True])


def definition(x, weight=1.0, gate=None, gate_first=False, group_size=None, residual=0.0, **_):
    s, silu = wide(x) + wide(residual), 1 if gate is None else wide(gate) * scipy.special.expit(wide(gate))
    groups = (s * silu if gate_first else s).reshape(*s.shape[:-1], -1, group_size or s.shape[-1])
    return rms(groups).reshape(s.shape) * wide(weight) * (1 if gate_first else silu)


def arguments(rng, shape, dtype, **settings):
    x, gate = random(rng, (2, *shape), dtype)
    return {"x": x, "weight": random(rng, shape[-1], dtype), "gate": gate} | settings


def check(given):
    with guarded(given["x"].shape, given["x"].dtype) as out:
        nk.rms_norm(**given, out=out)
    assert_rounded(out, definition(**given))


@everywhere
@either_order
@pytest.mark.parametrize(("shape", "group_size"), [((5, 3, 128), None), ((37, 384), 128), ((2, 4096), 1024)])
def test_gates_and_groups(backend, rng, shape, group_size, gate_first):
    check(arguments(rng, shape, BF16, gate_first=gate_first, group_size=group_size))


@pytest.mark.targets("numpy", "sm_75")
@pytest.mark.parametrize("dtype", [np.float32, *(pytest.param(kind, marks=exhaustive) for kind in "ed")])
def test_odd_groups_of_strided_rows_and_a_broadcast_gate(backend, rng, dtype):
    given = arguments(rng, (4, 3, 21), dtype, gate_first=True, group_size=7, residual=random(rng, 21, dtype))
    given |= {"x": nk.asarray(given["x"])[::-1], "gate": nk.asarray(random(rng, (3, 42), np.float16))[:, ::2]}
    y, s = nk.rms_norm(**given, return_sum=True)
    assert_rounded(y, definition(**given))
    assert_rounded(s, wide(given["x"]) + wide(given["residual"]))


@everywhere
@pytest.mark.parametrize("group_size", [1, pytest.param(257, marks=exhaustive), pytest.param(514, marks=exhaustive)])
def test_groups_without_a_gate(backend, rng, group_size):
    check(arguments(rng, (3, 514), np.float32, group_size=group_size) | {"gate": None, "gate_first": True})


@pytest.mark.parametrize("kernel", ["cluster", pytest.param("two_passes", marks=exhaustive)])
@pytest.mark.parametrize("gate_first", [True, pytest.param(False, marks=exhaustive)])
def test_rows_that_are_split(backend, rng, kernel, gate_first):
    with use(kernel):
        check(arguments(rng, (1, 2 * 9000), BF16, gate_first=gate_first, group_size=9000))


@everywhere
def test_out_may_be_the_gate(backend, rng):
    given = arguments(rng, (5, 3, 128), BF16)
    gate = nk.asarray(given["gate"])
    assert_rounded(nk.rms_norm(**given | {"gate": gate}, out=gate), definition(**given))


@pytest.mark.targets("numpy", exhaustive=["sm_90"])
def test_a_gated_value_may_outgrow_float16(backend, rng):
    given = arguments(rng, (2, 128), np.float16, gate_first=True)
    given["x"][0], given["gate"][0], given["gate"][1, :9] = 60000, 60000, -np.inf
    y = nk.rms_norm(**given)
    given["gate"][1, :9] = -1000
    assert_rounded(y, definition(**given))


@everywhere
@pytest.mark.parametrize("shape", [(0, 16), (3, 0)])
def test_empty_input(backend, rng, shape):
    given = arguments(rng, shape, BF16, group_size=8)
    y, pullback = nk.vjp(nk.rms_norm, **given)
    assert y.shape == pullback(y)["gate"].shape == shape and not wide(pullback(y)["weight"]).any()


@on_host
def test_bad_arguments_are_named(backend):
    for error, message, keywords in [
        (ValueError, r"gate has shape \(3,\)", {"gate": np.ones(3)}),
        (TypeError, "gate has dtype int64", {"gate": np.ones(8, int)}),
        (ValueError, "group_size is 3; expected a positive divisor of the 8", {"group_size": 3}),
        (ValueError, "group_size is 0", {"group_size": 0}),
        (TypeError, "group_size is 2.0", {"group_size": 2.0}),
    ]:
        with pytest.raises(error, match=message):
            nk.rms_norm(np.ones((2, 8)), **keywords)


@on_host
@either_order
@pytest.mark.parametrize("group_size", [None, 3])
@pytest.mark.parametrize("return_sum", [False, True])
def test_the_gradients_definition(backend, rng, gate_first, group_size, return_sum):
    given = arguments(rng, (2, 3, 6), "d", residual=random(rng, (3, 6), "d"))
    given["gate"] = given["gate"][0]
    settings = {"gate_first": gate_first, "group_size": group_size, "return_sum": return_sum}
    check_differences(nk.rms_norm, **given, **settings, eps=0.1, expect=given)


@either_order
@pytest.mark.parametrize(("shape", "group_size"), [((700, 72), 24), ((3, 2 * 1032), 1032)])
def test_gradients(backend, rng, gate_first, shape, group_size):
    given = arguments(rng, shape, BF16, gate_first=gate_first, group_size=group_size)
    check_against_numpy(nk.rms_norm, **given, rms=5e-3, worst=0.15)


@pytest.mark.targets("sm_75")
@pytest.mark.parametrize("kernel", ["streamed", pytest.param("registers", marks=exhaustive)])
@pytest.mark.parametrize("gate_first", [True, pytest.param(False, marks=exhaustive)])
@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float64, marks=exhaustive)])
def test_gradients_of_odd_groups_with_a_sum(backend, rng, kernel, gate_first, dtype):
    width = 3 * (4201 if kernel == "streamed" else 35)
    given = arguments(rng, (2, width), dtype, gate_first=gate_first, group_size=width // 3, return_sum=True)
    given |= {"residual": random(rng, width, dtype)}
    check_against_numpy(nk.rms_norm, **given, rms=6 * epsilon(dtype), worst=150 * epsilon(dtype))


@either_order
@pytest.mark.parametrize("dtype", [BF16, pytest.param(np.float32, marks=exhaustive)])
@pytest.mark.parametrize("group_size", [128, pytest.param(4096, marks=exhaustive)])
def test_one_launch_and_no_spill(gate_first, dtype, group_size):
    x, settings = np.empty((512, 8192), dtype), {"gate_first": gate_first, "group_size": group_size}
    (binary,) = compiled(H100, nk.rms_norm, x, x[0], gate=x, **settings)
    shapes = {"x": (x.shape, dtype), "weight": (x.shape[1:], dtype), "gate": (x.shape, dtype)}
    backward = backward_programs(H100, nk.rms_norm, shapes | settings)[0].launches[0].binary()
    assert not (float64_arithmetic(binary) or float64_arithmetic(backward) or backward.resources.spilled_bytes)
