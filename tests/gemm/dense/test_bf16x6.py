"""float32 on bfloat16 tensor cores: its error beside a plain loop's, its guards, and where it is chosen."""

from dataclasses import replace

import numpy as np
import pytest

import numbakern as nk
from numbakern.base import options
from numbakern.base.hardware import A100, H100
from numbakern.call.explain import program_of
from numbakern.gemm.dense.bf16x6_plans import Bf16x6MmaConfig, Bf16x6WgmmaConfig
from tests.gemm.dense.test_kernels import operands
from tests.gemm.dense.test_plans import pair, plan
from tests.support.checks import assert_close, guarded, hardware, random, skip_unless_hopper, wide
from tests.support.compiling import compiled, float64_arithmetic

F32, LARGEST, UNIT = np.float32, np.finfo(np.float32).max, 2.0**-24
WGMMA, MMA = Bf16x6WgmmaConfig(128, 128), Bf16x6MmaConfig(128, 128, 4, 2)
exhaustive = pytest.mark.exhaustive
both_kernels = pytest.mark.parametrize("config", [WGMMA, MMA], ids=["wgmma", "mma"])


def forced(config):
    if isinstance(config, Bf16x6MmaConfig):
        return options.override(kernel="bf16x6_mma", config=config)
    skip_unless_hopper()
    return options.override(kernel="bf16x6_wgmma", config=config)


def plain_loop(a, b):
    """One fused multiply-add in float32 for each k."""
    acc = np.zeros((len(a), b.shape[1]), F32)
    with np.errstate(all="ignore"):
        for column, row in zip(wide(a).T, wide(b), strict=True):
            acc = (acc + np.outer(column, row)).astype(F32)
    return acc


def errors(got, a, b):
    """Each element's error over |A||B|, in units of roundoff. Below the normal range the unit is the least number."""
    return np.abs(wide(got) - wide(a) @ wide(b)) / (np.abs(wide(a)) @ np.abs(wide(b)) + 2.0**-126) / UNIT


def data(rng, kind, m, n, k):
    a, b = rng.standard_normal((m, k)), rng.standard_normal((k, n))
    scales, t = 2.0 ** rng.integers(-30, 31, k), np.linspace(0, 1, k)
    a, b = {
        "normal": lambda: (a, b),
        "positive": lambda: (rng.random(a.shape), rng.random(b.shape)),
        "lognormal": lambda: (np.exp(4 * a), np.exp(4 * b)),
        "scaled": lambda: (a * scales, b / scales[:, None]),
        "bumps": lambda: (
            np.exp(-200 * (t - rng.random((m, 1))) ** 2),
            np.exp(-200 * (t[:, None] - rng.random(n)) ** 2),
        ),
        "tiny a": lambda: (a * 1e-36, b * 1e30),
        "subnormal b": lambda: (a * 1e30, b * 1e-41),
        "underflow": lambda: (np.abs(a) * 1e-22, np.abs(b) * 1e-22),
        "largest": lambda: (np.sign(a) * LARGEST * (1 - rng.random(a.shape) / 64), b / k),
    }[kind]()
    return a.astype(F32), b.astype(F32)


KINDS = ("normal", "positive", "lognormal", "scaled", "bumps", "tiny a", "subnormal b", "underflow", "largest")


def assert_no_worse_than_a_plain_loop(got, a, b):
    ours, plain = errors(got, a, b), errors(plain_loop(a, b), a, b)
    assert ours.max() <= plain.max() and np.mean(ours**2) <= np.mean(plain**2)


@pytest.mark.parametrize(
    ("config", "layout"),
    [
        (WGMMA, "kn"),
        (Bf16x6WgmmaConfig(256, 128, splits=3), "mk"),
        (MMA, "kn"),
        pytest.param(Bf16x6WgmmaConfig(128, 64), "mn", marks=exhaustive),
        pytest.param(Bf16x6WgmmaConfig(256, 128), "kk", marks=exhaustive),
        pytest.param(Bf16x6MmaConfig(64, 64, 4, 1, splits=2), "mk", marks=exhaustive),
    ],
)
def test_ragged_shapes(backend, rng, config, layout):
    for m, n, k, batch in ((392, 264, 200, ()), (17, 68, 129, (2,)), (5, 4, 3, ())):
        a, b = operands(rng, F32, m, n, k, layout, batch)
        with forced(config), guarded((*batch, m, n), F32) as out:
            nk.matmul(a, b, out=out)
        # The plain kernel's mean is 0.35, so it cannot stand in for a kernel that flags everything.
        assert errors(out, a, b).max() <= 4 and (k < 128 or errors(out, a, b).mean() < 0.25)


@both_kernels
@pytest.mark.parametrize("kind", KINDS)
def test_the_error_is_no_more_than_a_plain_loops(backend, rng, config, kind):
    a, b = data(rng, kind, 48, 64, 256)
    with forced(config):
        assert_no_worse_than_a_plain_loop(nk.matmul(a, b), a, b)


