"""What the products mean, on every kind of back end."""

import numpy as np
import pytest

import numbakern as nk
from tests.support.checks import assert_close, random, wide

BF16, F16, F32, F64 = nk.bfloat16, np.float16, np.float32, np.float64
pytestmark = pytest.mark.targets("numpy", "sm_90")


def test_by_hand(backend):
    a, b = np.array([[1, 2], [3, 4]], F32), np.array([[5, 6], [7, 8]], F32)
    assert nk.matmul(a, b).tolist() == [[19, 22], [43, 50]]
    assert nk.addmm(a, a, b, alpha=2, beta=-1).tolist() == [[37, 42], [83, 96]]
    assert nk.linear(a, b, np.array([-20, 0], F32), activation="relu", residual=a).tolist() == [[1, 25], [22, 57]]


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((7,), (7,)),
        ((7,), (7, 5)),
        ((5, 7), (7,)),
        ((7,), (3, 7, 5)),
        ((3, 5, 7), (7,)),
        ((3, 5, 7), (7, 4)),
        ((5, 7), (3, 7, 4)),
        ((2, 1, 5, 7), (3, 7, 4)),
        ((0, 5, 7), (7, 4)),
        ((5, 0), (0, 4)),
        ((2, 0, 7), (2, 7, 4)),
        ((0,), (0,)),
    ],
)
def test_shapes_follow_numpy(backend, rng, a_shape, b_shape):
    a, b = random(rng, a_shape, F32), random(rng, b_shape, F32)
    got = nk.matmul(a, b)
    assert type(got) is type(a @ b) and got.dtype == F32
    assert_close(got, wide(a) @ wide(b), 4e-7)


@pytest.mark.targets("numpy")
@pytest.mark.parametrize(
    ("a", "b", "result"),
    [
        (BF16, BF16, BF16),
        (BF16, F16, F32),
        (BF16, F64, F64),
        (BF16, np.int8, BF16),
        (F16, np.int32, F64),
        (np.int8, np.int8, np.int32),
        (np.int8, np.uint8, np.int16),
        (np.complex64, F64, np.complex128),
    ],
)
def test_promotion(backend, a, b, result):
    got = nk.matmul(np.full((2, 3), 100, a), np.ones((3, 2), b))
    assert got.dtype == result and (wide(got) == 300).all()


def test_only_the_main_operands_set_the_dtype(backend):
    x = np.ones((2, 8), F16)
    got = nk.linear(x, x, np.ones(2), residual=np.ones((2, 2), F32))
    assert got.dtype == F16 and (got == 10).all()


def test_lists_and_mixed_dtypes(backend):
    assert nk.matmul([[1, 2]], np.array([[0.5], [0.25]], F32)).tolist() == [[1.0]]


