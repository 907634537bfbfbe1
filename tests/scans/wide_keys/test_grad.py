"""The gradients of BDH attention and `rwkv8`."""

import numpy as np
import pytest

import numbakern as nk
from numbakern.scans.wide_keys.plans import PanelsConfig
from numbakern.scans.wide_keys.plans_bwd import (
    PanelsBackward,
    RecurrentBackward,
    RecurrentBackwardConfig,
    TriangleBackward,
    TriangleBackwardConfig,
)
from tests.scans import sequence_ops as ops
from tests.scans.calls import carried, check, op_of
from tests.support.checks import epsilon, wide
from tests.support.gradients import check_differences

exhaustive = pytest.mark.exhaustive
both_ops = pytest.mark.parametrize("model", [ops.recurrent_attention, ops.rwkv8], ids=["bdh", "rwkv8"])


def positive(given):
    """Keys near zero make `rwkv8`'s gradients the difference of far larger terms."""
    return given | {"q": (abs(given["q"]) + 0.5).astype(given["q"].dtype)}


@both_ops
@pytest.mark.parametrize("value_heads", [1, 2])
@pytest.mark.parametrize("boundaries", [None, [0, 0, 3, 4, 9, 9]])
def test_definition(rng, model, value_heads, boundaries):
    given = model(rng, np.float64, 1 if boundaries else 2, 9, keys=5, values=3, value_heads=value_heads)
    given["decay"].flat[0] = 0.3
    with nk.options(backend="numpy"):
        check_differences(op_of(model), **positive(given), expect={"q", "v", "decay"})
        given = carried(rng, model, positive(given), boundaries)
        check_differences(op_of(model), **given, expect={"q", "v", "decay", "initial_state"})
        check_differences(op_of(model), **given, only_dy=True)


def test_definition_of_the_dense_form(rng):
    given = ops.recurrent_attention(rng, np.float64, 2, 7, keys=5, values=3)
    with nk.options(backend="numpy"):
        check_differences(nk.dense_causal_attention, given["q"], given["v"], expect={"q", "v"})
        check_differences(nk.dense_causal_attention, **given | {"decay": np.array([0.0, -0.5])})


@both_ops
@pytest.mark.parametrize(
    ("length", "sizes"),
    [
        (53, {"value_heads": 1}),
        pytest.param(7, {"heads": 1, "keys": 70, "values": 131, "value_heads": 1}, marks=exhaustive),
    ],
)
def test_triangle(backend, rng, model, length, sizes):
    given = positive(model(rng, np.float32, 2, length, **sizes))
    given["decay"].flat[0] = 0
    with nk.options(kernel="triangle"):
        check(model, given, 30)


@exhaustive
@both_ops
@pytest.mark.parametrize("dtype", [np.float32, nk.bfloat16])
def test_triangle_with_two_keys_a_thread(backend, rng, choose, model, dtype):
    with choose(TriangleBackward, TriangleBackwardConfig(2, 128)):
        check(model, positive(model(rng, dtype, 1, 40, keys=400)), 30)


@pytest.mark.parametrize(
    "dtype", [nk.bfloat16, *(pytest.param(dtype, marks=exhaustive) for dtype in (np.float16, np.float32, np.float64))]
)
@pytest.mark.targets(exhaustive=["sm_90"])
def test_panels(backend, rng, choose, dtype):
    given = ops.recurrent_attention(rng, dtype, 2, 43, keys=24, values=24, value_heads=1)
    with choose(PanelsBackward, PanelsConfig(24)):
        check(ops.recurrent_attention, given, op=nk.dense_causal_attention, half_roundings=2)


@both_ops
@pytest.mark.parametrize("boundaries", [pytest.param(None, marks=exhaustive), [0, 0, 3, 4, 21, 21]])
def test_recurrent(backend, rng, model, boundaries):
    given = positive(model(rng, np.float32, 1 if boundaries else 2, 21, values=70))
    given["decay"].flat[0] = 0
    check(model, carried(rng, model, given, boundaries), 30)


@exhaustive
@both_ops
@pytest.mark.parametrize("tile", [(1, 8), (4, 16)])
def test_recurrent_in_segments(backend, rng, choose, model, tile):
    given = positive(model(rng, np.float32, 1, 61, keys=140 if tile[0] > 1 else 9, value_heads=1))
    with choose(RecurrentBackward, RecurrentBackwardConfig(*tile, 4)):
        check(model, carried(rng, model, given, [0, 50, 50, 61]), 30)


