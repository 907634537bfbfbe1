"""The reductions, scans and norms that stage a matrix with a few columns in a `NarrowTile`."""

import numpy as np
import pytest

import numbakern as nk
from numbakern.base import options
from numbakern.base.hardware import A100, H100, T4
from numbakern.call.explain import program_of
from numbakern.tiles.narrow_shape import NarrowConfig
from tests.scans.prefix.test_range import factors
from tests.support.checks import assert_close, epsilon, guarded, random, wide
from tests.support.compiling import compiled, float64_arithmetic

exhaustive = pytest.mark.exhaustive
F32, F64 = np.float32, np.float64
LAYOUTS = {
    "dense": lambda x: nk.asarray(x),
    "fortran": lambda x: nk.asarray(np.ascontiguousarray(x.T)).T,
    "unaligned": lambda x: nk.asarray(np.append(x.flat[0], x))[1:].reshape(x.shape),
    "strided": lambda x: nk.asarray(np.repeat(x[::-1], 2, 1))[::-1, ::2],
}


def slow(*case):
    return pytest.param(*case, marks=exhaustive)


def definition(op, x, *args, **kwargs):
    with nk.options(backend="numpy"):
        if op is nk.softmax and args == (0,):  # NumPy adds pairwise only along contiguous rows
            return op(np.ascontiguousarray(wide(x).T), 1).T
        return op(wide(x) if x.dtype.kind == "f" else x, *args, **kwargs)


def check(op, x, *args, layout="dense", **kwargs):
    """Non-finite results and integers are exact, and the rest within a few roundings."""
    want = definition(op, x, *args, **kwargs)
    dtype = x.dtype if want.dtype.kind == x.dtype.kind == "f" else want.dtype
    with nk.options(kernel="narrow"), guarded(want.shape, dtype) as out:
        got = nk.asnumpy(op(LAYOUTS[layout](x), *args, **kwargs, out=out))
    rounded = np.isfinite(want) & (want.dtype.kind == "f")
    np.testing.assert_array_equal(got[~rounded], want[~rounded])
    if rounded.any():
        # In float64 the definition's own loop errs by the square root of its length.
        roundings = 4 + (max(x.shape) ** 0.5 if dtype == F64 else 0)
        assert_close(
            got[rounded], want[rounded], rms=roundings * epsilon(dtype), worst=100 * roundings * epsilon(dtype)
        )


@pytest.mark.targets("sm_90", exhaustive=["sm_75"])
@pytest.mark.parametrize("dtype", [F32, slow(F64)])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("op", [nk.sum, nk.cumsum, nk.softmax])
def test_every_layout(backend, rng, op, axis, dtype):
    for layout in LAYOUTS:
        check(op, random(rng, (6001, 3), dtype), axis, layout=layout)


@pytest.mark.parametrize("op", [nk.sum, nk.cumsum, nk.softmax])
def test_any_number_of_columns_down_them(backend, rng, op):
    for rows, columns in ((9000, 2), (4224, 4), (1900, 7), (1900, 15), (700, 17), (529, 31), (33, 32)):
        check(op, random(rng, (rows, columns), F32), 0, layout="fortran" if columns in (7, 15, 17) else "dense")


@exhaustive
@pytest.mark.parametrize(("columns", "dtype"), [(2, F32), (4, F32), (10, F32), (32, F32), (4, F64), (31, F64)])
@pytest.mark.parametrize("op", [nk.mean, nk.cumsum, nk.log_softmax])
def test_any_number_of_columns_along_the_rows(backend, rng, op, columns, dtype):
    for layout in ("dense", "fortran"):
        check(op, random(rng, (2500, columns), dtype), 1, layout=layout)


@pytest.mark.parametrize(("reverse", "exclusive"), [(False, False), (True, True)])
def test_look_back_over_three_levels(backend, rng, reverse, exclusive):
    """A tile has 264 rows, and 8 of them form a group. Sums of small integers are exact."""
    x = random(rng, (66 * 264 + 5, 29), np.int8).astype(F32)
    with nk.options(kernel="narrow"):
        found = nk.cumsum(x, 0, reverse=reverse, exclusive=exclusive)
    np.testing.assert_array_equal(found, definition(nk.cumsum, x, 0, reverse=reverse, exclusive=exclusive))


def test_a_flat_scan_prefetches_and_keeps_negative_zeros(backend):
    x = np.append(np.full(9000, -0.0, F32), np.ones(18000, F32))
    with options.override(kernel="narrow", config=NarrowConfig(256 * 33, prefetch_tiles=1)):
        assert nk.cumsum(x).tobytes() == np.cumsum(x).tobytes()


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    "op",
    [nk.argmax, nk.softmax, *map(slow, [nk.argmin, nk.max, nk.min, nk.mean, nk.cummax, nk.cummin, nk.log_softmax])],
)
def test_ties_infinities_and_nan(backend, rng, op, axis):
    """Whole tiles of the first column are -inf, and so are whole rows."""
    x = random(rng, (9000, 3), F32).round()
    x[:6000, 0], x[:100], x[[3000, 7000], 1] = -np.inf, -np.inf, np.nan
    check(op, x, axis)
    x[:, 0], x[:, 1], x[4000, 1], x[8999, 2] = -np.inf, -np.inf, np.nan, np.inf
    check(op, x, axis)


