"""`associative_scan` of small vectors and matrices."""

import itertools

import numpy as np
import pytest
from numba import cuda

import numbakern as nk
from numbakern.base.hardware import H100, T4
from tests.support.checks import assert_close, guarded
from tests.support.compiling import compiled, float64_arithmetic

exhaustive = pytest.mark.exhaustive
pytestmark = pytest.mark.targets("sm_75", "numpy")
on_the_cpu = pytest.mark.targets("numpy", gpu=False)


def looped(combine, x):
    """By Python and NumPy, along the first axis."""
    if isinstance(x, tuple):
        return tuple(map(np.array, zip(*itertools.accumulate(zip(*x, strict=True), combine), strict=True)))
    return np.array(list(itertools.accumulate(x, combine)))


def scaled_product(earlier, later):
    product = earlier[0] @ later[0]
    total = product.sum()
    return product / total, earlier[1] + later[1] + np.log(total)


@pytest.mark.parametrize(("states", "dtype"), [(4, np.float32), pytest.param(3, np.float64, marks=exhaustive)])
def test_the_forward_pass_of_a_hidden_markov_model(backend, rng, states, dtype):
    transition, likelihoods = rng.dirichlet(np.ones(states), states), rng.random((2, 301, states))
    prior, filtered, evidence = rng.dirichlet(np.ones(states)), np.empty_like(likelihoods), np.zeros(2)
    for t in range(301):
        alpha = (filtered[:, t - 1] @ transition if t else prior) * likelihoods[:, t]
        filtered[:, t], evidence = alpha / alpha.sum(1, keepdims=True), evidence + np.log(alpha.sum(1))

    steps = transition * likelihoods[:, :, None]
    steps[:, 0] = prior * likelihoods[:, :1] * np.eye(states)
    with guarded(steps.shape, dtype) as out:
        products, logs = nk.associative_scan(
            scaled_product, (steps.astype(dtype), np.zeros((2, 301), dtype)), axis=1, out=(out, None)
        )
        alpha = nk.asnumpy(products).sum(2)
    assert logs.dtype == dtype
    assert_close(alpha / alpha.sum(2, keepdims=True), filtered, 4 * np.finfo(dtype).eps)
    assert_close(logs[:, -1], evidence, 8 * np.finfo(dtype).eps)


def kalman(earlier, later):
    """Särkkä and García-Fernández's operator for a parallel filter."""
    (A1, b1, C1, eta1, J1), (A2, b2, C2, eta2, J2) = earlier, later
    M = np.eye(len(b1)) + C1 @ J2
    forward, back = np.linalg.solve(M.T, A2.T).T, A1.T @ np.linalg.inv(M.T)
    b, C = forward @ (b1 + C1 @ eta2) + b2, forward @ C1 @ A2.T + C2
    return forward @ A1, b, C, back @ (eta2 - J2 @ b1) + eta1, back @ J2 @ A1 + J1


