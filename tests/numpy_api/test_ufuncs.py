"""The keywords and methods of ufuncs, and the elementwise functions that are no ufuncs, against NumPy."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, mutually_broadcastable_shapes

import numbakern as nk
from numbakern.arrays.operators import UFUNCS
from tests.support.strategies import assert_same, seeded, twins

everywhere, on_host = pytest.mark.targets("numpy", "sm_90"), pytest.mark.targets("numpy", gpu=False)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "error::numbakern.LendingWarning")

DTYPES = st.sampled_from(["?", "i1", "u1", "i4", "i8", "u8", "f2", "f4", "f8", "c8"])
A = np.array([[-2.5, 0, 1.125], [np.nan, np.inf, -np.inf]], "f4")
Z = np.array([1.25 + 2j, -1, complex(np.inf, 0.125), complex(0.5, np.nan)], "c8")
N = np.array([[3, -15, 25], [7, 12, -128]], "i1")


def agree(call, pairs, same=assert_same):
    """`call` gives the same for `Array`s as for NumPy's, or the same kind of error."""
    host, device = zip(*pairs, strict=True)
    try:
        want = call(*host)
    except (TypeError, ValueError, OverflowError) as error:
        with pytest.raises(TypeError if isinstance(error, TypeError) else (ValueError, OverflowError)):
            call(*device)
        return
    got = call(*device)
    for ours, theirs in zip(got, want, strict=True) if isinstance(want, tuple) else [(got, want)]:
        assert isinstance(ours, bool if isinstance(theirs, bool) else nk.Array)
        same(ours, theirs)


def assert_close(got, want):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    np.testing.assert_allclose(nk.asnumpy(got), want, rtol=8 * np.finfo(np.result_type(want, "e")).eps, atol=1e-6)


def pair(array):
    return array.copy(), nk.asarray(array)


@on_host
@seeded(400)
@given(data=st.data(), ufunc=st.sampled_from([each for each in UFUNCS if each not in (np.reciprocal, np.nextafter)]))
def test_dtypes_and_errors_are_numpys(backend, data, ufunc):
    pairs = [data.draw(twins((2, 3), data.draw(DTYPES))) for _ in range(ufunc.nin)]
    if ufunc.nin == 2 and data.draw(st.booleans()):
        pairs[data.draw(st.integers(0, 1))] = (data.draw(st.sampled_from([True, 3, -3, 300, 1.5, 2j])),) * 2
    agree(ufunc, pairs, assert_close)


@on_host
@seeded(500)
@given(
    data=st.data(),
    ufunc=st.sampled_from([np.add, np.divide, np.less, np.maximum, np.power, np.logical_or]),
    shapes=mutually_broadcastable_shapes(num_shapes=3, max_dims=2, min_side=0, max_side=3),
    dtype=st.none() | DTYPES,
    casting=st.sampled_from(["same_kind", "same_kind", "safe", "unsafe", "no"]),
    has_out=st.booleans(),
    masked=st.booleans(),
)
def test_keywords(backend, data, ufunc, shapes, dtype, casting, has_out, masked):
    rng = np.random.default_rng(0)
    pairs = [pair(rng.integers(1, 4, shape).astype(data.draw(DTYPES))) for shape in shapes.input_shapes[:2]]
    pairs += [data.draw(twins(shapes.input_shapes[2], "?")), pair(np.zeros(shapes.result_shape, data.draw(DTYPES)))]

    def call(x, y, mask, out):
        keywords = {"out": out, "where": mask if masked else True} if has_out else {}
        result = ufunc(x, y, dtype=dtype, casting=casting, **keywords)
        assert result is out or not has_out
        return result

    agree(call, pairs, assert_close)


@everywhere
@pytest.mark.parametrize(
    "call",
    [
        lambda x, n: np.divide(n, x, out=np.full_like(x, 7), where=x != 0),
        lambda x, n: np.negative(n[::-1], out=n, where=[True, False, True]),
        lambda x, n: np.power(n, n, out=np.zeros_like(n), where=n >= 0),
        lambda x, n: np.multiply(n, n, dtype="i4"),
        lambda x, n: np.add(1, 2, out=x),
        lambda x, n: np.multiply(n, 0.5, out=n, casting="unsafe"),
        lambda x, n: np.divmod(n, 7, out=(None, x)),
        lambda x, n: divmod(100, n),
        lambda x, n: np.subtract.outer(x, n[0]),
        lambda x, n: np.add.reduce(n),
        lambda x, n: np.fmax.reduce(x, 1, keepdims=True),
        lambda x, n: np.add.accumulate(n, 1),
        lambda x, n: np.maximum.accumulate(x),
        lambda x, n: np.logical_and.accumulate(x, 1),
        lambda x, n: np.clip(x, -1, [0, 1, 2]),
        lambda x, n: n.clip(-1000, 10),
        lambda x, n: np.clip(n, min=5, out=n),
        lambda x, n: np.clip(n, 5, 2),
        lambda x, n: x.round(2),
        lambda x, n: np.around(n, -1),
        lambda x, n: np.isclose(x, x + 1e-6, equal_nan=True),
        lambda x, n: np.allclose(x, x),
        lambda x, n: np.array_equal(x, x, equal_nan=True),
        lambda x, n: np.nan_to_num(x, neginf=-9),
        lambda x, n: (np.nan_to_num(x[1], copy=False, nan=3), x),
    ],
)
def test_kernels(backend, call):
    agree(call, [pair(A), pair(N)])