@both_kernels
def test_the_identity_and_small_integers_are_exact(backend, rng, config):
    a = (rng.standard_normal((64, 64)) * 2.0 ** rng.integers(-140, 125, (64, 1))).astype(F32)
    normal, identity = random(rng, (64, 64), F32), np.eye(64, dtype=F32)
    x, y = rng.integers(-511, 512, (2, 64, 64))
    with forced(config):
        for each in (a, normal):
            np.testing.assert_array_equal(nk.matmul(each, identity), each)
            np.testing.assert_array_equal(nk.matmul(identity, each), each)
        np.testing.assert_array_equal(nk.matmul(x.astype(F32), y.astype(F32)), x @ y)


@both_kernels
def test_infinities_and_nans_are_a_plain_loops(backend, rng, config):
    a, b = data(rng, "normal", 200, 132, 72)
    a[3, 5], a[150, 70], a[199, 71], b[5, 7], b[9, 131] = np.inf, np.nan, -np.inf, 0, np.inf
    a[40, :2], b[:2, 0] = LARGEST, 1
    with forced(config):
        np.testing.assert_allclose(nk.matmul(a, b), plain_loop(a, b), rtol=1e-5, atol=1e-5)


@both_kernels
def test_a_nan_in_other_rows_does_not_hide_tiny_operands(backend, rng, config):
    a, b = data(rng, "subnormal b", 128, 64, 64)
    a[0, 0] = np.nan
    with forced(config):
        assert_no_worse_than_a_plain_loop(nk.matmul(a, b)[1:], a[1:], b)


@pytest.mark.parametrize(
    "config", [WGMMA, *(pytest.param(each, marks=exhaustive) for each in (Bf16x6WgmmaConfig(256, 128, splits=2), MMA))]
)
def test_a_gram_matrix_is_symmetric_where_strips_are_redone_too(backend, rng, config):
    x = random(rng, (72, 600), F32)
    x[:, 140] *= 1e-37
    on_device = nk.asarray(x)
    with forced(config), guarded((600, 600), F32) as out:
        got = nk.asnumpy(nk.matmul(on_device.T, on_device, out=out))
    np.testing.assert_array_equal(got, got.T)
    assert errors(got, x.T, x).max() <= errors(plain_loop(x.T, x), x.T, x).max()


@both_kernels
def test_harmless_tiny_values_and_zeros_stay_on_the_tensor_cores(backend, rng, config):
    """The plain kernel would give other bits. The second tile also shows that no range is left from the first."""
    a, b = data(rng, "normal", 640, 60, 64)
    a[:128, 0], a[512:520], b[0] = 0, 0, 1
    with forced(config):
        want = nk.matmul(a, b)
        a[:128, 0] = 1e-40
        np.testing.assert_array_equal(nk.matmul(a, b), want)
    for strip in (slice(0, 16), slice(520, 528)):
        assert (want[strip] != plain_loop(a[strip], b)).mean() > 0.3


@both_kernels
@pytest.mark.parametrize("extreme", [1e-20, -1e20, np.nan])
def test_the_screen_leaves_a_product_with_an_extreme_operand_to_the_plain_kernel(backend, rng, config, extreme):
    """The last element of either operand is enough, and zeros are not."""
    a, b = data(rng, "normal", 20, 132, 70)
    a[3] = 0
    with forced(config):
        unscreened = nk.matmul(a, b)
    with forced(replace(config, screened=True)):
        np.testing.assert_array_equal(nk.matmul(a, b), unscreened)
        for side in range(2):
            pair = [a.copy(), b.copy()]
            pair[side][-1, -1] = extreme
            with guarded((20, 132), F32) as out:
                np.testing.assert_array_equal(nk.asnumpy(nk.matmul(*pair, out=out)), plain_loop(*pair))


@pytest.mark.parametrize("config", [WGMMA, pytest.param(MMA, marks=exhaustive)], ids=["wgmma", "mma"])
@pytest.mark.parametrize("splits", [1, 2])
def test_the_epilogue_is_applied_once_whichever_kernel_stores(backend, rng, config, splits):
    x, b = data(rng, "normal", 150, 132, 72)
    x[20, 70], b[70] = LARGEST, 1e-38 * rng.random(132)
    bias, residual = random(rng, 132, F32), random(rng, (150, 132), F32)
    with forced(replace(config, splits=splits)), guarded((150, 132), F32) as out:
        nk.linear(x, nk.asarray(b).T, bias, activation="relu", residual=residual, out=out)
    assert_close(out, np.maximum(wide(x) @ wide(b) + bias, 0) + residual, 3e-7)