def tracking(rng, length, size):
    """The elements of a filter for noisy positions, and the means and covariances that a plain filter finds."""
    F, H, eye = np.eye(size) + 0.1 * np.eye(size, k=size // 2), np.eye(size // 2, size), np.eye(size)
    Q, R, ys = 0.05 * eye, 0.3 * np.eye(size // 2), rng.standard_normal((length, size // 2)).cumsum(0)
    mean, P, filtered = np.ones(size), eye, []
    for y in ys:
        mean, P = F @ mean, F @ P @ F.T + Q
        K = P @ H.T @ np.linalg.inv(H @ P @ H.T + R)
        mean, P = mean + K @ (y - H @ mean), (eye - K @ H) @ P
        filtered.append((mean, P))
    S = np.linalg.inv(H @ Q @ H.T + R)
    K, G = Q @ H.T @ S, F.T @ H.T @ S
    A, C, J = (np.tile(x, (length, 1, 1)) for x in ((eye - K @ H) @ F, (eye - K @ H) @ Q, G @ H @ F))
    b, eta = ys @ K.T, ys @ G.T
    A[0], (b[0], C[0]) = 0, filtered[0]
    return (A, b, C, eta, J), list(map(np.array, zip(*filtered, strict=True)))


@pytest.mark.parametrize(("size", "dtype"), [(4, np.float32), pytest.param(2, np.float64, marks=exhaustive)])
def test_a_kalman_filter(backend, rng, size, dtype):
    elements, (means, covariances) = tracking(rng, 150, size)
    found = nk.associative_scan(kalman, tuple(x.astype(dtype) for x in elements), axis=0)
    assert all(x.dtype == dtype for x in found)
    assert_close(found[1], means, 8 * np.finfo(dtype).eps)
    assert_close(found[2], covariances, 8 * np.finfo(dtype).eps)


@exhaustive
@pytest.mark.parametrize("hardware", [H100, T4], ids=lambda card: card.name)
@on_the_cpu
def test_a_kalman_filter_stays_in_float32_registers(backend, rng, hardware):
    elements = tuple(x.astype(np.float32) for x in tracking(rng, 20, 4)[0])
    assert not any(map(float64_arithmetic, compiled(hardware, nk.associative_scan, kalman, elements, 0)))


@pytest.mark.parametrize("dtype", [np.int32, *(pytest.param(x, marks=exhaustive) for x in (bool, np.float16, complex))])
def test_products_in_either_direction_and_with_any_strides(backend, rng, dtype):
    x = np.eye(3, dtype=dtype)[rng.permuted(np.tile(np.arange(3), (37, 1)), axis=1)]
    for length in (0, 1, 7):
        np.testing.assert_array_equal(nk.associative_scan(np.matmul, x[:length], 0), looped(np.matmul, x)[:length])
    found = nk.associative_scan(np.matmul, nk.asarray(x).swapaxes(1, 2), -3, reverse=True)
    np.testing.assert_array_equal(found, looped(np.matmul, x.mT[::-1])[::-1], strict=True)


def restarting_affine(earlier, later):
    (flag, A, b), (restarts, next_A, next_b) = earlier, later
    return later if restarts else (flag, next_A @ A, next_A @ b + next_b)


@pytest.mark.targets("numpy", exhaustive=["sm_75"])
def test_a_flag_a_matrix_and_a_vector_of_mixed_dtypes(backend, rng):
    A = np.eye(4, dtype=np.float32)[rng.permuted(np.tile(np.arange(4), (90, 1)), axis=1)]
    x = rng.random(90) < 0.05, A, rng.integers(-9, 9, (90, 4)).astype(np.float64)
    for found, want in zip(nk.associative_scan(restarting_affine, x, 0), looped(restarting_affine, x), strict=True):
        np.testing.assert_array_equal(found, want, strict=True)


@pytest.mark.targets("numpy", exhaustive=["sm_75"])
def test_an_integer_that_outgrows_its_dtype_is_an_error(backend):
    with pytest.raises(OverflowError):
        nk.associative_scan(lambda a, b: a @ b, np.full((25, 3, 3), 1, np.int32), 0)


@pytest.mark.parametrize("reverse", [False, True])
def test_long_host_arrays_are_scanned_in_blocks(backend, rng, reverse):
    length = 9000 if backend == "numpy" else 900
    x = np.eye(3, dtype=np.int32)[rng.permuted(np.tile(np.arange(3), (length, 1)), axis=1)]
    with nk.options(memory_limit=None if backend == "numpy" else 50_000):
        assert backend == "numpy" or nk.explain(nk.associative_scan, np.matmul, x, 0).blocks > 1
        found = nk.associative_scan(np.matmul, x, 0, reverse=reverse)
    step = -1 if reverse else 1
    np.testing.assert_array_equal(found, looped(np.matmul, x[::step])[::step])


TABLE = np.arange(9.0).reshape(3, 3)


def by_loops(a, b):
    c = cuda.local.array((3, 3), np.float64)
    for i in range(3):
        c[i] = 0 * a[0]
        for j in range(3):
            for k in range(3):
                c[i, j] += a[i, k] * b[k][j]
    return c


def powers(a, b):
    power = earlier = np.eye(3)
    for _ in range(3):
        earlier, power = power, power @ a
    return earlier + power if a[0, 0] > b[0, 0] else b.T


@on_the_cpu
@pytest.mark.parametrize(
    "combine",
    [
        lambda a, b: (a[:, :, None] + b[None]).max(axis=1),
        lambda a, b: np.log(np.sum(np.exp(a[..., None] + b), axis=1)) - np.logaddexp(a, b).min(),
        lambda a, b: a.dot(b) / (a @ b).sum(1, keepdims=True) + a.mean(0) * np.trace(b),
        lambda a, b: np.where(a > b, -a, abs(b) ** 2) + np.outer(a[0], b[:, -1]) + np.diag(np.diag(b.mT)),
        lambda a, b: np.linalg.solve(a, b) + np.linalg.inv(b) * np.linalg.det(a) + np.linalg.solve(b, a[1]),
        lambda a, b: np.einsum("ij,kj->ik", a, b) * np.linalg.norm(a) + np.linalg.norm(b, axis=1, keepdims=True),
        lambda a, b: TABLE.T @ a @ TABLE + np.tril(b) + np.ones(a.shape) + np.zeros_like(a) + TABLE @ TABLE,
        lambda a, b: np.stack((a[0], b[1], np.concatenate((a[2, :1], b[0, 1:])))).reshape(9)[::-1].reshape(3, -1),
        lambda a, b: np.array(((a[0, 0], 1, 2), (3, b[1, 1], 4), (5, 6, a.size))) * (a > 0).any() + sum(b),
        lambda a, b: (a + 1j * b).conj().T.imag @ np.clip(a, -1, 1).astype(a.dtype),
        powers,
    ],
)
def test_the_functions_of_small_arrays_are_numpys(backend, rng, combine):
    for x in rng.standard_normal((4, 2, 3, 3)):
        np.testing.assert_allclose(nk.associative_scan(combine, x, 0), looped(combine, x), rtol=1e-11)


@on_the_cpu
def test_elements_may_be_indexed_in_loops(backend, rng):
    x = rng.standard_normal((5, 3, 3))
    np.testing.assert_allclose(nk.associative_scan(by_loops, x, 0), looped(np.matmul, x), rtol=1e-11)


@on_the_cpu
def test_a_zero_pivot_is_swapped_away_and_a_singular_matrix_has_no_determinant(backend):
    x = np.array([[[0.0, 2], [4, 0]], [[0, 1], [0, 3]]])
    found = nk.associative_scan(lambda a, b: np.linalg.inv(a) + np.linalg.det(b), x, 0)
    assert found[1].tolist() == [[0, 0.25], [0.5, 0]]


@pytest.mark.targets("numpy", exhaustive=["sm_75"])
def test_a_parallel_loop_can_store_a_matrix(backend):
    def body(i, y):
        y[i] = TABLE @ TABLE.T + i * np.eye(3)

    nk.parallel_for(2, body, y := np.zeros((2, 3, 3)))
    np.testing.assert_array_equal(y, [TABLE @ TABLE.T, TABLE @ TABLE.T + np.eye(3)])


def in_place(a, b):
    c = a @ b
    c /= c.sum()
    return c


@on_the_cpu
@pytest.mark.parametrize(
    ("combine", "shape", "axis", "message"),
    [
        (np.matmul, (5, 2, 2), -1, "give the `axis` before their own"),
        (np.matmul, (5, 100, 2, 2), 0, "expected 1 to 256 elements in all, with any batch before `axis`"),
        (np.matmul, (5, 2, 3), 0, "mismatch in its core dimension"),
        (lambda a, b: a @ b[0], (5, 2, 2), 0, r"returns an item of shape \(2,\); expected \(2, 2\)"),
        (lambda a, b: a.T if a > b else b, (5, 2, 2), 0, "neither true nor false"),
        (lambda a, b: np.linalg.eigh(a @ b)[1], (5, 2, 2), 0, "eigh is not available"),
        (in_place, (5, 2, 2), 0, "expected a new one, as in `a = a [+] b`"),
    ],
)
def test_what_does_not_compile(backend, combine, shape, axis, message):
    with pytest.raises(nk.CompileError, match=message):
        nk.associative_scan(combine, np.ones(shape), axis)
