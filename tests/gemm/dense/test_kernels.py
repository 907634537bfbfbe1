"""Each kernel forced in turn, on ragged shapes, against float64."""

import math

import numpy as np
import pytest

import numbakern as nk
from numbakern.base import options
from numbakern.base.hardware import H100
from numbakern.call.explain import program_of
from numbakern.gemm.dense.plans import GemvConfig, MmaConfig, SimtConfig
from numbakern.gemm.dense.wgmma_plans import WgmmaConfig
from tests.support.checks import assert_close, epsilon, guarded, hardware, random, skip_unless_hopper, wide

BF16, F16, F32, F64 = nk.bfloat16, np.float16, np.float32, np.float64
exhaustive = pytest.mark.exhaustive


def bound(dtype, k, precision="highest"):
    """Twice the error of rounding the result, of rounding operands to tf32, or of a plain sum over K."""
    if np.dtype(dtype).itemsize == 2:
        return epsilon(dtype) / 2
    return 6e-4 if precision == "tf32" else epsilon(dtype) * max(math.sqrt(k) / 3, 1)


def operands(rng, dtype, m, n, k, layout, batch=()):
    """`layout` has a letter for `a` and for `b`: `k` if K is its contiguous axis."""
    a = nk.asarray(random(rng, (*batch, m, k) if layout[0] == "k" else (*batch, k, m), dtype))
    b = nk.asarray(random(rng, (*batch, n, k) if layout[1] == "k" else (*batch, k, n), dtype))
    return a if layout[0] == "k" else a.mT, b.mT if layout[1] == "k" else b


def check(kernel, config, a, b, precision="highest"):
    if kernel == "wgmma":
        skip_unless_hopper()
    want = wide(a) @ wide(b)
    dtype = np.int32 if a.dtype == np.int8 else a.dtype
    with options.override(kernel=kernel, config=config), guarded(want.shape, dtype) as out:
        assert nk.explain(nk.matmul, a, b, precision=precision).kernel == kernel
        assert nk.matmul(a, b, precision=precision, out=out) is out
    if a.dtype.kind in "biu":
        np.testing.assert_array_equal(nk.asnumpy(out), want.astype(np.int64).astype(dtype))
    else:
        assert_close(out, want, bound(dtype, a.shape[-1], precision))


@pytest.mark.parametrize(
    ("config", "dtype", "layout"),
    [
        (WgmmaConfig(128, 256, cluster_m=2), BF16, "kk"),
        (WgmmaConfig(128, 192, cluster_n=2), F16, "mn"),
        (WgmmaConfig(128, 128, pingpong=True, cluster_m=2), BF16, "kn"),
        (WgmmaConfig(64, 64, consumers=1, splits=3), BF16, "mk"),
        (WgmmaConfig(128, 160, cluster_m=2), F16, "kk"),
        (WgmmaConfig(128, 64), np.int8, "kn"),
        (WgmmaConfig(192, 176, consumers=3, cluster_m=2, cluster_n=2), BF16, "mk"),
        (WgmmaConfig(64, 96, consumers=1, cluster_n=4), F16, "kk"),
        (WgmmaConfig(128, 192, pingpong=True, cluster_n=2), F16, "kn"),
        (WgmmaConfig(256, 136, cluster_n=2, swap_ab=True), BF16, "kn"),
        (WgmmaConfig(64, 128, consumers=1, splits=4, cluster_split_k=True), BF16, "kn"),
        (WgmmaConfig(64, 24, consumers=1, splits=2, swap_ab=True), F16, "kk"),
        pytest.param(WgmmaConfig(256, 144, cluster_m=2), BF16, "mk", marks=exhaustive),
        pytest.param(WgmmaConfig(128, 192, pingpong=True), np.int8, "kk", marks=exhaustive),
        pytest.param(WgmmaConfig(128, 160, pingpong=True, cluster_m=2), BF16, "mk", marks=exhaustive),
        pytest.param(WgmmaConfig(192, 192, consumers=3, cluster_n=4), BF16, "kk", marks=exhaustive),
        pytest.param(WgmmaConfig(64, 32, consumers=1, cluster_m=4, splits=2), BF16, "kk", marks=exhaustive),
    ],
)
def test_wgmma(backend, rng, config, dtype, layout):
    check("wgmma", config, *operands(rng, dtype, 392, 328, 328, layout))
    check("wgmma", config, *operands(rng, dtype, 17, 65, 329, layout, batch=(2,)))