@pytest.mark.parametrize(
    "config",
    [Bf16x6WgmmaConfig(256, 128, planes=2), pytest.param(Bf16x6MmaConfig(128, 128, 4, 2, planes=2), marks=exhaustive)],
)
def test_high_keeps_about_16_bits(backend, rng, config):
    for kind in KINDS:
        a, b = data(rng, kind, 48, 64, 64)
        with forced(config):
            assert errors(nk.matmul(a, b, precision="high"), a, b).max() <= 2**9, kind


@pytest.mark.parametrize(("precision", "planes"), [("highest", 3), ("tf32x3", 3), ("high", 2)])
@pytest.mark.parametrize("card", [A100, H100], ids=["a100", "h100"])
def test_the_planes_and_the_scratch_of_each_precision(card, precision, planes):
    chosen = plan(card, F32, precision=precision)
    assert chosen.config.planes == planes and chosen.config.screened == (card is A100 and planes == 3)
    assert chosen.scratch_bytes == 4096 * 4096 // 1024 + 128 * chosen.config.screened


@pytest.mark.parametrize(("size", "screened"), [(768, True), (1024, True), (2048, False), (8192, False)])
def test_a_product_that_cannot_afford_both_kernels_is_screened(size, screened):
    chosen = plan(H100, F32, size, size, size)
    assert chosen.kernel == "bf16x6_wgmma" and ("gemm_bf16x6_screen" in chosen.launches) == screened


@pytest.mark.parametrize("shape", [(64, 64, 64), (4096, 4096, 32), (4096, 12, 12)])
def test_small_and_shallow_products_are_left_to_other_kernels(shape):
    assert not plan(H100, F32, *shape).kernel.startswith("bf16x6")


@pytest.mark.parametrize(
    "card",
    [
        A100,
        H100,
    ],
    ids=lambda card: card.architecture,
)
def test_it_compiles_cleanly(card):
    *_, fast, redo = compiled(card, nk.matmul, *pair(F32, 4096, 4096, 4096))
    assert ("wgmma.mma_async" if card.hopper else "mma.sync.aligned.m16n8k16") in fast.ptx
    assert not float64_arithmetic(fast) and not float64_arithmetic(redo)


@exhaustive
@pytest.mark.parametrize("precision", ["highest", "high"])
@pytest.mark.parametrize("layout", ["kk", "kn", "mk", "mn"])
@pytest.mark.parametrize("card", [A100, H100], ids=["a100", "h100"])
def test_every_candidate_compiles_cleanly(card, layout, precision):
    with nk.options(backend="emulator:sm_90"):
        x = nk.empty((4096, 4096), F32)
        arguments = x if layout[0] == "k" else x.T, x.T if layout[1] == "k" else x
        choice = program_of(nk.matmul, arguments, {"precision": precision}, card).choices[0]
        for config in choice.kernel.candidates(choice.problem, card):
            with options.override(kernel=choice.kernel.name, config=config):
                if (config.block_m, config.planes, layout[0]) == (256, 2, "m"):
                    # This one spills its loop counters, and is still a third faster than the next tile.
                    fast = program_of(nk.matmul, arguments, {"precision": precision}, card).launches[0].binary()
                    assert fast.resources.spilled_bytes <= 32 and not fast.resources.warnings
                else:
                    compiled(card, nk.matmul, *arguments, precision=precision)


def skip_unless_chosen(a, b):
    if not nk.explain(nk.matmul, a, b).kernel.startswith("bf16x6"):
        pytest.skip(f"bf16x6 does not pay on the {hardware().name}")


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_the_default_on_large_operands(rng, kind):
    a, b = data(rng, kind, 3000, 2504, 4096)
    skip_unless_chosen(a, b)
    on_device = nk.asarray(a), nk.asarray(b)
    first, *repeats = (nk.asnumpy(nk.matmul(*on_device)) for _ in range(4))
    assert all(np.array_equal(first, repeat) for repeat in repeats)
    assert_no_worse_than_a_plain_loop(first[::47, ::41], a[::47], b[:, ::41])


@pytest.mark.gpu
def test_a_large_gram_matrix(rng):
    x = random(rng, (20000, 772), F32)
    skip_unless_chosen(x.T, x)
    on_device = nk.asarray(x)
    got = nk.asnumpy(on_device.T @ on_device)
    assert np.array_equal(got, got.T) and errors(got, x.T, x).max() <= 16


@pytest.mark.gpu
def test_the_gradients_of_a_large_layer(rng):
    x, weight, dy = (random(rng, shape, F32) for shape in ((3000, 1028), (2052, 1028), (3000, 2052)))
    skip_unless_chosen(x, weight.T)
    gradients = nk.vjp(nk.linear, x, weight)[1](dy)
    assert_close(gradients["x"], wide(dy) @ wide(weight), 4e-7)
    assert_close(gradients["weight"], wide(dy).T @ wide(x), 4e-7)