LAYOUTS = {
    "every other row": lambda x: x[::2],
    "reversed": lambda x: x[::-1, ::-1][:24],
    "transposed": lambda x: x[:24].T,
    "off by one element": lambda x: x.reshape(-1)[1 : 1 + 24 * 24].reshape(24, 24),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_strides_as_input_and_out(backend, rng, layout):
    base = random(rng, (48, 24), F16)
    for place in (np.array, nk.asarray):
        x, whole = layout(place(base)), place(np.zeros_like(base))
        nk.matmul(x, x, out=layout(whole))
        after = nk.asnumpy(whole).copy()
        assert_close(layout(after), wide(layout(base)) @ wide(layout(base)), 5e-4)
        layout(after)[...] = 0
        assert not after.any()


def test_broadcast_big_endian_and_read_only_inputs(backend, rng):
    a, b = np.broadcast_to(random(rng, 24, F16), (24, 24)), random(rng, (24, 24), F16).astype(">f2")
    assert_close(nk.matmul(a, b, out=np.empty((24, 24), ">f4")), wide(a) @ wide(b), 5e-4)


def test_out_may_overlap_an_input(backend):
    for a in (np.ones((257, 257), F16), nk.full((257, 257), 1, F16)):
        assert nk.matmul(a, a, out=a) is a
        assert (wide(a) == 257).all()


def test_addmm_into_c_is_applied_once(backend):
    c, a = nk.full((5, 5), 1, F32), nk.full((5, 5), 1, F32)
    nk.addmm(c, a, a, out=c)
    assert (wide(c) == 6).all()


def test_beta_of_zero_ignores_nans(backend):
    ones = np.ones((5, 5), F32)
    assert (nk.addmm(ones * np.nan, ones, ones, beta=0) == 5).all()


def test_complex_scales(backend, rng):
    c, a, b = (random(rng, (5, 5), np.complex128) for _ in range(3))
    assert_close(nk.addmm(c, a, b, alpha=1j, beta=2 - 1j), 1j * a @ b + (2 - 1j) * c, 1e-15)


def test_empty_k_still_runs_the_epilogue(backend):
    got = nk.linear(np.ones((2, 0), F32), np.ones((3, 0), F32), np.array([-1, 0, 1], F32), activation="relu")
    assert got.tolist() == [[0, 0, 1]] * 2


def test_float32_keeps_its_precision(backend):
    assert (nk.matmul(np.full((32, 32), 1 + 2**-12, F32), np.eye(32, dtype=F32)) == 1.000244140625).all()


def test_long_half_sums_do_not_overflow(backend):
    a = np.full((24, 24), 200, F16)
    a[:, 12:] = -200
    assert not nk.matmul(a, np.full((24, 24), 200, F16)).any()


def test_a_captured_constant_is_never_stale(backend):
    def scaled_by(factor):
        return lambda x: x * factor

    ones = np.ones((2, 2), F32)
    assert [nk.linear(ones, ones, activation=scaled_by(factor))[0, 0] for factor in (2, 3, 2)] == [4, 6, 4]


def test_the_operator_stays_on_the_device(backend):
    result = nk.full((5, 5), 1, F32) @ np.ones((5, 5), F32)
    assert isinstance(result, nk.Array) and (wide(result) == 5).all()


ONES = np.ones((4, 4), F32)
READ_ONLY = np.broadcast_to(F32(0), (4, 4))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda out: nk.matmul(ONES, ONES[:3], out=out), ValueError, r"b has shape \(3, 4\); expected .* 4"),
        (lambda out: nk.matmul(np.ones((2, 4, 4)), np.ones((3, 4, 4)), out=out), ValueError, "batch axes"),
        (lambda out: nk.matmul(ONES, 2.0, out=out), ValueError, "b is a scalar"),
        (lambda out: nk.matmul(ONES, None, out=out), TypeError, "b is None; expected an array"),
        (lambda out: nk.matmul(ONES.astype(str), ONES, out=out), TypeError, "a has dtype <U"),
        (lambda out: nk.matmul([[1], [1, 2]], ONES, out=out), ValueError, "a cannot be read as an array"),
        (lambda out: nk.matmul(np.ma.array(ONES), ONES, out=out), TypeError, "a is a masked array"),
        (lambda out: nk.matmul(ONES, ONES, precision="medium", out=out), ValueError, "precision is 'medium'"),
        (lambda out: nk.matmul(ONES, ONES, out_dtype=int, out=out), TypeError, "out_dtype is int64"),
        (lambda out: nk.matmul(ONES, ONES, out=out[:3]), ValueError, r"out has shape \(3, 4\); expected \(4, 4\)"),
        (lambda out: nk.matmul(ONES, ONES, out=out.view(np.int32)), TypeError, "out has dtype int32"),
        (lambda out: nk.matmul(ONES, ONES, out=READ_ONLY), ValueError, "out is read-only"),
        (lambda out: nk.matmul(ONES, ONES, out=ONES.tolist()), TypeError, "out is list"),
        (lambda out: nk.matmul(ONES, ONES, out=out, stream="0"), TypeError, "stream is '0'"),
        (lambda out: nk.addmm(ONES[:3], ONES, ONES, out=out), ValueError, r"c has shape \(3, 4\)"),
        (lambda out: nk.addmm(ONES, ONES, ONES, alpha=1j, out=out), TypeError, "alpha is 1j"),
        (lambda out: nk.addmm(ONES, ONES, ONES, beta="1", out=out), TypeError, "beta is '1'"),
        (lambda out: nk.linear(ONES, ONES[:, :3], out=out), ValueError, r"weight has shape \(4, 3\)"),
        (lambda out: nk.linear(ONES, ONES, ONES[0, :3], out=out), ValueError, r"bias has shape \(3,\)"),
        (lambda out: nk.linear(ONES, ONES, activation="swish", out=out), ValueError, "activation is 'swish'"),
        (lambda out: nk.linear(ONES, ONES, activation=lambda x, y: x, out=out), TypeError, "activation takes 2"),
        (lambda out: nk.linear([[1]], [[1]], activation="relu", out=out), TypeError, "expects real floats"),
    ],
)
def test_bad_arguments_write_nothing(backend, call, error, message):
    for out in (np.full((4, 4), 7, F32), nk.full((4, 4), 7, F32)):
        with pytest.raises(error, match=message):
            call(out)
        assert (wide(out) == 7).all()


@pytest.mark.targets("sm_90")
def test_python_that_cannot_be_compiled_is_pointed_at(backend):
    def spelled(x):
        return sorted({x: x})

    with pytest.raises(nk.CompileError, match=r"test_semantics\.py.*\n *return sorted") as caught:
        nk.linear(ONES, ONES, activation=spelled)
    assert len(str(caught.value).splitlines()) <= 5
