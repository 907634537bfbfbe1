"""Complex products as real ones."""

import numpy as np
import pytest

import numbakern as nk
from numbakern.base import options
from numbakern.base.hardware import A100, H100, T4
from numbakern.call.explain import program_of
from tests.gemm.dense.test_kernels import bound, operands
from tests.support.checks import assert_close, epsilon, guarded, random, wide
from tests.support.gradients import check_against_numpy

C64, C128 = np.complex64, np.complex128
EXPANSION = "gemm_expand_complex"


@pytest.fixture
def as_real(backend):
    """Forcing a kernel for real numbers lowers even a small product."""
    with nk.options(kernel="mma"):
        yield


def launches(hardware, dtype, m, n, k, batch=()):
    with options.override(hardware=hardware):
        return nk.explain(nk.matmul, np.empty((*batch, m, k), dtype), np.empty((*batch, k, n), dtype)).launches


@pytest.mark.parametrize("hardware", [T4, A100, H100], ids=lambda card: card.architecture)
@pytest.mark.parametrize(("dtype", "real"), [(C64, np.float32), (C128, np.float64)])
def test_a_large_product_is_an_expansion_and_a_real_product(hardware, dtype, real):
    assert launches(hardware, dtype, 3000, 2000, 1000) == (EXPANSION, *launches(hardware, real, 3000, 4000, 2000))


@pytest.mark.parametrize("shape", [(64, 64, 64), (4096, 4, 4096), (1, 4096, 4096), (16, 16, 16, (10000,))])
def test_small_and_thin_products_are_not_expanded(shape):
    assert EXPANSION not in launches(H100, C128, *shape)


def test_short_memory_takes_the_plain_kernel():
    with options.override(frugal=True):
        assert launches(H100, C128, 3000, 2000, 1000) == ("gemm_simt",)


def test_scratch_is_twice_the_smaller_operand():
    tall, small = np.empty((100000, 256), C128), np.empty((256, 128), C128)
    assert program_of(nk.matmul, (tall, small), {}, H100).scratch_bytes == 2 * small.nbytes
    flat, large = np.empty((64, 8192), C128), np.empty((4096, 8192), C128).T
    assert program_of(nk.matmul, (flat, large), {}, H100).scratch_bytes < large.nbytes // 10


@pytest.mark.parametrize("layout", ["kn", "kk", "mn", "mk"])
def test_layouts(as_real, rng, layout):
    for shape, batch in (((37, 21, 19), (2,)), ((9, 70, 45), ())):  # the second expands A, unless B is N-major
        a, b = operands(rng, C128, *shape, layout, batch)
        with guarded((*batch, *shape[:2]), C128) as out:
            assert EXPANSION in nk.explain(nk.matmul, a, b).launches
            nk.matmul(a, b, out=out)
        assert_close(out, wide(a) @ wide(b), bound(C128, 2 * shape[2]))


def test_strided_and_broadcast_arrays(as_real, rng):
    a, b = nk.asarray(random(rng, (2, 40, 38), C128))[:, ::-2, ::2], nk.asarray(random(rng, (19, 42), C128))[:, ::2]
    out = nk.zeros((2, 21, 20), C128).mT
    assert_close(nk.matmul(a, b, out=out), wide(a) @ wide(b), bound(C128, 38))
    assert_close(nk.matmul(b.T, a.mT), wide(b).T @ wide(a).mT, bound(C128, 38))


@pytest.mark.parametrize(("first", "second"), [(np.float64, C128), (C128, np.float64), (C64, np.int32)])
def test_mixed_dtypes(as_real, rng, first, second):
    a, b = random(rng, (37, 19), first), random(rng, (19, 21), second)
    found = nk.matmul(a, b)
    assert found.dtype == C128
    assert_close(found, wide(a) @ wide(b), bound(C128, 38))


@pytest.mark.parametrize(("alpha", "beta", "dtype"), [(1, 1, C128), (1, 1, np.float64), (0.5 - 2j, 3j, C128)])
def test_epilogues(as_real, rng, alpha, beta, dtype):
    a, b, c = random(rng, (37, 19), C128), random(rng, (19, 21), C128), random(rng, (37, 21), dtype)
    assert_close(nk.addmm(c, a, b, alpha=alpha, beta=beta), alpha * a @ b + beta * c, bound(C128, 38))
    if alpha == 1:
        assert_close(nk.linear(a, b.T, c[0], residual=c), a @ b + c[0] + c, bound(C128, 38))


def test_a_symmetric_product(as_real, rng):
    x = nk.asarray(random(rng, (19, 37), C128))
    found = nk.asnumpy(x.T @ x)
    np.testing.assert_array_equal(found, found.T)
    assert_close(found, wide(x).T @ wide(x), bound(C128, 38))


def test_gradients(as_real, rng):
    a, b, c = random(rng, (37, 19), C128), random(rng, (19, 21), C128), random(rng, (37, 21), C128)
    check_against_numpy(nk.addmm, c, a, b, alpha=0.5 - 2j, beta=3j, rms=bound(C128, 74))


def test_infinities_and_nans_are_a_plain_loop_s(as_real, rng):
    a, b = random(rng, (37, 19), C128), random(rng, (19, 21), C128)
    a[1, 2], a[3, 4], a[5, 6], b[7, 8], b[2, 9] = np.inf, complex(1, -np.inf), complex(np.nan, 1), np.inf, 2
    with np.errstate(invalid="ignore"):
        x, y = a[:, :, None], b[None]
        want = (x.real * y.real - x.imag * y.imag).sum(1), (x.real * y.imag + x.imag * y.real).sum(1)
    found = nk.matmul(a, b)
    np.testing.assert_allclose((found.real, found.imag), want, rtol=0, atol=1e-13)


def test_a_small_imaginary_part_keeps_its_digits(as_real, rng):
    """Gauss's three multiplications would lose them."""
    a, b = (rng.random(shape) + 1e-12j * rng.random(shape) for shape in ((37, 19), (19, 21)))
    np.testing.assert_allclose(nk.matmul(a, b).imag, a.real @ b.imag + a.imag @ b.real, rtol=8 * epsilon(C128))


@pytest.mark.parametrize("dtype", [C64, C128])
def test_by_default(backend, rng, dtype):
    a, b = operands(rng, dtype, 200, 99, 131, "kn")
    assert EXPANSION in nk.explain(nk.matmul, a, b).launches
    assert_close(nk.matmul(a, b), wide(a) @ wide(b), bound(dtype, 262))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["kn", "mk"])
@pytest.mark.parametrize("dtype", [C64, C128])
def test_large(rng, dtype, layout):
    a, b = operands(rng, dtype, 1501, 1003, 701, layout)
    assert_close(nk.matmul(a, b), wide(a) @ wide(b), bound(dtype, 1402))