@pytest.mark.parametrize(
    "config",
    [
        WgmmaConfig(128, 64, splits=3, cluster_split_k=True),
        WgmmaConfig(128, 40, swap_ab=True),
        pytest.param(WgmmaConfig(64, 24, 1, splits=8, swap_ab=True, cluster_split_k=True), marks=exhaustive),
    ],
)
def test_the_epilogue_after_a_swap_or_a_sum_in_a_cluster(backend, rng, config):
    skip_unless_hopper()
    for m, n, k in ((150, 200, 1032), (9, 140, 40)):
        x, weight, bias, residual = (random(rng, shape, BF16) for shape in ((m, k), (n, k), n, (m, n)))
        with options.override(kernel="wgmma", config=config), guarded((m, n), BF16) as out:
            nk.linear(x, weight, bias, activation="relu", residual=residual, out=out)
        assert_close(out, np.maximum(wide(x) @ wide(weight).T + wide(bias), 0) + wide(residual), bound(BF16, k))


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=exhaustive) for seed in range(1, 48))])
def test_swap_ab_and_cluster_split_k_configs_that_the_model_offers(backend, seed):
    skip_unless_hopper()
    rng, dtype = np.random.default_rng(seed), (np.int8, BF16, F32, F16)[seed % 4]
    (m, n), k, layout = rng.integers(9, 340, 2).tolist(), int(rng.integers(1100, 1400)), ("kk", "kn", "mn")[seed % 3]
    a, b = operands(rng, dtype, m, n, k, layout, batch=(2,) * (seed % 5 == 4))
    precision = "tf32" if dtype == F32 else "highest"
    with options.override(kernel="wgmma"):
        choice = program_of(nk.matmul, (a, b), {"precision": precision}, H100).choices[-1]
    offered = list(choice.kernel.valid(choice.problem, H100))
    for kind in ([each for each in offered if each.swap_ab], [each for each in offered if each.cluster_split_k]):
        if kind:
            check("wgmma", kind[rng.integers(len(kind))], a, b, precision)


def test_a_single_row_is_not_stored_past_its_end(backend, rng):
    check("wgmma", WgmmaConfig(64, 64, consumers=1), *operands(rng, BF16, 1, 13, 64, "kk"))


@pytest.mark.parametrize("kernel", ["wgmma", "mma"])
def test_tf32(backend, rng, kernel):
    check(kernel, None, *operands(rng, F32, 70, 132, 203, "kn"), "tf32")


@pytest.mark.targets("sm_80")
@pytest.mark.parametrize(
    ("config", "dtype", "layout"),
    [
        (MmaConfig(128, 256, 2, 4, 128, 3), BF16, "kk"),
        (MmaConfig(64, 64, 2, 2, 128, 3), F16, "mn"),
        (MmaConfig(16, 64, 1, 4, 128, 4, splits=2), np.int8, "kn"),
        (MmaConfig(128, 64, 2, 2, 128, 3), F64, "kn"),
    ],
)
def test_mma(backend, rng, config, dtype, layout):
    check("mma", config, *operands(rng, dtype, 136, 152, 208, layout))
    check("mma", config, *operands(rng, dtype, 17, 66, 129, layout, batch=(2,)))


@pytest.mark.parametrize(("target", "dtype"), [("sm_75", F16), ("sm_75", np.int8), ("sm_89", BF16), ("sm_90", F64)])
def test_mma_in_the_instructions_of_each_target(rng, target, dtype):
    with nk.options(backend=f"emulator:{target}"):
        check("mma", MmaConfig(64, 64, 2, 2, 128, 3), *operands(rng, dtype, 70, 80, 144, "mk"))


