"""float64 from int8 residues: its error beside a plain loop's, its certificate, its panels, and where it is chosen."""

import itertools
import math

import numpy as np
import pytest

import numbakern as nk
from numbakern.base import options
from numbakern.base.hardware import A100, B200, H100, RTX_4090, RTX_5090, T4
from numbakern.gemm.dense.ozaki_plans import MODULI, MOST_SCRATCH_BYTES, NORM_BITS, OzakiConfig
from numbakern.gemm.dense.plans import SimtConfig
from tests.gemm.dense.test_kernels import operands
from tests.gemm.dense.test_plans import pair, plan
from tests.support.checks import assert_close, guarded, random, skip_unless_hopper, wide
from tests.support.compiling import compiled, float64_arithmetic

F64, LONG, LARGEST, UNIT = np.float64, np.longdouble, np.finfo(np.float64).max, 2.0**-53
ROUNDED_ONCE = 1.05
"""A certified result has the error of its last rounding, which is at most 1 unit, and hardly more."""

exhaustive = pytest.mark.exhaustive
both_kernels = pytest.mark.parametrize("kernel", ["ozaki_wgmma", "ozaki_mma"])


def forced(kernel, config=None):
    if kernel == "ozaki_wgmma":
        skip_unless_hopper()
    return options.override(kernel=kernel, config=config)


def plain_loop(a, b):
    """One fused multiply-add for each k, in order."""
    with options.override(kernel="simt", config=SimtConfig(16, 32, 8, 4, 4, 1)):
        return nk.matmul(a, b)


def errors(got, a, b):
    """Each element's error over |A||B|, in units of roundoff. Below the normal range the unit is the least number."""
    got, a, b = (wide(x).astype(LONG) for x in (got, a, b))
    return (np.abs(got - a @ b) / (np.abs(a) @ np.abs(b) + 2.0**-1022) / UNIT).astype(F64)


def data(rng, kind, m, n, k):
    a, b = rng.standard_normal((m, k)), rng.standard_normal((k, n))
    scales, t = 2.0 ** rng.integers(-30, 31, k), np.linspace(0, 1, k)
    return {
        "normal": lambda: (a, b),
        "positive": lambda: (rng.random(a.shape), rng.random(b.shape)),
        "scaled rows": lambda: (a * 2.0 ** rng.integers(-400, 400, (m, 1)), b * 2.0 ** rng.integers(-400, 400, n)),
        "partly subnormal": lambda: (a * 2e-308, b * 1e300),
        "subnormal": lambda: (a * 1e-315, b * 1e300),
        "largest": lambda: (np.sign(a) * LARGEST * (1 - rng.random(a.shape) / 64), b * 1e-10),
        "lognormal 2": lambda: (np.exp(2 * a), np.exp(2 * b)),
        "lognormal 4": lambda: (np.exp(4 * a), np.exp(4 * b)),
        "scaled k": lambda: (a * scales, b / scales[:, None]),
        "bumps": lambda: (
            np.exp(-200 * (t - rng.random((m, 1))) ** 2),
            np.exp(-200 * (t[:, None] - rng.random(n)) ** 2),
        ),
        "triangles": lambda: (np.triu(a), np.triu(b)),
        "near identity": lambda: (a * np.exp(b[:, :1].T), np.eye(k, n) + 1e-25 * b),
        "underflow": lambda: (a * 1e-158, b * 1e-158),
        "near overflow": lambda: (np.abs(a) * 1e154, np.abs(b) * 1e154 / k),
    }[kind]()


CERTIFIED = ("normal", "positive", "scaled rows", "partly subnormal", "largest")
HARD = (
    "subnormal",
    "lognormal 2",
    "lognormal 4",
    "scaled k",
    "bumps",
    "triangles",
    "near identity",
    "underflow",
    "near overflow",
)


