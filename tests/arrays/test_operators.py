"""Operators, ufuncs and `where`, against NumPy."""

import itertools
import operator

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import numbakern as nk
from numbakern.arrays.operators import UFUNCS
from numbakern.base import dtypes, hardware
from numbakern.call import op
from numbakern.call.explain import program_of
from numbakern.compiler import cache
from numbakern.inline import plans
from tests.support.checks import guarded, random
from tests.support.compiling import compiled, float64_arithmetic
from tests.support.strategies import assert_same, seeded, twins

everywhere = pytest.mark.targets("numpy", "sm_90")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

NUMPY_DTYPES = [dtype for dtype in dtypes.NUMBERS if dtype != dtypes.BFLOAT16]
BINARY = [getattr(operator, name) for name in "add sub mul truediv floordiv mod and_ xor lshift eq lt ge".split()]  # noqa: SIM905
EXACT = """
    absolute add ceil conjugate copysign divide divmod fabs floor floor_divide fmod frexp heaviside ldexp modf multiply
    negative nextafter positive reciprocal remainder rint sign sqrt square subtract trunc
"""


def edges(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        values = (limits.min, -7, -2, -1, 0, 1, 2, 3, 7, 31, 32, 63, 64, limits.max)
        return np.array([value for value in values if value >= limits.min], dtype)
    if dtype.kind == "c":
        return np.array([0, 1, -2j, 3 + 4j, 3 + 1j, -0.5 + 7j, 0.25 - 0.5j], dtype)
    return np.array([-np.inf, -7.5, -1, -0.0, 0, 1e-40, 0.1, 0.5, 1, 2, 3, 1000, np.inf, np.nan]).astype(dtype)


def check_edges(ufunc, *kinds):
    arrays = [grid.ravel() for grid in np.meshgrid(*map(edges, kinds))]
    if ufunc is np.power and arrays[1].dtype.kind == "i":
        arrays[1] = np.maximum(arrays[1], 0)
    if ufunc is np.reciprocal and arrays[0].dtype.kind != "f":
        arrays[0] = arrays[0][arrays[0] != 0]
    if ufunc is np.nextafter and arrays[0].dtype == "f2":  # NumPy's departs from its float32 at two zeros
        arrays[0] = np.where(arrays[0] == arrays[1], arrays[1], arrays[0])
    results = ufunc(*map(nk.asarray, arrays)), ufunc(*arrays)
    for got, want in zip(*results, strict=True) if ufunc.nout > 1 else [results]:
        if ufunc in (np.maximum, np.minimum, np.fmax, np.fmin):  # which zero wins is left open
            np.testing.assert_array_equal(nk.asnumpy(got), want, strict=True)
        elif want.dtype.kind in "biu" or (ufunc.__name__ in EXACT.split() and arrays[0].dtype.kind != "c"):
            assert_same(got, want)
        else:
            assert got.dtype == want.dtype
            # A complex power's error grows with its exponent, in NumPy too.
            ulps = 16 if want.dtype.kind == "c" and ufunc in (np.power, np.float_power) else 4
            np.testing.assert_allclose(nk.asnumpy(got), want, rtol=ulps * np.finfo(want.dtype).eps, atol=1e-38)


EDGES = [
    *((name, "f4") for name in ("divide", "floor_divide", "remainder", "power", "maximum", "negative", "isfinite")),
    *((name, "i4") for name in ("floor_divide", "remainder", "power", "left_shift", "right_shift", "absolute")),
    *((name, "c8") for name in ("divide", "multiply", "absolute")),
    ("floor_divide", "i8"),
    ("remainder", "u8"),
    ("add", "?"),
    ("invert", "?"),
    ("logical_and", "f4"),
    ("exp", "f2"),
    ("nextafter", "f2"),
    ("arctan2", "f4"),
    ("divmod", "f8"),
    ("frexp", "f4"),
    ("gcd", "i4"),
    ("less_equal", "c8"),
    ("power", "c8"),
]


@pytest.mark.parametrize(("name", "dtype"), EDGES)
def test_edge_values(backend, name, dtype):
    ufunc = getattr(np, name)
    check_edges(ufunc, *[dtype] * ufunc.nin)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["?", "i1", "u4", "i8", "u8", "f2", "f4", "f8", "c16"])