@on_host
@pytest.mark.parametrize("array", [A, Z, N, A.astype("f2"), A > 0, A[:0], A[0, 2, ...], Z[0, ...]], ids=repr)
@pytest.mark.parametrize(
    "call",
    [
        *(np.real, np.imag, np.angle, np.isreal, np.iscomplex, np.iscomplexobj, np.isposinf, np.isneginf, np.round),
        *(np.nan_to_num, np.real_if_close, np.fix),
        lambda x: np.sinc(x * np.float32(1)),  # NumPy 2.2 gives NaN for a float16 zero
        lambda x: x.conj(),
        lambda x: np.angle(x, True),
        lambda x: np.round(x, 1),
        lambda x: x.round(-1),
        lambda x: np.clip(x, 0, 1),
        lambda x: np.clip(x, None, 0.5),
        lambda x: np.clip(x, 0),
        lambda x: np.isclose(x, 1, atol=0.2),
        lambda x: np.isclose(3, x, rtol=[[0.1], [10]]),
        lambda x: (np.array_equal(x, x), np.array_equal(x, x[None]), np.array_equal(x, "text"), np.array_equiv(x, [x])),
    ],
)
def test_functions(backend, array, call):
    agree(call, [pair(array)], lambda got, want: (assert_same if isinstance(want, bool) else assert_close)(got, want))


@on_host
@seeded(300)
@given(
    data=st.data(),
    name=st.sampled_from("add multiply maximum logical_or logical_xor bitwise_and fmin hypot logaddexp gcd".split()),  # noqa: SIM905
    shape=array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=5),
    dtype=st.sampled_from(["?", "i4", "f8"]),
    keepdims=st.booleans(),
)
def test_reduce(backend, data, name, shape, dtype, keepdims):
    axis = data.draw(st.sampled_from([0, -1, None, tuple(range(len(shape)))[::2]]))
    if dtype != "f8" and name in ("hypot", "logaddexp"):
        dtype = "f8"
    pairs = [data.draw(twins(shape, dtype))]

    def reduce(x):
        return getattr(np, name).reduce(x, axis, keepdims=keepdims)

    agree(reduce, pairs, assert_close)
    # Inside `capture`, the `numpy` back end takes the steps that the GPU does.
    agree(lambda x: nk.capture(reduce, x)(x) if isinstance(x, nk.Array) else reduce(x), pairs, assert_close)


@everywhere
def test_the_parts_of_complex_numbers_are_views(backend):
    def write(z):
        z.real[::2] = 7
        z[::-1].imag *= 2
        np.imag(z)[1] = z.real[1]
        z[3:].real = [5]
        return z

    agree(write, [pair(Z)])
    x = nk.asarray(A)
    assert x.real is x
    with pytest.raises(ValueError, match="read-only"):
        x.imag[...] = 1
    with pytest.raises(TypeError, match="no imaginary part"):
        x.imag = 1


@on_host
def test_a_bad_out_is_found_before_any_write(backend):
    x, first = nk.asarray(A), nk.zeros(A.shape, "f4")
    with pytest.raises(TypeError, match="out has dtype int8"):
        np.divmod(x, 2, out=(first, nk.asarray(N)))
    with pytest.raises(TypeError, match="where has dtype float32"):
        np.add(x, 1, out=first, where=x)
    assert not first.any()


@everywhere
def test_in_a_graph(backend):
    def step(x):
        return np.divide(1, x.clip(-1, 1), out=np.zeros_like(x), where=x != 0).round(2)

    assert_same(nk.capture(step, A * 0)(A), step(A))


@on_host
@pytest.mark.parametrize(
    ("call", "arrays"),
    [
        (lambda x, n: np.add(x, n), 2),
        (lambda x, n: np.add(x, x, out=x), 0),
        (lambda x, n: np.clip(x, 0, 1, out=x), 0),
        (lambda x, n: np.divide(1, x, out=x, where=x != 0), 0.25),
        (lambda x, n: n > -3, 0.25),
        (lambda x, n: np.where(n, x, n), 2),
        (lambda x, n: np.isclose(x, n), 0.25),
    ],
)
def test_the_numpy_back_end_makes_no_temporaries(backend, call, arrays):
    """`arrays` is the size of the result, in units of x."""
    x, n = nk.zeros(2**22, "f4"), nk.zeros(2**22, "i4")
    call(x[:9], n[:9])
    tracemalloc.start()
    try:
        call(x, n)
        assert tracemalloc.get_traced_memory()[1] < (arrays + 0.2) * x.nbytes
    finally:
        tracemalloc.stop()