def assert_no_worse_than_a_plain_loop(kernel, got, a, b):
    """What is not certified comes from a plain loop. On float64 tensor cores that adds in another order."""
    ours, plain, slack = errors(got, a, b), errors(plain_loop(a, b), a, b), 1.5 if kernel == "ozaki_wgmma" else 1
    assert ours.max() <= slack * plain.max() and np.mean(ours**2) <= slack * np.mean(plain**2)


def test_the_moduli_hold_every_sum():
    assert all(math.gcd(p, q) == 1 for p, q in itertools.combinations(MODULI, 2))
    assert 2 ** (2 * NORM_BITS) < 0.4 * math.prod(MODULI)


@pytest.mark.parametrize(
    ("kernel", "layout"),
    [
        ("ozaki_wgmma", "kn"),
        ("ozaki_mma", "mk"),
        pytest.param("ozaki_wgmma", "mk", marks=exhaustive),
        pytest.param("ozaki_mma", "kk", marks=exhaustive),
    ],
)
def test_ragged_shapes(backend, rng, kernel, layout):
    for m, n, k, batch in ((70, 90, 602, ()), (17, 66, 129, (2,)), (5, 2, 3, ())):
        a, b = operands(rng, F64, m, n, k, layout, batch)
        with forced(kernel), guarded((*batch, m, n), F64) as out:
            nk.matmul(a, b, out=out)
        assert errors(out, a, b).max() <= ROUNDED_ONCE


@both_kernels
@pytest.mark.parametrize("kind", CERTIFIED)
def test_ordinary_data_is_rounded_only_once(backend, rng, kernel, kind):
    a, b = data(rng, kind, 16, 32, 256)
    with forced(kernel):
        got = nk.matmul(a, b)
    assert errors(got, a, b).max() <= ROUNDED_ONCE < errors(plain_loop(a, b), a, b).max()


@both_kernels
@pytest.mark.parametrize("kind", HARD)
def test_hard_data_is_no_worse_than_in_a_plain_loop(backend, rng, kernel, kind):
    a, b = data(rng, kind, 16, 32, 96)
    with forced(kernel):
        assert_no_worse_than_a_plain_loop(kernel, nk.matmul(a, b), a, b)


def test_integers_are_multiplied_exactly_and_rounded_to_nearest(backend, rng):
    a, b = (
        rng.integers(-(2**52), 2**52, shape) >> rng.integers(0, 52, (shape[0], 1)) for shape in ((32, 64), (64, 64))
    )
    a[0], b[0] = 2**53 - 1, -(2**53 - 1)  # parallel rows, whose sum is the largest that the moduli must hold
    a[1], b[1], b[2] = 0, 0, 0
    a[1, :3], b[1, :3], b[2, :3] = (2**52, 1, 1), (2**52, 2**51, 1), (2**52, 2**51, 0)  # just over a tie, and a tie
    a[2], b[3] = 0, np.roll(a[3], 32) * np.repeat([1, -1], 32)  # zeros, and a sum that cancels
    want = np.vectorize(float)(a.astype(object) @ b.astype(object).T)
    with forced("ozaki_mma"):
        got = nk.matmul(a.astype(F64), b.astype(F64).T.copy())
    assert got.tobytes() == want.tobytes()


@both_kernels
def test_the_identity_is_exact(backend, rng, kernel):
    normal, identity = rng.standard_normal((64, 64)), np.eye(64)
    wide_range = normal * 2.0 ** rng.integers(-1070, 1020, (64, 64))
    # Two levels, so that every element has a magnitude, but a row's smaller elements may lose their last bits
    levels = [(1 + rng.random((64, 64))) * 2.0 ** (-gap * rng.integers(0, 2, (64, 64))) for gap in (3, 8)]
    with forced(kernel):
        for a in (normal, wide_range, *levels):
            np.testing.assert_array_equal(nk.matmul(a, identity), a)
            np.testing.assert_array_equal(nk.matmul(identity, a), a)


