"""`normalize_qk` and `dt_limit`: their meanings, each kernel, and their gradients."""

import numpy as np
import pytest

import numbakern as nk
from numbakern.base.hardware import H100
from tests.scans.linear_attention import grad_bounds
from tests.scans.linear_attention.models import BF16, check, inputs, stand_ins, with_random_state
from tests.support.checks import assert_close, wide
from tests.support.compiling import compiled, float64_arithmetic
from tests.support.gradients import check_differences

on_host, exhaustive = pytest.mark.targets("numpy", gpu=False), pytest.mark.exhaustive
LIMIT = [0.03, 0.2]
"""About a quarter of the steps lie beyond each end."""
KERNELS = [("chunked", BF16), ("recurrent", np.float32), pytest.param("chunked_bf16x6", np.float32, marks=exhaustive)]


def unnormalized(rng, dtype, **sizes):
    """Keys of any length, among them one of zeros and one whose squares overflow."""
    given = inputs(rng, "delta", dtype, **sizes)
    for name in "qk":
        lengths = np.exp(rng.uniform(-7, 5, (*given[name].shape[:3], 1)))
        given[name] = (wide(given[name]) * lengths).astype(dtype)
        given[name][:, -1, 0] = 0
        given[name][:, 0, 0] = np.sign(rng.standard_normal(given[name].shape[3])) * float(_largest(dtype)) / 4
    return given | {"normalize_qk": True}


def _largest(dtype):
    return 3e38 if dtype == BF16 else np.finfo(dtype).max


@on_host
def test_normalize_qk_is_the_norm_of_transformers(backend, rng):
    given = inputs(rng, "delta", np.float64, heads=4, groups=2)
    given["k"] *= 1e-3  # beside which the 1e-6 counts
    units = {name: given[name] / np.sqrt((given[name] ** 2).sum(-1, keepdims=True) + 1e-6) for name in "qk"}
    assert_close(nk.gated_delta_rule(**given, normalize_qk=True), nk.gated_delta_rule(**given | units), 1e-14)


@on_host
@pytest.mark.parametrize("limit", [LIMIT, (0, np.inf), (0.1, 0.1)])
def test_dt_limit_clips_after_the_softplus(backend, rng, limit):
    given = inputs(rng, "mamba2", np.float64)
    clipped = {"dt": np.clip(np.logaddexp(given["dt"] + given["dt_bias"], 0), *limit), "dt_bias": None}
    want = nk.mamba2_scan(**given | clipped | {"dt_softplus": False})
    assert_close(nk.mamba2_scan(**given, dt_limit=limit), want, 1e-14)


@on_host
def test_a_bad_dt_limit_is_named(backend, rng):
    for error, limit in [
        (TypeError, 1.0),
        (TypeError, (0, None)),
        (TypeError, (0, 1, 2)),
        (ValueError, (1, 0)),
        (ValueError, (0, np.nan)),
    ]:
        with pytest.raises(error, match="dt_limit is"):
            nk.mamba2_scan(**inputs(rng, "mamba2", np.float32), dt_limit=limit)


@pytest.mark.parametrize(("kernel", "dtype"), [*KERNELS, pytest.param("chunked", np.float16, marks=exhaustive)])
def test_normalize_qk_in_each_kernel(backend, rng, kernel, dtype):
    given = unnormalized(rng, dtype, heads=4, groups=2, keys=24, values=24) | {"cu_seqlens": np.array([0, 3, 35])}
    with nk.options(kernel=kernel):
        check("delta", with_random_state(rng, "delta", given))


@pytest.mark.targets("sm_75")
@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [
        (BF16, {"length": 2, "keys": 128, "values": 32}),
        pytest.param(np.float64, {"length": 5}, marks=exhaustive),
        pytest.param(np.float32, {"length": 3, "keys": 600, "values": 2}, marks=exhaustive),
        pytest.param(np.float32, {"length": 300, "heads": 1, "keys": 8, "values": 8}, marks=exhaustive),
    ],
    ids=["step", "float64", "a row to a block", "segments"],
)
def test_normalize_qk_token_by_token(backend, rng, dtype, sizes):
    check("delta", with_random_state(rng, "delta", unnormalized(rng, dtype, **sizes)))


@exhaustive
@pytest.mark.parametrize("dtype", [BF16, np.float32])
@pytest.mark.parametrize("per_key", [False, True])
def test_normalize_qk_in_segments(backend, rng, dtype, per_key):
    given = unnormalized(rng, dtype, length=1100, heads=1, keys=64, values=64)
    check("delta", given | ({"log_decay": rng.uniform(-0.1, 0, given["k"].shape).astype("f")} if per_key else {}))


@pytest.mark.parametrize(("kernel", "dtype"), KERNELS)
def test_dt_limit_in_each_kernel(backend, rng, kernel, dtype):
    given = inputs(rng, "mamba2", dtype, keys=24, values=24) | {"dt_limit": LIMIT}
    with nk.options(kernel=kernel):
        check("mamba2", with_random_state(rng, "mamba2", given))


@on_host
def test_the_gradients_definitions(backend, rng):
    packed = {"cu_seqlens": np.array([0, 3, 8])}
    given = inputs(rng, "delta", np.float64, length=9, heads=4, groups=2, keys=5, values=3)
    check_differences(nk.gated_delta_rule, **given | {"k": 1e-2 * given["k"]}, **packed, normalize_qk=True, step=1e-7)
    given = inputs(rng, "mamba2", np.float64, length=9, keys=5, values=3)
    check_differences(nk.mamba2_scan, **given, **packed, dt_limit=LIMIT)


@pytest.mark.targets("numpy", "sm_90")
@pytest.mark.parametrize("dtype", [np.float32, *(pytest.param(kind, marks=exhaustive) for kind in (BF16, np.float16))])
def test_normalize_qk_has_gradients_and_its_padding_none(backend, rng, dtype):
    given = inputs(rng, "delta", dtype, length=40, heads=4, groups=2, keys=24, values=24)
    given |= {"k": 3 * given["k"], "normalize_qk": True, "cu_seqlens": np.array([0, 3, 37])}
    given["q"][:, 37:] = given["k"][:, 37:] = np.nan
    gradients = grad_bounds.check("delta", with_random_state(rng, "delta", given))
    assert not wide(gradients["q"])[:, 37:].any() and not wide(gradients["k"])[:, 37:].any()


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(BF16, marks=exhaustive)])
@pytest.mark.targets(exhaustive=["sm_90"])
def test_a_clipped_step_has_no_gradient(backend, rng, dtype):
    given = inputs(rng, "mamba2", dtype, keys=24, values=24) | {"dt_limit": LIMIT}
    gradients = grad_bounds.check("mamba2", with_random_state(rng, "mamba2", given))
    delta = np.logaddexp(given["dt"] + given["dt_bias"], 0)
    np.testing.assert_array_equal(gradients["dt"] == 0, (delta < LIMIT[0]) | (delta > LIMIT[1]))


@exhaustive
@pytest.mark.parametrize("length", [1, 512])
@pytest.mark.parametrize(("model", "setting"), [("delta", {"normalize_qk": True}), ("mamba2", {"dt_limit": LIMIT})])
def test_they_take_no_launch_and_spill_nothing(rng, model, setting, length):
    op, given = (
        nk.mamba2_scan if model == "mamba2" else nk.gated_delta_rule,
        stand_ins(rng, model, BF16, 8, length, 32, 128, 128),
    )
    binaries = compiled(H100, op, **given, **setting, return_state=True)
    assert len(binaries) == 1 + (length > 1) and not any(map(float64_arithmetic, binaries))