@pytest.mark.parametrize("ufunc", UFUNCS, ids=lambda ufunc: ufunc.__name__)
def test_every_ufunc(backend, ufunc, dtype):
    kinds = (dtype, "i4") if ufunc is np.ldexp else (dtype,) * ufunc.nin
    try:
        ufunc(*(np.ones(1, kind) for kind in kinds))
    except TypeError:
        pytest.skip("it takes no such dtype")
    check_edges(ufunc, *kinds)


def complex_grid(dtype, values):
    """Each pair of these values and their negatives, as the two parts."""
    parts = np.array([*values, *(-np.array(values)), np.nan], np.finfo(dtype).dtype)
    return np.stack(np.meshgrid(parts, parts), -1).view(dtype).ravel()


def assert_parts_close(got, want, ulps=8):
    """Each part on its own: the same NaN or infinity, or within a few roundings of the whole number's size."""
    got, limits = nk.asnumpy(got), np.finfo(want.dtype)
    for ours, theirs in ((got.real, want.real), (got.imag, want.imag)):
        size = np.where(np.isfinite(abs(want)), abs(want), abs(theirs))
        close = np.isfinite(theirs) & (abs(ours - theirs) <= ulps * limits.eps * size + limits.tiny)
        np.testing.assert_array_equal(np.where(close, theirs, ours), theirs)


