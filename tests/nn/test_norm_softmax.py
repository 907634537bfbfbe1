"""The norms and softmax, against definitions written out here in float64."""

import numpy as np
import pytest
import scipy.special
from hypothesis import given
from hypothesis import strategies as st

import numbakern as nk
from numbakern.base import hardware as cards
from numbakern.base import options
from numbakern.call.explain import program_of
from numbakern.nn.norm_softmax.plans import RowConfig
from tests.support.checks import assert_close, epsilon, guarded, hardware, random, wide
from tests.support.compiling import compiled, float64_arithmetic
from tests.support.memory import with_peak
from tests.support.strategies import seeded, twins

BF16 = nk.bfloat16
exhaustive = pytest.mark.exhaustive
everywhere = pytest.mark.targets("numpy", "sm_90")


def rms(x, eps=1e-6):
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + eps)


def layer(x, eps=1e-5):
    return rms(x - x.mean(-1, keepdims=True), eps)


DEFINITIONS = {
    "rms_norm": rms,
    "layer_norm": layer,
    "softmax": lambda x, axis=-1: scipy.special.softmax(x, axis),
    "log_softmax": lambda x, axis=-1: scipy.special.log_softmax(x, axis),
    "normalize": lambda x, axis=-1: x / np.maximum(np.linalg.norm(x, axis=axis, keepdims=True), 1e-12),
}


def assert_rounded(got, want):
    """Each element is within a rounding of its own size, and a few roundings of the statistics."""
    own, inner = epsilon(got.dtype), min(epsilon(got.dtype), epsilon(np.float32))
    atol = 8 * inner * np.sqrt(np.mean(want**2)) + (2.0**-24 if got.dtype == np.float16 else 0)
    np.testing.assert_allclose(wide(got), want, rtol=0.5 * own + 12 * inner, atol=atol, equal_nan=False)


def check(name, x, **keywords):
    with guarded(x.shape, x.dtype) as out:
        getattr(nk, name)(x, out=out, **keywords)
    assert_rounded(out, DEFINITIONS[name](wide(x), **keywords))


def use(kernel):
    if kernel == "cluster" and hardware() is not None and hardware().capability < (9, 0):
        pytest.skip("it needs clusters")
    return nk.options(kernel=kernel)


@everywhere
@pytest.mark.parametrize("name", DEFINITIONS)
def test_aligned_rows_of_every_group_size(backend, rng, name):
    for rows, width in [(67, 72), (19, 384), (5, 1024), (3, 1096), (2, 8192), (1, 32768)]:
        check(name, random(rng, (rows, width), BF16))


@everywhere
@pytest.mark.parametrize("name", ["layer_norm", "softmax"])
def test_odd_and_tiny_widths(backend, rng, name):
    for width in [1, 3, 31, 33, 255, 257, 1025, 5002, 50257]:
        check(name, random(rng, (7, width), np.float32))


@pytest.mark.parametrize("kernel", ["registers", "cluster", "two_passes"])
@pytest.mark.parametrize("name", ["layer_norm", "softmax", pytest.param("rms_norm", marks=exhaustive)])
def test_each_kernel_on_splits_that_differ(backend, rng, name, kernel):
    for width in [40, 20004]:
        ramp = np.linspace(-4, 4, width) * np.linspace(0.01, 1, width)
        with use(kernel):
            check(name, (random(rng, (3, width), np.float32) + ramp).astype(np.float32))


@pytest.mark.parametrize(("width", "kernel"), [(262144, "cluster"), (600000, "two_passes")])
def test_a_vocabulary_and_beyond(backend, rng, width, kernel):
    x = random(rng, (2, width), np.float32)
    assert nk.explain(nk.softmax, x).kernel == kernel or hardware().capability < (9, 0)
    check("softmax", x)


@pytest.mark.targets("sm_75")
def test_the_oldest_card(backend, rng):
    check("rms_norm", random(rng, (2, 40000), BF16))


@exhaustive
@pytest.mark.parametrize("dtype", [np.float16, BF16, np.float32, np.float64])
@pytest.mark.parametrize("name", DEFINITIONS)
def test_every_dtype_and_kernel(backend, rng, name, dtype):
    for width in [1, 16, 1000, 1001, 50257, 65536, 300000]:
        check(name, random(rng, (3, width), dtype))


@everywhere
@pytest.mark.parametrize("name", ["layer_norm", "log_softmax"])
def test_float64_keeps_its_digits(backend, rng, name):
    check(name, random(rng, (5, 1300), np.float64))


@everywhere
def test_any_axis(backend, rng):
    for shape, axis in [((70, 37), 0), ((3, 50, 2), 1), ((2, 33, 5, 9), -3), ((2100, 19), 0), ((1, 40), 0)]:
        check("softmax", random(rng, shape, np.float32), axis=axis)


