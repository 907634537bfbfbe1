"""A user's function means what it does in Python, in every op that takes one and on every back end."""

import cmath
import enum
import math
import operator
from typing import Any, NamedTuple

import numpy as np
import pytest
from numba import cuda, float32

import numbakern as nk
from tests.support.strategies import assert_same

pytestmark = pytest.mark.targets("numpy", "sm_90")
NAN = math.nan


def array(dtype, *values):
    return np.array(values, dtype)


def xorshift(x):
    x ^= x << np.uint32(13)
    x ^= x >> np.uint32(17)
    x ^= x << np.uint32(5)
    return x


def test_floats_and_bools(backend):
    @nk.elementwise
    def results(x):
        steps = (x > 0) + (x > 1) + (x > 2)
        return steps, max(x, 0.0), max(0.0, x), np.minimum(0, x), np.round(x), x - math.floor(x), x * 0.1 + x

    x = array("f4", 2.5, NAN, -1.5, 1e30, 0.3)
    want = [array("i8", 3, 0, 0, 3, 1), np.maximum(x, 0), np.fmax(x, 0), np.minimum(0, x), np.round(x)]
    for got, each in zip(results(x), [*want, x - np.floor(x), x * 0.1 + x], strict=True):
        assert_same(got, each)


def test_narrow_integers(backend):
    @nk.elementwise
    def results(r, g):
        return r * 65536 + g, np.int64(r) * 1000, (r + g) // 2, abs(r - g), r + np.uint8(200), 1.0 * 2 ** (g - r)

    r, g = array("u1", 1, 255, 3), array("u1", 0, 254, 9)
    wide = r.astype("i8")
    want = (
        wide * 65536 + g,
        wide * 1000,
        array("u1", 0, 254, 6),
        array("u1", 1, 1, 6),
        r + 200,
        array("f8", 0.5, 0.5, 64),
    )
    for got, each in zip(results(r, g), want, strict=True):
        assert_same(got, each)


def test_hashes_have_the_right_bits(backend):
    def mix(x):
        for _ in range(3):
            x = ((x ^ x >> 30) * 0xBF58476D1CE4E5B9 + 1) % 2**64
        return x

    x = array("u4", 1, 2463534242, 2**32 - 1)
    assert_same(nk.elementwise(xorshift)(x), xorshift(x.copy()))
    assert_same(nk.elementwise(mix)(array("u8", 5, 2**64 - 1)), array("u8", mix(5), mix(2**64 - 1)))


def test_a_numpy_scalar_argument_keeps_its_type(backend):
    x = array("u4", 1, 2**32 - 1)
    assert_same(nk.elementwise(lambda x, count: x << count >> count)(x, np.uint32(13)), x << 13 >> 13)


@pytest.mark.targets("numpy", exhaustive=["sm_90"])
def test_a_scan_of_a_library_function_keeps_its_dtype(backend):
    assert_same(nk.associative_scan(np.gcd, array("i4", -(2**31), 24, 18)), array("i4", -(2**31), 8, 2))


def test_ufuncs_as_the_function(backend):
    x = array("i1", 100, 100, -7)
    assert_same(nk.elementwise(np.add)(x, x), x + x)
    assert_same(nk.associative_scan(np.add, x), np.add.accumulate(x, dtype="i1"))


def test_what_python_raises_is_raised(backend):
    def body(i, case, x, y):
        n = x[i]
        if case == 0:
            y[i] = 2**-n
        elif case == 1:
            y[i] = n // (n - 1)
        elif case == 2:
            y[i] = n + 127
        elif case == 3:
            y[i] = (n << 62) * 4 > 0
        elif case == 4:
            y[i + n] = 0
        elif case == 5:
            y[i] = x[-2 - i]
        elif case == 6:
            y[i] = int((n - 1.0) / (n - 1.0))
        elif case == 7:
            y[i] = 1 << -n
        elif case == 8:
            for j in range(n - 1):
                last = j
            y[i] = last
        else:
            y[i] = x[-1] + 126

    errors = [ValueError, ZeroDivisionError, OverflowError, OverflowError, IndexError, IndexError, ValueError]
    x, y = array("i4", 1), array("i1", 0)
    for case, error in enumerate([*errors, ValueError, UnboundLocalError]):
        with pytest.raises(error, match=r"line \d+ of your function|index (1|-2); expected one within the length 1"):
            nk.parallel_for(1, body, case, x, y)
    nk.parallel_for(1, body, 9, x, y)
    assert y[0] == 127


