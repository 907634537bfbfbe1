"""`cdist` and `kernel_sum` against SciPy. Each kernel is forced in turn, and the `numpy` back end ignores that."""

import math
import tracemalloc

import numpy as np
import pytest
from scipy.spatial import distance

import numbakern as nk
from numbakern.base import options
from numbakern.base.hardware import A100, H100, T4
from numbakern.call.explain import program_of
from numbakern.gemm.pairwise.plans import Config
from tests.support.checks import epsilon, guarded, random, skip_unless_hopper, wide
from tests.support.compiling import compiled

F32, F64 = np.float32, np.float64
METRICS = ("euclidean", "sqeuclidean", "cosine", "dot")
everywhere = pytest.mark.targets("numpy", "sm_90")
on_the_host = pytest.mark.targets("numpy", gpu=False)


def rare(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def forced(backend, kernel):
    if kernel != "simt" and backend != "numpy":
        skip_unless_hopper()
    return nk.options(kernel=kernel)


def brute_force(x, y, metric):
    """SciPy's cosine cancels for near neighbours, so that metric is taken from the distance of unit vectors."""
    x, y = wide(x), wide(y)
    with np.errstate(all="ignore"):
        if metric == "cosine":
            x, y = (each / np.linalg.norm(each, axis=1, keepdims=True) for each in (x, y))
            return distance.cdist(x, y, "sqeuclidean") / 2
        return np.einsum("id,jd->ij", x, y) if metric == "dot" else distance.cdist(x, y, metric)


def assert_distances(got, x, y, metric):
    """Each one is right to a few roundings of itself, beyond the error of a float64 sum of products."""
    got, want = nk.asnumpy(got), brute_force(x, y, metric)
    with np.errstate(all="ignore"):
        rounded, error = want.astype(got.dtype), np.abs(got - want)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    roundings, floor = (8, np.finfo(F32).tiny * epsilon(F32) * x.shape[1]) if got.dtype == F32 else (32, 0)
    if metric == "cosine":  # the unit vectors are themselves rounded
        floor = 32 * epsilon(F64) * np.sqrt(want[finite])
    if metric == "dot":
        floor += 32 * epsilon(F64) * brute_force(np.abs(wide(x)), np.abs(wide(y)), metric)[finite]
    assert (error[finite] <= roundings * epsilon(got.dtype) * np.abs(want[finite]) + floor).all()


def points(rng, kind, m, n, d, dtype=F32):
    x, y = rng.standard_normal((m, d)), rng.standard_normal((n, d))
    if kind == "far":
        x, y = x + 1e4, y + 1e4
    elif kind == "clusters":
        centres = 1e3 * rng.standard_normal((3, d))
        x, y = x + centres[rng.integers(3, size=m)], y + centres[rng.integers(3, size=n)]
    elif kind == "duplicates":
        y[: m // 2], y[-m // 2 :] = x[: m // 2], x[-m // 2 :] * (1 + 1e-5 * y[-m // 2 :])
    elif kind == "orthogonal":
        x[:, d // 2 :], y[:, d // 2 :] = np.resize(x[:, : d // 2].T, (d - d // 2, m)).T, 0
        y[:, d // 2 : d // 2 * 2] = -y[:, : d // 2] * (1 + 10.0 ** rng.integers(-8, 0, (n, 1)))
    elif kind in ("huge", "tiny"):
        x, y = (each * (1e30 if kind == "huge" else 1e-30) for each in (x, y))
    elif kind == "wide":
        x, y = (each * 10.0 ** rng.integers(-38, 18, each.shape) for each in (x, y))
    elif kind == "special":
        x[1], x[2, 0], x[3, -1], x[4, 0] = 0, np.inf, np.nan, 3.4e38
        y[0, 0], y[1], y[n // 2, 0], y[-1, -1] = np.inf, 0, -np.inf, np.nan
    return x.astype(dtype), y.astype(dtype)


KINDS = ("normal", "far", "clusters", "duplicates", "orthogonal", "huge", "tiny", "wide", "special")


def gaussian(squared, scale):
    return math.exp(scale * squared)


def assert_sums(got, terms, weights):
    weights = np.ones(terms.shape[1]) if weights is None else wide(weights)
    assert got.shape == (len(terms), *weights.shape[1:])
    assert (np.abs(wide(got) - terms @ weights) <= 8 * epsilon(got.dtype) * (terms @ np.abs(weights))).all()


# Distances


@everywhere
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("kernel", "d", "metric"),
    [
        *(("simt", 3, "euclidean"), ("wgmma", 37, "euclidean"), ("wgmma", 20, "cosine"), ("simt", 20, "dot")),
        *(rare("simt", d, metric) for d in (2, 37) for metric in METRICS),
        *(("dmma", 3, "euclidean"), rare("dmma", 2, "sqeuclidean")),
        rare("wgmma", 20, "sqeuclidean"),
    ],
)
def test_distances_are_exact_on_hard_data(backend, rng, kernel, d, metric, kind):
    x, y = points(rng, kind, 19, 70, d)
    with forced(backend, kernel), guarded((19, 70), F32) as out:
        assert_distances(nk.cdist(x, y, metric, out=out), x, y, metric)


@everywhere
def test_lifted_distances_that_float32_holds_are_exact(backend, rng):
    sides = rng.integers(1, 800, 40)
    x, y = (np.outer(sides, direction).astype(F32) for direction in ([3, 0, 0], [0, 0, 4]))
    with forced(backend, "dmma"):
        np.testing.assert_array_equal(np.diagonal(nk.cdist(x, y)), 5 * sides)


@pytest.mark.targets("sm_75", gpu=False)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [F32, rare(F64)])
def test_products_are_exact_on_a_card_whose_float64_is_slow(backend, rng, kind, dtype):
    x, y = points(rng, kind, 19, 70, 37, dtype)
    assert_distances(nk.cdist(x, y, "dot"), x, y, "dot")


@pytest.mark.targets("numpy", "sm_90", "sm_75")
@pytest.mark.parametrize("dtype", [F32, rare(nk.bfloat16), rare(F64)])
def test_a_product_whose_large_terms_cancel(backend, dtype):
    x, y = np.array([[1e8, 1, -1e8], [3, 2.0**-30, -3]]).astype(dtype), np.ones((2, 3), dtype)
    np.testing.assert_array_equal(nk.cdist(x, y, "dot"), [[1, 1], [2.0**-30] * 2])
    np.testing.assert_array_equal(nk.kernel_sum(lambda product: product, x, y, metric="dot"), [2, 2.0**-29])


@everywhere
@pytest.mark.parametrize(("m", "n", "d"), [(130, 257, 1), (1, 700, 64), (5, 384, 96), (3, 260, 128), (2, 130, 170)])
def test_wgmma_on_ragged_shapes_and_with_x_kept_or_reloaded(backend, rng, m, n, d):
    x, y = points(rng, "normal", m, n, d)
    with forced(backend, "wgmma"), guarded((m, n), F32) as out, options.override(config=Config(least_tiles=4)):
        assert_distances(nk.cdist(x, y, out=out), x, y, "euclidean")


@everywhere
@pytest.mark.parametrize("n", [136, 137])
@pytest.mark.parametrize("dtype", [F32, rare(F64)])
def test_simt_stores_rows_that_start_on_sectors_and_rows_that_do_not(backend, rng, n, dtype):
    x, y = points(rng, "normal", 150, n, 3, dtype)
    with guarded((150, n), dtype) as out:
        assert_distances(nk.cdist(x, y, out=out), x, y, "euclidean")


@pytest.mark.targets("numpy", exhaustive=["sm_90"])
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("kind", ["normal", "far", "clusters", "duplicates", "special"])
def test_float64(backend, rng, metric, kind):
    x, y = points(rng, kind, 19, 70, 9, F64)
    assert_distances(nk.cdist(x, y, metric), x, y, metric)


@on_the_host
@pytest.mark.parametrize("metric", METRICS[:3])
@pytest.mark.parametrize("d", [2, 5, 40])
def test_the_definition_is_scipys_over_several_blocks(backend, rng, metric, d):
    x, y = points(rng, "clusters", 300, 2100, d, F64)
    np.testing.assert_allclose(nk.cdist(x, y, metric), distance.cdist(x, y, metric), rtol=1e-14, atol=1e-14)


@pytest.mark.targets("numpy", exhaustive=["sm_90"])
@pytest.mark.parametrize(
    ("first", "second", "result"),
    [("f2", "f2", F32), (nk.bfloat16, "f2", F32), ("u1", "u1", F64), ("?", "i8", F64), ("f4", "i1", F64)],
)
def test_dtypes(backend, rng, first, second, result):
    x, y = random(rng, (9, 6), first), random(rng, (11, 6), second)
    got = nk.cdist(x, y)
    assert got.dtype == result
    assert_distances(got, x, y, "euclidean")


@pytest.mark.targets("numpy", exhaustive=["sm_90"])
@pytest.mark.parametrize("metric", METRICS)
def test_points_with_no_coordinates(backend, metric):
    got = nk.cdist(np.empty((2, 0), F32), np.empty((3, 0), F32), metric)
    np.testing.assert_array_equal(got, np.full((2, 3), np.nan if metric == "cosine" else 0))


# Kernel sums


@everywhere
@pytest.mark.parametrize(
    ("kernel", "d", "columns", "dtype"),
    [
        *(("simt", 3, None, F32), ("simt", 6, (3,), F32), ("simt", 6, (35,), F64), ("wgmma", 24, (), F32)),
        *(("dmma", 3, None, F32), rare("dmma", 3, (3,), F32)),
        *(rare("wgmma", 24, columns, F32) for columns in (None, (3,), (9,), (35,))),
    ],
)
@pytest.mark.parametrize(("m", "n"), [(37, 150), (2, 1100)])
def test_gaussian_sums(backend, rng, kernel, d, columns, dtype, m, n):
    x, y = points(rng, "far", m, n, d, dtype)
    weights = None if columns is None else random(rng, (n, *columns), dtype)
    with forced(backend, kernel), guarded((m, *(columns or ())), dtype) as out:
        nk.kernel_sum(gaussian, x, y, weights, args=(-0.5 / d,), out=out)
        assert_sums(out, np.exp(wide(dtype(-0.5 / d)) * brute_force(x, y, "sqeuclidean")), weights)


@pytest.mark.targets("sm_75", gpu=False)
def test_many_weights_on_a_card_with_no_float64_tensor_cores(backend, rng):
    (x, y), weights = points(rng, "normal", 5, 50, 2), random(rng, (50, 9), F32)
    got = nk.kernel_sum(gaussian, x, y, weights, args=(-0.25,))
    assert_sums(got, np.exp(-0.25 * brute_force(x, y, "sqeuclidean")), weights)


@everywhere
def test_a_long_sum_of_equal_terms_does_not_drift(backend):
    x, y = np.zeros((1, 3), F32), np.ones((20_000 if "emulator" in backend else 3_000_000, 3), F32)
    with options.override(kernel="simt", config=Config(least_tiles=len(y))):
        term, total = (nk.kernel_sum(gaussian, x, some, args=(-0.7,))[0] for some in (y[:1], y))
    assert abs(total / (F64(term) * len(y)) - 1) <= 8 * epsilon(F32)


@everywhere
def test_args_of_each_kind_and_faults_only_for_real_pairs(backend):
    """The padding of a tile must not reach `f`: here a distance of 0 would divide by zero."""

    def share(squared, total, factor, halve, offset):
        return total // int(squared) * factor / (2 if halve else 1) + offset

    x, y = np.array([[0], [1]], F32), np.array([[2], [3], [4]], F32)
    got = nk.kernel_sum(share, x, y, args=(144, 0.5, True, np.uint8(3)))
    np.testing.assert_array_equal(got, [(36 + 16 + 9) / 4 + 9, (144 + 36 + 16) / 4 + 9])
    with pytest.raises(ZeroDivisionError, match="of your function divides an integer by zero"):
        nk.kernel_sum(share, x, x, args=(144, 0.5, True, np.uint8(3)))


@everywhere
def test_an_infinite_term_in_the_last_tile_stays_infinite(backend):
    x = np.arange(9, dtype=F32).reshape(3, 3)
    np.testing.assert_array_equal(nk.kernel_sum(gaussian, x, x, args=(1.0,))[[0, 2]], np.inf)


@everywhere
def test_empty_sets(backend):
    some, none = np.ones((4, 3), F32), np.ones((0, 3), F32)
    assert nk.cdist(some, none).shape == (4, 0) and nk.cdist(none, some).shape == (0, 4)
    np.testing.assert_array_equal(nk.kernel_sum(gaussian, some, none, np.ones((0, 2)), args=(1.0,)), np.zeros((4, 2)))
    assert nk.kernel_sum(gaussian, none, some, args=(1.0,)).shape == (0,)
    assert nk.kernel_sum(gaussian, some, some, np.ones((4, 0)), args=(1.0,)).shape == (4, 0)


@everywhere
def test_a_graph_replays_a_sum(backend, rng):
    x, y = points(rng, "normal", 5, 40, 3)
    graph = nk.capture(lambda x, y: nk.kernel_sum(gaussian, x, y, args=(-0.25,)), nk.asarray(x), nk.asarray(y))
    assert_sums(graph(nk.asarray(2 * x), nk.asarray(y)), np.exp(-0.25 * brute_force(2 * x, y, "sqeuclidean")), None)


@everywhere
def test_host_arrays_stream_through_a_memory_limit(backend, rng):
    (x, y), weights = points(rng, "normal", 3, 3000, 3), random(rng, (3000,), F32)
    with nk.options(memory_limit=40_000):
        assert backend == "numpy" or nk.explain(nk.kernel_sum, gaussian, x, y, weights, args=(-0.25,)).blocks > 1
        sums, distances = nk.kernel_sum(gaussian, x, y, weights, args=(-0.25,)), nk.cdist(x, y)
    assert sums.dtype == F32
    assert_sums(sums, np.exp(-0.25 * brute_force(x, y, "sqeuclidean")), weights)
    assert_distances(distances, x, y, "euclidean")


@on_the_host
def test_no_matrix_of_all_pairs_is_made(backend, rng):
    x = random(rng, (4000, 3), F32)
    nk.kernel_sum(gaussian, x[:200], x[:2000], args=(-1.0,))
    tracemalloc.start()
    nk.kernel_sum(gaussian, x, x, args=(-1.0,))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 << 20
    for kernel, d, times in (("simt", 3, 6), ("wgmma", 128, 6), ("dmma", 3, 11)):
        large = np.broadcast_to(F32(0), (10**6, d))
        with nk.options(kernel=kernel):
            scratch = program_of(nk.kernel_sum, (gaussian, large, large), {"args": (1.0,)}, H100).scratch_bytes
        assert scratch < times * large.nbytes


POINTS = np.ones((4, 3))


@pytest.mark.targets("numpy", "sm_90", gpu=False)
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"y": np.ones((4, 2))}, ValueError, r"y has shape \(4, 2\); expected \(N, 3\)"),
        ({"x": np.ones(3)}, ValueError, r"x has shape \(3,\); expected \(M, D\)"),
        ({"x": POINTS * 1j}, TypeError, "x has dtype complex128"),
        ({"metric": "cityblock"}, ValueError, "metric is 'cityblock'; expected one of"),
        ({"weights": np.ones(5)}, ValueError, r"weights has shape \(5,\); expected \(4,\) or \(4, E\)"),
        ({"weights": np.ones((4, 1, 1))}, ValueError, "weights has shape"),
        ({"weights": np.ones(4) * 1j}, TypeError, "weights has dtype complex128"),
        ({"args": 1.0}, TypeError, "args is 1.0; expected a tuple"),
        ({"args": ()}, TypeError, "f takes 2 arguments; expected a function of 1"),
        ({"args": (np.ones(2),)}, TypeError, r"args\[0\] is array.*expected a real number"),
        ({"args": (2**70,)}, ValueError, r"args\[0\] is .*expected a number that fits int64"),
        ({"f": "gaussian"}, TypeError, "f is 'gaussian'; expected a Python function"),
        ({"f": lambda d, s: (d, s)}, TypeError, "f returns a tuple"),
        ({"f": lambda d, s: d * 1j}, TypeError, "f returns a complex number"),
    ],
)
def test_bad_arguments_are_named(backend, changes, error, message):
    with pytest.raises(error, match=message):
        nk.kernel_sum(**{"f": gaussian, "x": POINTS, "y": POINTS, "args": (1.0,)} | changes)