OTHER_DTYPES = (F16, F64, np.complex128, np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32)


@pytest.mark.targets("sm_75")
@pytest.mark.parametrize(
    ("config", "dtype", "layout"),
    [
        (SimtConfig(128, 128, 8, 8, 16), F32, "kn"),
        (SimtConfig(64, 128, 8, 8, 8, 3, splits=2), BF16, "mk"),
        (SimtConfig(64, 64, 8, 4, 4, 1), np.complex64, "kn"),
        (SimtConfig(16, 32, 8, 4, 4, 1), np.int64, "mk"),
        (SimtConfig(16, 32, 8, 4, 4, 1), np.bool_, "kk"),
        *(pytest.param(None, dtype, "kn", marks=exhaustive) for dtype in OTHER_DTYPES),
    ],
)
def test_simt(backend, rng, config, dtype, layout):
    check("simt", config, *operands(rng, dtype, 136, 152, 40, layout))
    check("simt", config, *operands(rng, dtype, 17, 68, 29, layout, batch=(2,)))


@pytest.mark.targets("sm_80")
@pytest.mark.parametrize(
    ("config", "dtype", "shape", "layout"),
    [
        (None, BF16, (1, 70, 5000), "kk"),
        (None, F32, (3, 130, 701), "kn"),
        (None, F64, (150, 2, 300), "kn"),
        (None, F32, (1, 1, 20001), "kk"),
        (GemvConfig(1, 32, 4, 4, splits=3), F32, (1, 21, 1000), "kk"),
        pytest.param(None, np.int8, (8, 77, 1030), "kn", marks=exhaustive),
        pytest.param(None, np.complex128, (5, 33, 100), "mk", marks=exhaustive),
    ],
)
def test_gemv(backend, rng, config, dtype, shape, layout):
    check("gemv", config, *operands(rng, dtype, *shape, layout, batch=(2,)))


@exhaustive
@pytest.mark.parametrize("layout", ["kk", "mn"])
@pytest.mark.parametrize(("kernel", "dtype"), [("wgmma", BF16), ("mma", F16), ("mma", F64), ("simt", F32)])
def test_every_candidate(backend, rng, kernel, dtype, layout):
    a, b = operands(rng, dtype, 264, 264, 520, layout)
    with nk.options(kernel=kernel):
        choice = program_of(nk.matmul, (a, b), {}).choices[0]
    for config in choice.kernel.candidates(choice.problem, hardware()):
        check(kernel, config, a, b)


def swish(x):
    return x / (np.float32(1) + math.exp(np.float32(-1.5) * x))


def gelu(x):
    return x * 0.5 * (1 + np.vectorize(math.erf)(x / math.sqrt(2)))


def gelu_tanh(x):
    return x * 0.5 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


@pytest.mark.parametrize(
    ("kernel", "dtype", "n", "activation", "definition"),
    [
        ("wgmma", BF16, 136, "gelu", gelu),
        ("wgmma", F16, 77, swish, lambda x: x / (1 + np.exp(-1.5 * x))),
        ("mma", F16, 136, "silu", lambda x: x / (1 + np.exp(-x))),
        ("mma", F64, 77, "gelu", gelu),
        ("simt", F32, 77, "gelu", gelu),
        ("simt", F32, 136, "gelu_tanh", gelu_tanh),
        ("gemv", F32, 77, "relu", lambda x: np.maximum(x, 0)),
    ],
)
def test_fused_epilogue(backend, rng, kernel, dtype, n, activation, definition):
    m = 3 if kernel == "gemv" else 70
    x, residual = random(rng, (m, 72), dtype), random(rng, (m, n), dtype)
    weight, bias = (random(rng, (n, 72), F64) / 8).astype(dtype), random(rng, n, F32)
    with nk.options(kernel=kernel), guarded((m, n), dtype) as out:
        nk.linear(x, weight, bias, activation=activation, residual=residual, out=out)
    assert_close(out, definition(wide(x) @ wide(weight).T + bias) + wide(residual), bound(dtype, 72))