@everywhere
@seeded(40)
@given(data=st.data())
def test_any_layout(backend, data):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 5]), max_size=4))
    axis = data.draw(st.integers(0, len(shape)))
    shape.insert(axis, data.draw(st.sampled_from([1, 7, 64, 259])))
    check("softmax", data.draw(twins(shape, np.float32))[1], axis=axis)


def test_a_last_split_shorter_than_a_vector(backend, rng):
    x = random(rng, (4, 321), np.float32)
    with options.override(kernel="two_passes", config=RowConfig(vectors=8, splits=11)):  # 10 of 32 elements, and 1
        check("layer_norm", x)


@everywhere
def test_any_strides(backend, rng):
    x = nk.asarray(random(rng, (4, 6, 90), np.float32))
    many = nk.asarray(random(rng, (2, 3, 2, 3, 2, 35), np.float32)).transpose(4, 3, 2, 1, 0, 5)
    repeated = np.broadcast_to(random(rng, 50, np.float32), (3, 50))
    for view in (x[:, :, ::2], x[::-1, 1::2, ::-1], x[..., 1:], x.reshape(-1, 45).T, many, repeated):
        check("softmax", view)
    for axis in (0, 2):
        check("softmax", many, axis=axis)


@everywhere
@pytest.mark.parametrize("width", [200, 301, *(pytest.param(n, marks=exhaustive) for n in (201, 50257, 300000))])
def test_weight_bias_and_residual(backend, rng, width):
    x, residual = random(rng, (2, 3, 3, width), np.float16)
    weight, bias = random(rng, (2, width), np.float32)
    total = wide(x) + wide(residual)
    y, summed = nk.layer_norm(x, weight, bias, residual=residual, return_sum=True)
    assert y.dtype == summed.dtype == np.float16
    assert_rounded(y, layer(total) * weight + bias)
    np.testing.assert_array_equal(summed, total.astype(np.float32).astype(np.float16))

    x, residual = nk.asarray(x), nk.asarray(residual)
    nk.layer_norm(x, weight, bias, residual=residual, return_sum=True, out=(x, residual))
    np.testing.assert_array_equal(nk.asnumpy(x), y)
    np.testing.assert_array_equal(nk.asnumpy(residual), summed)


@everywhere
def test_a_sum_beyond_float16_still_normalises(backend):
    x = np.full((2, 200), 60000, np.float16)
    assert (nk.rms_norm(x, np.full(200, 2, np.float16), residual=x[0]) == 2).all()


@everywhere
@pytest.mark.parametrize("kernel", ["registers", "cluster", "two_passes"])
def test_variance_neither_overflows_nor_cancels(backend, rng, kernel):
    noise = rng.standard_normal(4100)
    rows = [noise * 1e37, noise * 1e-30, noise + 1e6, noise * 1e30 + 1e36, np.where(np.arange(4100), noise, 1e6)]
    x = np.array([*rows, np.full(4100, 3e38), np.full(4100, 0.1), np.zeros(4100)], np.float32)
    with use(kernel):
        got = nk.layer_norm(x)
    for row, want in zip(got[:5], layer(wide(x[:5])), strict=True):
        assert_rounded(row, want)
    assert not got[5:].any()


@everywhere
@pytest.mark.parametrize("name", ["rms_norm", "normalize"])
def test_squares_stay_in_range(backend, rng, name):
    for size in (1e37, 24000, 1e-15, 1e-30, 0):
        check(name, (rng.standard_normal((2, 512)) * size).astype(BF16))
    tiny = np.full((1, 256), 2.0**-100, BF16)
    assert (wide(getattr(nk, name)(tiny, eps=0)) == (1 if name == "rms_norm" else 1 / 16)).all()


@everywhere
def test_float64_squares_stay_in_range(backend, rng):
    x = rng.standard_normal((2, 100))
    assert_rounded(nk.layer_norm(x * 2.0**1000), layer(x, 0))


@everywhere
@pytest.mark.parametrize("kernel", ["registers", "cluster", "two_passes"])
def test_softmax_of_infinities_and_nan(backend, kernel):
    x = np.full((5, 400), -np.inf, np.float32)
    x[0, -2:], x[1, :4], x[2, 0], x[3, :2] = -3e38, 1e30, np.inf, (np.nan, 0)
    with use(kernel):
        y = nk.softmax(x)
    np.testing.assert_array_equal(y[0], [0] * 398 + [0.5] * 2)
    np.testing.assert_array_equal(y[1], [0.25] * 4 + [0] * 396)
    assert np.isnan(y[2:]).all()