def test_a_result_that_does_not_fit(backend):
    x = array("u1", 100, 200)
    with pytest.raises(OverflowError, match="wider dtype"):
        nk.elementwise(operator.add)(x, x)
    assert_same(nk.elementwise(operator.add, dtype="i2")(x, x), array("i2", 200, 400))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: np.median(x), "median is not available"),
        (lambda x: x << 1, "no `lshift` of float and int"),
        (lambda x: ~(x > 0), "expected `not x`"),
        (lambda x: [x][0], "Lists"),
        (lambda x: sum(x for _ in range(2)), "Generators"),
        (lambda x: x + cuda.threadIdx.x, "only in an @nk.kernel"),
        (lambda x: (x, x) if x else x, "expected one type"),
        (lambda x: math.sqrt(x, x), "sqrt takes 1"),
        (lambda x: math.sqrt(x * 1j), "complex"),
        (lambda x: (lambda f: f(f, x))(lambda f, n: f(f, n - 1) if n > 0 else 0), "Recursion"),
    ],
)
def test_refusals(backend, function, message):
    with pytest.raises(nk.CompileError, match=message):
        nk.elementwise(function)([1.0])


@pytest.mark.targets("numpy", exhaustive=["sm_90"])
def test_libraries(backend):
    names = "exp expm1 log log1p log2 log10 sqrt cbrt sin cos tan tanh arctan arcsinh rint floor sign square sinc exp2"
    of_reals = (*(getattr(np, name) for name in names.split()), math.gamma, math.lgamma, math.erf, math.degrees)
    names = "sqrt exp log log10 sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh"
    of_complex = (*(getattr(cmath, name) for name in names.split()), lambda z: z**z, lambda z: 2 / z**3)

    def apply(functions, value, out):
        if len(functions):
            out[0] = functions[0](value)
            apply(functions[1:], value, out[1:])

    def body(i, x, z, y, w):
        apply(of_reals, x[i], y[i])
        apply(of_complex, z[i], w[i])

    x, z = array("f8", 0.3, 2.5, 7), array("c16", 0.3 - 2j, -1.5 + 0.1j, -3 - 0.5j)
    y, w = np.zeros((3, len(of_reals))), np.zeros((3, len(of_complex)), "c16")
    nk.parallel_for(3, body, x, z, y, w)
    np.testing.assert_allclose(y, [[f(value) for f in of_reals] for value in x], rtol=1e-14)
    np.testing.assert_allclose(w, [[f(value) for f in of_complex] for value in z.tolist()], rtol=1e-14)


class Mode(enum.IntEnum):
    FIRST = 1


class Point(NamedTuple):
    x: Any
    y: Any = 2

    @property
    def total(self):
        return self.x + self.y


def test_statements(backend):
    def scaled(value, *more, by=3):
        return value * by + len(more)

    def body(i, x, y):
        previous, total = None, 0
        for j, (a, b) in enumerate(zip(x[i, 1:], reversed(x[i]), strict=False)):
            if previous is not None and j in (1, 2):
                total += a * b - previous
            previous = a

        def plus(value):
            return value + total

        first, _, _, last = x[i]
        y[i, :] = Mode.FIRST.value
        y[i, 1:3] = plus(first), scaled(last, 0, by=Mode.FIRST + 1)
        y[i, 3] = Point(first).total + x[i, ::-2].sum() + max(x[i]) + x.T[2, i]
        y[i, 4:] = x[i, :2]

    x, got, want = np.arange(12).reshape(3, 4) ** 2, np.zeros((3, 6), "i8"), np.zeros((3, 6), "i8")
    nk.parallel_for(3, body, x, got)
    for i in range(3):
        body(i, x, want)
    assert_same(got, want)