# Plans and compiled code


@pytest.mark.parametrize(
    ("card", "d", "dtype", "kernel"),
    [(H100, 128, F32, "wgmma"), (H100, 3, F32, "simt"), (H100, 128, F64, "simt"), (A100, 128, F32, "simt")],
)
def test_dispatch(card, d, dtype, kernel):
    x = np.empty((4096, d), dtype)
    assert program_of(nk.cdist, (x, x), {}, card).choices[0].kernel.name == kernel


def test_few_queries_split_n_and_new_args_compile_nothing():
    def launches(scale):
        x, y = np.empty((4, 3), F32), np.empty((10**6, 3), F32)
        return program_of(nk.kernel_sum, (gaussian, x, y), {"args": (scale,)}, H100).launches

    assert launches(1.0)[2].geometry.grid[0] > 4 * H100.multiprocessors
    assert [launch.source for launch in launches(1.0)] == [launch.source for launch in launches(2.0)]


@pytest.mark.parametrize(("card", "d", "word"), [(H100, 128, "wgmma.mma_async"), rare(T4, 128, "fma.rn.f32")])
def test_the_kernels_fit_and_do_not_spill(card, d, word):
    x = np.empty((4096, d), F32)
    assert any(word in binary.ptx for binary in compiled(card, nk.kernel_sum, gaussian, x, x, x[:, 0], args=(1.0,)))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["normal", "clusters", "duplicates"])