@exhaustive
@both_ops
@pytest.mark.targets("sm_75")
@pytest.mark.parametrize("dtype", [np.float64, np.float16, nk.bfloat16])
def test_recurrent_in_other_dtypes(backend, rng, model, dtype):
    check(model, carried(rng, model, positive(model(rng, dtype, 1, 12)), [0, 5, 12]), 30)


@exhaustive
@both_ops
@pytest.mark.parametrize(
    "sizes", [(0, 3, 2, 4, 3), (2, 0, 2, 4, 3), (2, 3, 0, 4, 3), (2, 3, 2, 0, 3), (2, 3, 2, 4, 0)], ids=list("BTHLE")
)
def test_empty(backend, rng, model, sizes):
    check(model, carried(rng, model, positive(model(rng, np.float32, *sizes[:2], **_named(sizes)))))


def _named(sizes):
    return {"heads": sizes[2], "keys": sizes[3], "values": sizes[4], "value_heads": sizes[2]}


def extreme(rng, model, dtype, case):
    """The arguments and dy. Only the second head of the second sequence is out of the ordinary."""
    given = positive(model(rng, dtype, 2, 37, keys=40, values=70))
    dy = rng.standard_normal((2, 37, 2, 70)).astype(dtype)
    q, v, cotangent = given["q"][1, :, 1], given["v"][1, :, 1], dy[1, :, 1]
    if case == "dp overflows":
        q[...], v[3], cotangent[20] = q * 1e-15, v[3] * 1e20, cotangent[20] * 1e20
    elif case == "scores overflow":
        q[[3, 20]], v[...], cotangent[...] = q[[3, 20]] * 1e20, v * 1e-20, cotangent * 1e-20
    elif case == "powers overflow":
        given["decay"][1], given["q"][:, :-3, 1], dy[:, 3:, 1] = 16, 0, 0
        given["v"][:, :, 1] /= 16
        given["eps"] = 1.0
    else:
        {"q": q, "v": v, "dy": cotangent}[case][20, 5] = np.nan
    return {name: x for name, x in given.items() if name != "eps" or model is ops.rwkv8}, dy


@pytest.mark.targets("sm_90", "numpy")
@pytest.mark.parametrize(
    ("model", "kernel", "dtype"),
    [
        (ops.recurrent_attention, "triangle", np.float32),
        (ops.recurrent_attention, "panels", nk.bfloat16),
        pytest.param(ops.recurrent_attention, "triangle", nk.bfloat16, marks=exhaustive),
        pytest.param(ops.recurrent_attention, "panels", np.float32, marks=exhaustive),
        pytest.param(ops.recurrent_attention, "panels", np.float16, marks=exhaustive),
        pytest.param(ops.rwkv8, "triangle", np.float32, marks=exhaustive),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
@pytest.mark.parametrize("case", ["dp overflows", "scores overflow", "powers overflow", "q", "v", "dy"])
def test_a_quadratic_form_has_a_nan_only_where_the_recurrence_does(backend, rng, model, kernel, dtype, case):
    if case.startswith(("dp", "scores")) and (dtype == np.float16 or model is ops.rwkv8):
        pytest.skip("these values are beyond float16, and beyond the gradients of rwkv8")
    given, dy = extreme(rng, model, dtype, case)
    runs = []
    for chosen in ({"kernel": kernel}, {"backend": "numpy"}):
        with nk.options(**chosen):
            y, pullback = nk.vjp(
                nk.dense_causal_attention if "kernel" in chosen and model is not ops.rwkv8 else op_of(model), **given
            )
            runs.append(pullback(dy) | {"y": y})
    for name, want in runs[1].items():
        found, want = wide(runs[0][name]), wide(want)
        assert len(case) < 3 or np.isfinite(want).all()
        np.testing.assert_array_equal(np.isfinite(found), np.isfinite(want), name)
        found, want = np.nan_to_num(found), np.nan_to_num(want)
        largest = abs(want).max((1, 3), keepdims=True) if want.ndim == 4 else abs(want).max()
        assert (abs(found - want) <= (100 * epsilon(np.float32) + 2 * epsilon(dtype)) * largest).all(), name