@pytest.mark.targets("numpy", gpu=False)
def test_every_float16_is_read_and_rounded(backend):
    def body(i, x, wide, y):
        wide[i], y[i] = x[i], x[i] * 1.0005

    x = np.arange(2**16, dtype="u2").view("f2")
    wide, y = np.empty(x.size, "f4"), np.empty_like(x)
    nk.parallel_for(x.size, body, x, wide, y)
    assert_same(wide, x.astype("f4"))
    with np.errstate(all="ignore"):
        assert_same(y, (wide * 1.0005).astype("f2"))


def test_a_scan_widens_to_what_combine_returns(backend):
    assert_same(nk.associative_scan(lambda a, b: a + b + 0.5, array("i4", 1, 2, 3)), array("f8", 1, 3.5, 7))


def test_a_scan_of_integers_is_exact_or_raises(backend):
    def lcm(a, b):  # it divides by zero on padding
        return a * b // math.gcd(a, b)

    assert_same(nk.associative_scan(lcm, array("i1", 2, 3, 4, 5, 8)), array("i1", 2, 6, 12, 60, 120))
    with pytest.raises(OverflowError):
        nk.associative_scan(lcm, array("i1", 2, 3, 4, 5, 7))


@pytest.mark.targets("numpy", exhaustive=["sm_90"])
@pytest.mark.parametrize(("shape", "axis"), [((70_001,), 0), ((2500, 3), 0), ((3, 2500), 1)])
def test_a_long_scan_whose_stretches_overflow(backend, shape, axis):
    signs = np.array([-1, 1, 1, -1])[np.indices(shape)[axis] % 4]
    x = (100 * signs).astype("i1")
    assert_same(nk.associative_scan(operator.add, x, axis), np.cumsum(x, axis, "i1"))


def test_score_mod(backend):
    def bias(score, batch, head, q_index, k_index):
        return score + 2 ** -(head + 1) * (k_index - q_index) + ((k_index > 0) + (k_index > 1))

    q, v = np.zeros((1, 2, 4, 16), "f4"), np.tile(np.eye(4, 16, dtype="f4"), (1, 2, 1, 1))
    weights = np.exp([[[bias(0, 0, h, i, j) for j in range(4)] for i in range(4)] for h in range(2)])
    got = nk.scaled_dot_product_attention(q, q, v, score_mod=bias)[0, ..., :4]
    np.testing.assert_allclose(got, weights / weights.sum(-1, keepdims=True), rtol=1e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("kernel", "queries"), [("stream", 1), ("decode", 1), ("wgmma", 70), ("mma", 70), ("tiled", 70)]
)
def test_score_mod_sees_only_indices_that_exist(backend, rng, kernel, queries):
    table = rng.standard_normal((2, 6, 75, 75)).astype("f4")
    q, k = (rng.standard_normal((2, heads, count, 64)).astype("f2") for heads, count in ((6, queries), (2, 75)))
    with nk.options(kernel=kernel):
        got = nk.scaled_dot_product_attention(q, k, k, score_mod=lambda s, b, h, i, j: s + table[b, h, i, j])
    with nk.options(backend="numpy"):
        want = nk.scaled_dot_product_attention(q, k, k, mask=table[:, :, -queries:])
    np.testing.assert_allclose(got, want, atol=5e-3)


@pytest.mark.targets("sm_90")
def test_a_whole_kernel(backend):
    @nk.kernel
    @cuda.jit
    def kernel(x, y, total):
        tile, i = cuda.shared.array((2, 16), float32), cuda.grid(1)
        tile[i // 16, i % 16] = max(x[i], 0.0)
        cuda.syncthreads()
        y[i] = cuda.shfl_xor_sync(0xFFFFFFFF, tile[i // 16][cuda.laneid % 16], 1) + ((i > 0) + (i > 1))
        cuda.atomic.add(total, 0, cuda.popc(cuda.ballot_sync(0xFFFFFFFF, i < 3)) + cuda.libdevice.fabsf(float32(-1)))

    x, y, total = np.tile(array("f4", NAN, -1), 16), np.zeros(32, "f4"), np.zeros(1, "f4")
    kernel[1, 32](x, y, total)
    assert_same(y, np.maximum(x[::-1], 0) + np.minimum(np.arange(32), 2).astype("f4"))
    assert total[0] == 128
    with pytest.raises(IndexError, match="index 31; expected one within the length 31"):
        kernel[1, 32](x, y[:31], total)