@pytest.mark.parametrize("d", [3, 16, 128, 300])
def test_large_sets_and_the_same_bits_every_run(rng, kind, d):
    (x, y), weights = points(rng, kind, 1500, 3001, d), random(rng, (3001,), F32)
    assert_distances(nk.cdist(x, y), x, y, "euclidean")
    assert_distances(nk.cdist(x, y, "dot"), x, y, "dot")
    first, *others = (nk.kernel_sum(gaussian, x, y, weights, args=(-0.5 / d,)) for _ in range(3))
    assert_sums(first, np.exp(wide(F32(-0.5 / d)) * brute_force(x, y, "sqeuclidean")), weights)
    assert all(other.tobytes() == first.tobytes() for other in others)


@on_the_host
@pytest.mark.parametrize("kind", KINDS[:4])
def test_cosines_to_a_few_points_are_as_exact_as_to_many(backend, rng, kind):
    x, y = points(rng, kind, 40, 70, 5, F64)
    assert_distances(nk.cdist(x, y, "cosine"), x, y, "cosine")
    for scale in (1, 2.0**-600, 2.0**600):
        assert_distances(nk.cdist(scale * x[:3], y, "cosine"), x[:3], y, "cosine")


@pytest.mark.targets("numpy", gpu=False)
@pytest.mark.parametrize("d", [1, 3, 8])
def test_cosines_of_short_points(backend, rng, d):
    x, y = rng.standard_normal((2, d)), rng.standard_normal((50, d))
    for many in y, np.concatenate([y, 4 * x]), np.concatenate([y, -x]):
        for scale in 1, 2.0**-600, 2.0**600:
            assert_distances(nk.cdist(x, scale * many, "cosine"), x, many, "cosine")
            assert_distances(nk.cdist(many, scale * x, "cosine"), many, x, "cosine")
    assert not nk.cdist(x, np.concatenate([y, 4 * x]), "cosine")[:, -2:].diagonal().any()
    y[7] = 0
    np.testing.assert_array_equal(np.isnan(nk.cdist(x, y, "cosine")), [np.arange(50) == 7] * 2)