@pytest.mark.parametrize(
    ("config", "bias_dtype"),
    [
        (WgmmaConfig(128, 128, pingpong=True), F16),
        pytest.param(WgmmaConfig(128, 160), F32, marks=exhaustive),
        pytest.param(WgmmaConfig(128, 160, pingpong=True), F16, marks=exhaustive),
        pytest.param(WgmmaConfig(192, 176, consumers=3), F16, marks=exhaustive),
        pytest.param(WgmmaConfig(128, 256, cluster_m=2), F16, marks=exhaustive),
    ],
)
def test_wgmma_fetches_the_terms_of_each_subtile(backend, rng, config, bias_dtype):
    skip_unless_hopper()
    for m, n in ((264, 328), (21, 40)):
        x, weight = random(rng, (2, m, 72), F16), random(rng, (n, 72), F16)
        bias, residual = random(rng, n, bias_dtype), random(rng, (m, n), F16)
        with options.override(kernel="wgmma", config=config), guarded((2, m, n), F16) as out:
            nk.linear(x, weight, bias, residual=residual, out=out)
        assert_close(out, wide(x) @ wide(weight).T + wide(bias) + wide(residual), bound(F16, 72))


def test_split_k_applies_the_epilogue_once(backend, rng):
    c, a, b = random(rng, (20, 1), F32), random(rng, (20, 512), BF16), random(rng, (512, 72), BF16)
    with options.override(kernel="wgmma", config=WgmmaConfig(64, 64, consumers=1, splits=4)):
        got = nk.addmm(c, a, b, alpha=0.5, beta=-3, out_dtype=F32)
    assert_close(got, 0.5 * wide(a) @ wide(b) - 3 * wide(c), bound(F32, 512))


@pytest.mark.parametrize("kernel", ["wgmma", "mma", "simt"])
def test_ones_of_an_odd_size_ignore_what_follows_them(backend, kernel):
    buffer = nk.full((82, 136), 60000, F16)
    buffer[:, :129] = 1
    with nk.options(kernel=kernel):
        assert (wide(nk.matmul(buffer[:17, :129], buffer[17:, :129].T)) == 129).all()


def near_the_largest(rng, m, n, k):
    """Batches of `x` and of `weight.T`, each with a few values that tf32 would round to infinity."""
    a, b = (random(rng, (2, rows, k), F32) / 16 for rows in (m, n))
    largest = np.finfo(F32).max
    a[0, 0, 0], a[1, -1, -1], a[1, m // 2, 40], b[0, -1, 5], b[1, 9, -2] = largest * F32([1, -1, 1, 1, -0.9999])
    return a, b.mT


def check_near_the_largest(a, b):
    got, want = nk.matmul(a, b, precision="tf32"), wide(a) @ wide(b)
    assert (np.abs(got - want) <= 1e-3 * (abs(wide(a)) @ abs(wide(b)))).all()


@pytest.mark.parametrize("kernel", ["wgmma", "mma"])
def test_tf32_does_not_round_to_infinity(backend, rng, kernel):
    if kernel == "wgmma":
        skip_unless_hopper()
    with nk.options(kernel=kernel):
        check_near_the_largest(*near_the_largest(rng, 70, 132, 203))
        a, b = np.zeros((70, 203), F32), np.ones((132, 203), F32)
        a[:4, 0], b[0, 0] = (np.finfo(F32).max, np.inf, -np.inf, np.nan), 0.5
        np.testing.assert_allclose(nk.linear(a, b, precision="tf32"), wide(a) @ wide(b).T, rtol=1e-3)


@pytest.mark.parametrize(
    "config",
    [
        WgmmaConfig(128, 192, pingpong=True, cluster_m=2),
        pytest.param(WgmmaConfig(192, 176, consumers=3, splits=2), marks=pytest.mark.exhaustive),
    ],
)
def test_every_accumulator_is_repaired(backend, rng, config):
    skip_unless_hopper()
    with options.override(kernel="wgmma", config=config):
        check_near_the_largest(*near_the_largest(rng, 200, 196, 67))