@exhaustive
@pytest.mark.parametrize("axis", [0, 1])
def test_the_other_scans(backend, rng, axis):
    check(nk.logcumsumexp, random(rng, (3000, 5), F32), axis, reverse=True)
    check(nk.cumsum, rng.integers(-(2**62), 2**62, (3000, 5)), axis, exclusive=True)
    check(nk.cummin, random(rng, (3000, 5), np.int32), axis, reverse=True, exclusive=True)
    check(nk.sum, rng.integers(0, 2**32, (3000, 5), np.uint32), axis)


@pytest.mark.parametrize(
    ("dtype", "length", "axis"), [(F32, 4000, 0), slow(F32, 32, 1), slow(F64, 4000, 0), slow(F64, 32, 1)]
)
def test_products_of_stretches_may_leave_the_range(backend, dtype, length, axis):
    x = np.ascontiguousarray(np.moveaxis(factors(dtype, length), 1, axis))
    with nk.options(kernel="narrow"):
        np.testing.assert_allclose(nk.cumprod(x, axis), np.cumprod(x, axis), rtol=40 * epsilon(dtype))


def test_the_float64_exponential_down_to_the_subnormals(backend):
    """The last value is the only one that counts in its column's sum, so each result is an exponential."""
    x = np.append(np.linspace(-760, -60, 5000), 0).repeat(2).reshape(-1, 2)
    with nk.options(kernel="narrow"):
        np.testing.assert_allclose(nk.softmax(x, 0), np.exp(x), rtol=2 * epsilon(F64), atol=5e-324)


@pytest.mark.parametrize("axis", [0, slow(1)])
def test_normalize_at_the_ends_of_the_range(backend, rng, axis):
    x = random(rng, (6000, 3), F32)
    for scale in (1, 1e37, 1e-30, 1e-41):
        check(nk.normalize, x * F32(scale), axis, eps=0.0)
    check(nk.normalize, x * F32(1e-30), axis)


@pytest.mark.parametrize("op", [nk.layer_norm, slow(nk.rms_norm)])
def test_weight_and_bias(backend, rng, op):
    extras = random(rng, 9, np.float16), random(rng, 9, F64)
    for layout in ("dense", "fortran"):
        check(op, 1000 + random(rng, (1500, 9), F32), *extras[: 1 + (op is nk.layer_norm)], layout=layout)


@pytest.mark.parametrize("axis", [0, 1])
def test_in_place(backend, rng, axis):
    x = random(rng, (6001, 3), F32)
    y = nk.asarray(x)
    with nk.options(kernel="narrow"):
        assert_close(nk.softmax(y, axis, out=y), definition(nk.softmax, x, axis), rms=4 * epsilon(F32), worst=1e-4)


@pytest.mark.parametrize("op", [nk.sum, nk.cumsum, nk.softmax])
def test_it_takes_tall_matrices_with_no_copy(op):
    def plan(shape, axis, dtype=F32, order="C"):
        return program_of(op, (np.empty(shape, dtype, order), axis), {}, H100)

    for axis in (0, 1):
        assert plan((10**6, 5), axis).choices[0].kernel.name == "narrow"
        assert plan((10**6, 5), axis, order="F").scratch_bytes < 10**6
        for other in (plan((1000, 5), axis), plan((10**6, 33), axis), plan((10**6, 5), axis, np.float16)):
            assert other.choices[0].kernel.name != "narrow"


@pytest.mark.parametrize(
    ("card", "dtype", "columns"), [(H100, F32, 3), slow(H100, F64, 31), slow(A100, F64, 4), slow(T4, F64, 31)]
)
@pytest.mark.parametrize("op", [nk.sum, nk.cumsum, nk.softmax])
def test_it_fits_and_does_not_spill(op, card, dtype, columns):
    for axis in (0, 1):
        with nk.options(kernel="narrow"):
            binaries = compiled(card, op, np.empty((10**5, columns), dtype), axis)
        assert dtype == F64 or not any(map(float64_arithmetic, binaries))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("op", [nk.sum, nk.cumsum, nk.softmax])
def test_a_tall_matrix_is_accurate_and_repeats_its_bits(rng, op, dtype):
    x = (1 + random(rng, (2_000_003, 3), dtype)).round(3)
    on_gpu = nk.asarray(x)
    for axis in (0, 1):
        check(op, x, axis)
        assert len({nk.asnumpy(op(on_gpu, axis)).tobytes() for _ in range(3)}) == 1
