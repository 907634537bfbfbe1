"""The gradients have an infinity or a NaN only where the definition's do, and are otherwise right."""

import numpy as np
import pytest

import numbakern as nk
from numbakern.base.trees import present
from tests.scans.linear_attention.models import BF16, OPS, each_part, inputs, main_operand, some, with_random_state
from tests.support.checks import assert_close, epsilon, random, wide

SIZE = {"keys": 24, "values": 24}
exhaustive = pytest.mark.exhaustive


def check(model, given, dy, dstate=None):
    """Returns the gradients. Where the definition's are finite in their dtype, they are near those."""
    keywords = {"return_state": dstate is not None}
    cotangents = (dy,) if dstate is None else (dy, dstate)
    got = nk.vjp(OPS[model], **given, **keywords)[1](*cotangents)
    with nk.options(backend="numpy"), np.errstate(all="ignore"):
        wanted = nk.vjp(OPS[model], **given, **keywords)[1](*cotangents)
    for name in wanted:
        for ours, want in zip(present(got[name]), present(wanted[name]), strict=True):
            finite = np.isfinite(wide(want))
            np.testing.assert_array_equal(np.isfinite(wide(ours)), finite, err_msg=name)
            rms = epsilon(dy.dtype) * (3 if dy.dtype.itemsize == 2 else 48)
            assert_close(np.where(finite, wide(ours), 0), np.where(finite, wide(want), 0), rms, 25 * rms)
    return got


def all_finite(gradients):
    return all(np.isfinite(wide(gradient)).all() for gradient in present(tuple(gradients.values())))


@pytest.mark.parametrize("dtype", [BF16, np.float32])
@pytest.mark.parametrize("model", some(OPS, "delta"))
def test_a_nan_spreads_as_in_the_definition(backend, rng, model, dtype):
    """Each row of the batch has it in another array."""
    given = inputs(rng, model, dtype, batch=9, length=5, **SIZE)
    dy = random(rng, main_operand(given).shape, dtype)
    for row, array in enumerate(array for array in (dy, *given.values()) if np.ndim(array) >= 3):
        array[(row, 2, 1, 3)[: array.ndim]] = np.nan
    assert not all_finite(check(model, given, dy))


@pytest.mark.parametrize("model", some(OPS, "mamba3", "rwkv7"))
def test_packed_sequences_with_states_and_groups(backend, rng, model):
    """Each of the two heads that fail has finite gradients of every kind, before or after its infinity."""
    given = inputs(rng, model, BF16, length=12, heads=2, groups=2 if model == "rwkv7" else 1, **SIZE)
    given = with_random_state(rng, model, given | {"cu_seqlens": np.array([0, 0, 5, 8, 11])})
    dy = random(rng, main_operand(given).shape, BF16)
    dstate = each_part(lambda part: random(rng, part.shape, np.float32), given["initial_state"])
    main_operand(given)[0, 4, 1, 2] = dy[0, 8, 0, 5] = np.inf
    assert not all_finite(check(model, given, dy, dstate))


@pytest.mark.parametrize("model", some(OPS, "delta"))
def test_a_decay_that_outgrows_the_range_within_a_chunk(backend, rng, model):
    """The state is zero while it grows, and so is its gradient."""
    given = inputs(rng, model, BF16, length=15, **SIZE)
    dy = random(rng, main_operand(given).shape, BF16)
    main_operand(given)[:, :13] = dy[:, 1:] = 0
    if model == "mamba2":
        given["A"][...], given["dt"][:, :13] = 1, 9
    elif model == "mamba3":
        given["A"][:, :13], given["dt"][:, :13] = 1, 8
    else:
        given["log_decay"][:, :13] = 8
    assert all_finite(check(model, given, dy))


@pytest.mark.parametrize("model", some(("linear", "keyed")))
@pytest.mark.parametrize("large", ["qk", "v"])
def test_a_score_may_outgrow_float16(backend, rng, model, large):
    """Either q·k does, or dy·v."""
    given = inputs(rng, model, np.float16, length=4, **SIZE)
    dy = random(rng, given["v"].shape, np.float16)
    factors = (400, 2000, 2**-8, 2**-8) if large == "qk" else (2**-8, 2**-8, 400, 400)
    for array, factor in zip((given["q"], given["k"], given["v"], dy), factors, strict=True):
        array *= factor
    assert all_finite(check(model, given, dy))