@pytest.mark.targets("numpy", exhaustive=["sm_90"])
@pytest.mark.parametrize("dtype", ["c8", pytest.param("c16", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize(
    "name",
    "sqrt exp log log10 sinh cosh tanh sin cos tan arcsinh arccosh arctanh arcsin arccos arctan".split(),  # noqa: SIM905
)
def test_complex_functions_at_cuts_and_extremes(backend, name, dtype):
    """NumPy calls the C library, which follows Annex G. On the `numpy` back end, ours is the compiled function."""
    limits, ufunc = np.finfo(dtype), getattr(np, name)
    z = complex_grid(dtype, [0, 3 * limits.smallest_subnormal, 1e-20, 0.3, 1, 2, 89, 710, 1e12, limits.max, np.inf])
    got, want = nk.asnumpy((nk.elementwise(ufunc) if backend == "numpy" else ufunc)(nk.asarray(z))), ufunc(z)
    for ours, theirs in ((got.real, want.real), (got.imag, want.imag)):
        open_sign = np.isnan(want) & np.isinf(theirs)
        ours[open_sign] = np.copysign(ours, theirs)[open_sign]
        zero = (theirs == 0) & np.isfinite(z)
        np.testing.assert_array_equal(np.signbit(ours)[zero], np.signbit(theirs)[zero])
    assert_parts_close(got, want)


@everywhere
def test_complex_expm1_follows_the_standard(backend):
    inf, nan = np.inf, np.nan
    cases = {(inf, 0): (inf, 0), (-inf, inf): (-1, 0), (-inf, nan): (-1, 0), (inf, nan): (inf, nan), (nan, 0): (nan, 0)}
    cases |= {(1e-10, 1e-10): (1e-10, 1e-10), (1, inf): (nan, nan)}
    z, want = (np.array(list(pairs), "f4").view("c8").ravel() for pairs in (cases, cases.values()))
    assert_parts_close(np.expm1(nk.asarray(z)), want)


@everywhere
def test_complex_division_by_each_zero(backend):
    a, b = (grid.ravel() for grid in np.meshgrid(complex_grid("c8", [0, 1]), complex_grid("c8", [0, 2, np.inf])))
    for divide in (np.divide, nk.elementwise(lambda x, y: x / y)):
        assert_same(divide(nk.asarray(a), nk.asarray(b)).view("f4"), (a / b).view("f4"))


@everywhere
def test_the_neighbours_of_every_bfloat16(backend):
    a = np.arange(0, 2**16, 1 if backend == "cuda" else 32, "u2").view(nk.bfloat16)
    for target in np.array([-np.inf, np.inf], nk.bfloat16):
        assert_same(np.nextafter(nk.asarray(a), target), np.nextafter(a, target))


def test_signed_and_unsigned_are_compared_exactly(backend):
    check_edges(np.less, "i8", "u8")
    check_edges(np.greater_equal, "u8", "i8")


@everywhere
@seeded(25)
@given(data=st.data(), shapes=mutually_broadcastable_shapes(num_shapes=2, max_dims=4, min_side=0, max_side=8))
def test_shapes_and_strides(backend, data, shapes):
    (a, x), (b, y) = (data.draw(twins(shape, "f4")) for shape in shapes.input_shapes)
    with guarded(shapes.result_shape, "f4") as out:
        assert np.subtract(x, y, out=out) is out
        assert_same(out, a - b)


@pytest.mark.targets("numpy", gpu=False)
@seeded(500)
@given(
    function=st.sampled_from(BINARY),
    first=st.sampled_from(NUMPY_DTYPES),
    second=st.sampled_from([*NUMPY_DTYPES, True, 3, 2.5, np.float32(0.1), np.int16(3), np.array(2.0)]),
    swap=st.booleans(),
)
def test_promotion(backend, function, first, second, swap):
    rng = np.random.default_rng(0)
    host = [random(rng, 5, first), random(rng, 5, second) if isinstance(second, np.dtype) else second][
        :: -1 if swap else 1
    ]
    device = [nk.asarray(x) if np.ndim(x) else x for x in host]
    try:
        want = function(*host)
    except TypeError:
        with pytest.raises(TypeError, match="was given"):
            function(*device)
    else:
        assert_same(function(*device), want)


@seeded(10)
@given(data=st.data(), kinds=st.tuples(*[st.sampled_from(NUMPY_DTYPES)] * 2), width=st.integers(1, 70))
def test_mixed_dtypes(backend, data, kinds, width):
    (a, x), (b, y) = (data.draw(twins((3, width), dtype)) for dtype in kinds)
    assert_same(x + y, a + b)


@everywhere
def test_bfloat16_stands_where_float16_would(backend, rng):
    a = random(rng, 77, nk.bfloat16)
    x, tenth = nk.asarray(a), np.float32(nk.bfloat16(0.1))
    assert_same(x * 0.1, (a.astype("f4") * tenth).astype(nk.bfloat16))
    assert_same(x * x.astype("f2"), a.astype("f4") * a.astype("f2"))
    assert_same(x > 0, a.astype("f4") > 0)


@everywhere
def test_scalars_are_arguments_of_one_plan(backend):
    a = np.array([1, -2, 3], "f4")
    x = nk.asarray(a)
    x * 1.5
    before = len(op.plans), len(cache._in_memory)
    for value in (0.0, -0.0, 0.1, float("inf")):
        assert_same(x * value, a * value)
    assert (len(op.plans), len(cache._in_memory)) == before
    counts = nk.asarray(np.arange(3, dtype="i4"))
    assert [(counts * one).dtype for one in (1, 1.0, True)] == ["i4", "f8", "i4"]


@everywhere
def test_python_integers_beyond_the_dtype(backend):
    a = np.array([0, 200, 255], "u1")
    x = nk.asarray(a)
    for value in (-1, 200, 300, 2**63, 2**70):
        assert_same(x < value, a < value)
    with pytest.raises(ValueError, match="x2 is 300; expected a number that fits uint8"):
        x + 300
    with pytest.raises(ValueError, match="exponent is -1"):
        x**-1


@everywhere
def test_negative_integer_exponents_on_the_device(backend):
    base = nk.asarray(np.array([2, 1, -1, 0, 5], "i4"))
    for exponent in (nk.asarray(np.array([0, -3, 2, 1, 1], "i4")), np.int32(-3)):
        with pytest.raises(ValueError, match="exponent is -3"):
            nk.asnumpy(base**exponent)
    assert_same(base ** abs(base), np.array([4, 1, -1, 1, 3125], "i4"))


@everywhere
def test_a_power_of_one_half_is_the_root(backend):
    a = np.array([-np.inf, -0.0, 4, np.inf], "f4")
    assert_same(nk.asarray(a) ** 0.5, a**0.5)


@everywhere
def test_in_place(backend, rng):
    a = random(rng, (6, 8), "f4")
    x = alias = nk.asarray(a)
    for array in (a, x):
        for _ in range(2):
            array -= 0.5
            array -= array[::-1]
            array -= np.arange(8, dtype="f4")
            array[1:] -= array[:-1]
            array[:, 2:6] *= 3
    assert x is alias
    assert_same(x, a)


@everywhere
def test_bad_calls_write_nothing(backend):
    x = nk.asarray(np.arange(3, dtype="i4"))
    with pytest.raises(TypeError, match="out has dtype int32"):
        x *= 1.0
    with pytest.raises(ValueError, match=r"x1 has shape \(3,\), x2 has shape \(2,\)"):
        x += np.ones(2, "i4")
    with pytest.raises(TypeError, match="x2 is None"):
        x + None
    assert not (x == None).any() and (x.sum() == None) is False  # noqa: E711
    assert_same(x, np.arange(3, dtype="i4"))


@everywhere
@seeded(8)
@given(data=st.data(), shapes=mutually_broadcastable_shapes(num_shapes=3, max_dims=3, max_side=9))
def test_where(backend, data, shapes):
    pairs = [
        data.draw(twins(shape, dtype)) for shape, dtype in zip(shapes.input_shapes, ("?", "f4", "i2"), strict=True)
    ]
    host, device = zip(*pairs, strict=True)
    assert_same(np.where(*device), np.where(*host))


@everywhere
def test_where_with_scalars_and_host_arrays(backend):
    a = np.array([1, 0, np.nan, 2], "f2")
    got = nk.where(a, a, -np.inf)
    assert isinstance(got, np.ndarray)
    assert_same(got, np.where(a, a, -np.inf))


def test_a_large_transposed_operand_is_repacked(backend, rng, monkeypatch):
    monkeypatch.setattr(plans, "_SMALLEST_REPACKED", 1000)
    a = random(rng, (33, 47), "f4")
    assert nk.explain(np.negative, nk.asarray(a).T).launches == ("copy_transposed", "operator")
    assert_same(-nk.asarray(a).T, -a.T)


@given(divisor=st.integers(1, 2**31 - 1), count=st.integers(0, 2**31 - 1))
@seeded(300)
def test_division_by_multiplying(divisor, count):
    _, multiplier, shift = plans._fast_divmod(divisor)
    assert multiplier < 2**32
    for n in (count, 2**31 - 1, max((2**31 - 1) // divisor * divisor - 1, 0)):
        assert n * multiplier >> shift == n // divisor


def test_wide_positions(backend, rng, monkeypatch):
    monkeypatch.setattr(plans, "_NARROW_BITS", 4)
    a, b = random(rng, (11, 13), "i1"), random(rng, 13, "i1")
    assert nk.explain(UFUNCS[np.add], a, b).config.wide
    assert_same(nk.asarray(a) + b, a + b)


def test_several_vectors_for_each_thread(backend, rng, monkeypatch):
    monkeypatch.setattr(plans, "UNROLL", 2)
    a, b = random(rng, (1531, 3), "f4"), random(rng, (1531, 1), "f4")
    with guarded(a.shape, "f4") as out:
        assert_same(np.subtract(nk.asarray(a), b, out=out), a - b)


@pytest.mark.parametrize("card", [hardware.T4, hardware.H100], ids=lambda card: card.architecture)
def test_vectors_and_no_float64(card):
    x = np.empty((64, 4096), nk.bfloat16)
    (binary,) = compiled(card, UFUNCS[np.multiply], x, x[0])
    assert binary.ptx.count("ld.global.v4") == 2 and "st.global.v4" in binary.ptx
    assert not float64_arithmetic(binary)


def test_lengths_share_a_kernel():
    calls = itertools.product(range(2, 300, 7), (0.5, 2))
    launches = [
        program_of(UFUNCS[np.add], (np.empty(n, "f4"), value), {}, hardware.H100).launches for n, value in calls
    ]
    assert len({launch.source for (launch,) in launches}) == 1


@pytest.mark.gpu
def test_past_32_bits():
    row = np.arange(4099).astype("i1")
    total = nk.zeros((2**20 + 1, 1), "i1") + nk.asarray(row)
    total += 1
    assert_same(total[-1], row + np.int8(1))
    assert_same(total[:, -1], np.full(2**20 + 1, row[-1] + 1, "i1"))