@both_kernels
def test_inf_nan_and_overflow_are_as_in_a_plain_loop(backend, rng, kernel):
    a, b = data(rng, "normal", 64, 128, 64)
    a[0, 0], a[1, 1], b[2, 2], a[3, 2], a[4] = np.inf, np.nan, -np.inf, 0, 0
    a[5], b[:, 5] = np.abs(a[5]) * 1e200, np.abs(b[:, 5]) * 1e200
    with forced(kernel):
        got = nk.matmul(a, b)
    want = plain_loop(a, b)
    np.testing.assert_array_equal(got[~np.isfinite(want)], want[~np.isfinite(want)])
    with np.errstate(all="ignore"):
        assert errors(got, a, b)[np.isfinite(want)].max() <= 8


@both_kernels
def test_only_flagged_strips_are_computed_in_float64(backend, rng, kernel):
    a, b = data(rng, "positive", 256, 192, 128)
    b[0] = 1
    a[70, 0], b[0, 64:128] = 1e30, 0  # the rest of the row is lost beside it, which matters only in these columns
    with forced(kernel):
        found = errors(nk.matmul(a, b), a, b)
    assert found.max() <= errors(plain_loop(a, b), a, b).max()
    assert found[64:80, 64:128].max() > ROUNDED_ONCE >= np.delete(found, np.s_[64:80], 0).max()


@pytest.mark.parametrize("kernel", ["ozaki_mma", pytest.param("ozaki_wgmma", marks=exhaustive)])
@pytest.mark.parametrize(
    "config",
    [pytest.param(OzakiConfig(2, 32, 64, 512), marks=exhaustive), OzakiConfig(2, 32, 64, 128)],
    ids=["mn", "mnk"],
)
def test_panels_and_the_epilogue(backend, rng, kernel, config):
    a, b, c = (random(rng, shape, F64) for shape in ((3, 40, 400), (3, 400, 72), (3, 40, 72)))
    a[1, 35, 300], b[1, 300] = 1e30, 0
    in_place = nk.asarray(c)
    with forced(kernel, config):
        nk.addmm(in_place, a, b, alpha=0.5, beta=-2, out=in_place)
    assert_close(in_place, (0.5 * a.astype(LONG) @ b - 2 * c).astype(F64), rms=4e-16, worst=8e-15)


@pytest.mark.parametrize("kernel", ["ozaki_mma", pytest.param("ozaki_wgmma", marks=exhaustive)])
@pytest.mark.parametrize(
    "config", [None, pytest.param(OzakiConfig(1, 256, 256, 128), marks=exhaustive)], ids=["whole", "panels"]
)
def test_a_symmetric_product_computes_one_triangle(backend, rng, kernel, config):
    x = rng.standard_normal((260, 300) if config else (100, 150))
    hard = x.copy()
    hard[0], hard[0, 100] = 0, 1e30
    # Three panels of K are each rounded once, which makes one unit, and two additions make one each
    for each, most in ((x, 3 if config else ROUNDED_ONCE), (hard, 16)):
        on_device = nk.asarray(each)
        with forced(kernel, config), guarded((x.shape[1],) * 2, F64) as out:
            nk.matmul(on_device.T, on_device, out=out)
        np.testing.assert_array_equal(wide(out), wide(out).T)
        assert errors(out, each.T, each).max() <= most


@exhaustive
@both_kernels
def test_other_dtypes_strides_and_gradients(backend, rng, kernel):
    x, weight, bias = random(rng, (2, 20, 150), np.float32), random(rng, (33, 300), F64), random(rng, 33, F64)
    strided, dy = nk.asarray(weight)[::-1, ::2], random(rng, (2, 20, 33), F64)
    with forced(kernel):
        y, pullback = nk.vjp(nk.linear, nk.asarray(x), strided, nk.asarray(bias), activation="relu")
        gradient = pullback(nk.asarray(dy))["weight"]
        broadcast = nk.matmul(strided, nk.asarray(x).mT, out_dtype=np.float32)
    product = wide(x) @ wide(strided).T
    assert_close(y, np.maximum(product + bias, 0), rms=1e-15)
    assert_close(gradient, (dy * (product + bias > 0)).reshape(40, 33).T @ wide(x).reshape(40, 150), rms=1e-15)
    assert_close(broadcast, product.mT, rms=1e-7)