@pytest.mark.parametrize("kernel", some(("chunked", "recurrent"), "chunked"))
@pytest.mark.parametrize("model", some(("linear", "keyed", "delta", "kimi", "mamba2", "mamba3"), "linear"))
@pytest.mark.parametrize("retried", [False, True])
@pytest.mark.targets(exhaustive=["sm_90"])
def test_only_the_sum_over_a_group_must_fit_float16(backend, rng, model, kernel, retried):
    """Two heads are alike but for their cotangents, which cancel by three quarters. Each head's part is too large."""
    given = inputs(rng, model, np.float16, length=20, heads=1, **SIZE)
    given.pop("z", None)
    main_operand(given)[...] *= 32
    dy, shared = random(rng, main_operand(given).shape, np.float16), ("B", "C") if "x" in given else ("q", "k")
    if model == "mamba3":
        given["angles"], shared = given["angles"].astype(np.float16), (*shared, "angles")
    with nk.options(backend="numpy"):
        parts = nk.vjp(OPS[model], **{name: wide(x) if np.ndim(x) else x for name, x in given.items()})[1](wide(dy))
    dy *= 1e5 / max(abs(parts[name]).max() for name in shared)
    twice = {name: x.repeat(2, min(x.ndim - 1, 2)) for name, x in given.items() if np.ndim(x) and name not in shared}
    dy = np.concatenate([dy, dy * np.float16(-0.75)], axis=2)
    if retried:
        dy[0, 0, 0, 0] = np.inf
    with nk.options(kernel=kernel):
        got = nk.vjp(OPS[model], **given | twice)[1](dy)
    with nk.options(backend="numpy"), np.errstate(all="ignore"):
        wanted = nk.vjp(OPS[model], **given | twice)[1](dy)
    for name in shared:  # the rounding errors are those of the parts, and an angle's is three times the others'
        assert np.isfinite(wanted[name][:, 1:]).all()
        assert_close(got[name][:, 1:], wanted[name][:, 1:], (24 if name == "angles" else 8) * epsilon(np.float16))


@exhaustive
@pytest.mark.parametrize("kernel", ["chunked", "recurrent"])
def test_the_output_before_its_gate_may_outgrow_float16(backend, rng, kernel):
    given = inputs(rng, "mamba2", np.float16, length=4, **SIZE)
    given["x"] *= 1000
    given["D"][:] = 100
    with nk.options(kernel=kernel):
        assert all_finite(check("mamba2", given, random(rng, given["x"].shape, np.float16) / 1024))


@exhaustive
@pytest.mark.parametrize("kernel", ["chunked", "recurrent"])
@pytest.mark.parametrize("pairs", [1, 4])
def test_a_rotated_gradient_may_outgrow_float16(backend, kernel, pairs):
    """dC is (50000, 50000), which a rotation by 45° takes past 65504.

    With 4 pairs, `chunked` rotates in its core, and counts the phases from the sequence's end.
    """
    x, B = np.zeros((2, 1, 4, 1, 8), np.float16)
    x[0, 0, 0, 0], B[0, 0, 0, :2] = 250, 200
    ones, angles = np.ones((1, 4, 1), np.float32), np.zeros((1, 4, 1, pairs), np.float32)
    angles[0, 0] = np.pi / 4
    angles[0, 3] = np.pi / 4 * (pairs == 4)
    given = {"x": x, "dt": ones, "A": 0 * ones, "B": B, "C": 0 * B, "trapezoid": ones, "angles": angles}
    with nk.options(kernel=kernel):
        assert all_finite(check("mamba3", given, (x != 0).astype(np.float16)))


@exhaustive
@pytest.mark.parametrize(
    ("dtype", "keys", "values"), [(np.float64, 70, 130), (np.float32, 520, 3), (np.float32, 3, 1100), (BF16, 256, 40)]
)
@pytest.mark.parametrize("model", ["mamba3", "rwkv7"])
def test_other_sizes(backend, rng, model, dtype, keys, values):
    given = inputs(rng, model, dtype, length=6, heads=1, keys=keys, values=values)
    main_operand(given)[0, 5, 0, 1] = np.nan
    assert not all_finite(check(model, given, random(rng, main_operand(given).shape, dtype)))


def test_a_block_takes_many_heads(backend, rng):
    given = inputs(rng, "delta", np.float32, batch=70, length=2, **SIZE)
    given["v"][[0, 33, 69], 1, 1, 0] = np.nan
    assert not all_finite(check("delta", given, random(rng, given["v"].shape, np.float32)))