@everywhere
def test_nan_stays_in_its_row(backend):
    x = np.ones((3, 128), BF16)
    x[1, 5] = np.nan
    for op in (nk.rms_norm, nk.layer_norm, nk.normalize, nk.log_softmax):
        np.testing.assert_array_equal(np.isnan(wide(op(x))).mean(1), [0, 1, 0])


@everywhere
@pytest.mark.parametrize("shape", [(0, 8), (3, 0)])
def test_empty(backend, shape):
    for name in DEFINITIONS:
        assert getattr(nk, name)(np.empty(shape, np.float16)).shape == shape


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: nk.rms_norm(x, np.ones(3)), ValueError, r"weight has shape \(3,\); expected \(4,\)"),
        (lambda x: nk.layer_norm(x, None, x), ValueError, "bias has shape"),
        (lambda x: nk.layer_norm(x, x[0] * 1j), TypeError, "weight has dtype complex"),
        (lambda x: nk.rms_norm(x, residual=x.T), ValueError, "residual has shape"),
        (lambda x: nk.rms_norm(x, eps=-1), ValueError, "eps is -1"),
        (lambda x: nk.normalize(x, eps="small"), TypeError, "eps is 'small'"),
        (lambda x: nk.softmax(x.astype(int)), TypeError, "x has dtype int64"),
        (lambda x: nk.softmax(x, 2), ValueError, "axis 2 is out of bounds"),
        (lambda x: nk.softmax(x, 1.0), TypeError, "axis is 1.0"),
        (lambda x: nk.rms_norm(x[0, 0]), ValueError, r"x has shape \(\)"),
    ],
)
def test_bad_arguments(call, error, message):
    with nk.options(backend="numpy"), pytest.raises(error, match=message):
        call(np.ones((2, 4), np.float32))


def test_widths_share_a_few_kernels():
    programs = (program_of(nk.rms_norm, (np.empty((2, n), BF16),), {}, cards.H100) for n in range(1, 70000, 59))
    assert len({launch.source for program in programs for launch in program.launches}) <= 8


@pytest.mark.parametrize(
    "card", [card if card is cards.H100 else pytest.param(card, marks=exhaustive) for card in cards.KNOWN]
)
def test_compiles_to_whole_vectors_in_registers(card):
    x = np.empty((64, 8192), BF16)
    for op, arguments in ((nk.layer_norm, (x, x[0], x[0])), (nk.softmax, (x,))):
        (binary,) = compiled(card, op, *arguments)
        assert not float64_arithmetic(binary)
        assert "st.global.v4" in binary.ptx and "ld.global.b16" not in binary.ptx


@pytest.mark.gpu
def test_offsets_beyond_32_bits(rng):
    x = nk.full((524289, 4096), 1, dtype=np.float16)
    last = random(rng, 4096, np.float16)
    x[-1] = last
    assert_close(nk.rms_norm(x, out=x)[-1], rms(wide(last)), epsilon(np.float16) / 2)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(300, 8192), (40, 131072), (3, 1 << 20)])
def test_same_bits_every_time(rng, shape):
    x = nk.asarray(random(rng, shape, np.float32))
    first = nk.asnumpy(nk.softmax(x))
    assert_rounded(first, DEFINITIONS["softmax"](wide(x)))
    for _ in range(5):
        np.testing.assert_array_equal(nk.asnumpy(nk.softmax(x)), first)


@pytest.mark.targets("numpy", gpu=False)
@pytest.mark.parametrize("name", DEFINITIONS)
@pytest.mark.parametrize("order", ["C", "F"])
def test_with_no_gpu_a_large_call_is_accurate_and_makes_no_wide_copy(backend, rng, name, order):
    """In Fortran order the blocks cut the rows."""
    x = np.asarray(8 * rng.standard_normal((1001, 1000), np.float32), order=order)
    got, peak = with_peak(lambda: getattr(nk, name)(x))
    assert peak < 1.5 * x.nbytes
    roundings = 2 if (name, order) == ("softmax", "F") else 1
    np.testing.assert_allclose(got, DEFINITIONS[name](wide(x)), rtol=0.52 * roundings * epsilon(np.float32), atol=1e-14)


@pytest.mark.targets("numpy", gpu=False)
@pytest.mark.parametrize(("shape", "axis"), [((1, 500_000), 1), ((1000, 500), 0), ((1000, 500), 1)])
def test_with_no_gpu_a_large_float64_normalize_takes_any_scale_and_no_copy(backend, rng, shape, axis):
    x = rng.standard_normal(shape)
    expected = x / np.linalg.norm(x, axis=axis, keepdims=True)
    assert with_peak(lambda: nk.normalize(x, axis=axis))[1] < 1.25 * x.nbytes
    for scale in 1, 2.0**600, 2.0**-600:
        np.testing.assert_allclose(nk.normalize(x * scale, axis=axis, eps=0), expected, rtol=1e-14)