@exhaustive
@pytest.mark.targets("sm_75", "sm_89")
def test_cards_with_slow_float64_give_the_same_bits(backend, rng):
    a, b = data(rng, "normal", 40, 72, 200)
    a[35, 0], b[0] = 1e30, 0
    with forced("ozaki_mma"):
        got = nk.matmul(a, b)
        with nk.options(backend="emulator:sm_90"):
            np.testing.assert_array_equal(got, nk.matmul(a, b))
    assert_no_worse_than_a_plain_loop("ozaki_mma", got, a, b)


@pytest.mark.parametrize("card", [T4, RTX_4090, RTX_5090], ids=lambda card: card.name)
def test_it_is_the_default_where_float64_is_slow(card):
    assert card.slow_float64 and plan(card, F64).kernel == plan(card, F64, 1024, 1024, 1024).kernel == "ozaki_mma"
    for shape in ((128, 128, 128), (4096, 4096, 16), (16, 4096, 4096), (64, 64, 1 << 20)):
        assert plan(card, F64, *shape).kernel != "ozaki_mma"
    with options.override(frugal=True):
        assert plan(card, F64).scratch_bytes == 0


def test_elsewhere_it_needs_a_permission_and_must_be_faster():
    large = {"dtype": F64, "m": 8192, "n": 8192, "k": 8192}
    assert plan(H100, **large, precision="high").kernel == "ozaki_wgmma"
    slower = [plan(card, **large, precision="high") for card in (A100, B200)]
    for each in (*slower, plan(H100, **large), plan(H100, F64, 1024, 1024, 1024, precision="high")):
        assert not each.kernel.startswith("ozaki")


@pytest.mark.parametrize("shape", [(8192, 8192, 8192), (40000, 30000, 50000), (768, 768, 1 << 21), (1 << 21, 512, 512)])
def test_scratch_is_bounded(shape):
    for card in (T4, H100):
        with options.override(kernel="ozaki_wgmma" if card.hopper else "ozaki_mma"):
            assert 0 < plan(card, F64, *shape).scratch_bytes <= MOST_SCRATCH_BYTES


@pytest.mark.parametrize("card", [T4, *(pytest.param(each, marks=exhaustive) for each in (RTX_4090, RTX_5090, H100))])
def test_it_compiles_cleanly_and_keeps_off_the_float64_units(card):
    binaries = compiled(card, nk.matmul, *pair(F64, 8192, 8192, 8192), precision="high")
    used = {each.name: set(float64_arithmetic(each)) for each in binaries if "ozaki" in each.name}
    assert used.pop("nk_ozaki_crt") == {"cvt.rn.f64.u64"} and len(used) == 3 and not any(used.values())


@pytest.mark.gpu
@both_kernels
@pytest.mark.parametrize("kind", CERTIFIED + HARD)
def test_large_products(rng, kernel, kind):
    a, b = data(rng, kind, 1000, 1100, 4096)
    with forced(kernel):
        got = nk.matmul(a, b)
        np.testing.assert_array_equal(nk.matmul(a, b), got)
    got, a, b = got[::-37, ::-41], a[::-37].copy(), b[:, ::-41].copy()
    assert_no_worse_than_a_plain_loop(kernel, got, a, b)
    assert kind not in CERTIFIED or errors(got, a, b).max() <= ROUNDED_ONCE


@pytest.mark.gpu
@both_kernels
def test_the_longest_panels_do_not_wrap(kernel):
    """Each residue modulo 256 is -128, so those sums are the largest that there can be."""
    k, value = 3 << 15, 2**54 + 2**7
    a = nk.asarray(np.full((64, k), float(value)))
    with forced(kernel, OzakiConfig(1, 64, 64, 1 << 15)):
        got = nk.asnumpy(nk.matmul(a, nk.asarray(np.full((k, 64), float(value)))))
    np.testing.assert_allclose(got, float(k * value**2), rtol=4 * UNIT)
