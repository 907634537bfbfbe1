import tracemalloc

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.neighbors import NearestNeighbors

import numbakern as nk
from numbakern.base.hardware import H100, KNOWN, T4
from numbakern.call import copies
from numbakern.call.explain import program_of
from numbakern.call.plan import plans
from numbakern.gemm.pairwise import nearest_plans
from tests.support.checks import guarded
from tests.support.compiling import compiled

METRICS = ["euclidean", "sqeuclidean", "cosine", "dot"]
exhaustive = pytest.mark.exhaustive


def brute_force(x, y, metric):
    """The matrix in float64, with the sign that puts the best first."""
    x, y = x.astype(np.float64), y.astype(np.float64)
    with np.errstate(all="ignore"):
        return -np.array([(y * row).sum(1) for row in x]) if metric == "dot" else cdist(x, y, metric)


def check(x, y, k, metric="euclidean", corpus=None, *, close_calls=False, **arguments):
    """With `close_calls`, points may change places if float64's own rounding decides between them."""
    distances, indices = map(nk.asnumpy, nk.nearest(x, y if corpus is None else corpus, k, metric=metric, **arguments))
    matrix = brute_force(x, y, metric)
    best = np.argsort(matrix, 1, kind="stable")[:, :k]
    sizes = {"dot": -brute_force(abs(x), abs(y), "dot"), "cosine": np.ones_like(matrix)}.get(metric, matrix)
    want, found, sizes = (np.take_along_axis(*pair, 1) for pair in ((matrix, best), (matrix, indices), (sizes, best)))
    errors = np.nan_to_num((x.shape[1] + 4) * 2.0**-52 * sizes, posinf=0)
    if close_calls or metric == "cosine":  # SciPy's cosine cancels, and so cannot order points that are nearly parallel
        assert np.isclose(found, want, 0, errors, equal_nan=True).all() and all(len(set(row)) == k for row in indices)
    else:
        np.testing.assert_array_equal(indices, best)
    with np.errstate(over="ignore"):
        want = (-want if metric == "dot" else want).astype(distances.dtype)
    assert np.isclose(np.float64(distances), want, np.finfo(want.dtype).eps, errors, equal_nan=True).all()
    return distances, indices


def check_hard(kind, rng, shape, dtype, k, metric):
    close_calls = kind in ("all magnitudes", "outliers") or (dtype == np.float64 and kind.startswith(("far", "near-")))
    check(*hard(kind, rng, *shape, dtype), k, metric, close_calls=close_calls)


def normal(rng, m, n, d, dtype=np.float32):
    return rng.normal(size=(m, d)).astype(dtype), rng.normal(size=(n, d)).astype(dtype)


def hard(kind, rng, m, n, d, dtype):
    x, y = normal(rng, m, n, d, np.float64)
    eps, large = float(np.finfo(dtype).eps), float(np.finfo(dtype).max) ** 0.4
    if kind == "duplicates":
        y = y[rng.integers(5, size=n)]
        x[::2] = y[: len(x[::2])]
    elif kind == "near-duplicates":
        x, y = (y[0] * (1 + 4 * eps * points) for points in (x, y))
    elif kind == "ties":
        x, y = np.sign(x), np.sign(y)
    elif kind == "far from the origin":
        x, y = x + 0.02 / eps, y + 0.02 / eps
    elif kind == "far clusters":
        centres = 0.02 / eps * rng.normal(size=(3, d))
        x, y = (points + centres[rng.integers(3, size=len(points))] for points in (x, y))
    elif kind in ("huge", "tiny"):
        x, y = (points * (large if kind == "huge" else 1 / large) ** (2 if eps > 1e-10 else 1) for points in (x, y))
    elif kind == "all magnitudes":
        x, y = (points * large ** rng.uniform(-1, 1, (len(points), 1)) for points in (x, y))
    elif kind == "outliers":
        x[1], y[[2, 9]] = large * y[2], large * y[[2, 9]]
    elif kind == "zeros":
        x[1], y[::3] = 0, 0
    elif kind == "not finite":
        x[1, 0], x[2, 1], y[3, 0], y[4, 1], y[5, 2] = np.nan, np.inf, np.nan, np.inf, -np.inf
    elif kind == "mostly NaN":
        y[2:-1, 0] = np.nan
    elif kind == "nearer and nearer":
        y = y[np.argsort(-cdist(x[:1], y)[0])]
    return x.astype(dtype), y.astype(dtype)


HARD = [
    "duplicates",
    "near-duplicates",
    "ties",
    "far from the origin",
    "far clusters",
    "huge",
    "tiny",
    "all magnitudes",
    "outliers",
    "zeros",
    "not finite",
    "mostly NaN",
    "nearer and nearer",
]


@pytest.fixture
def on_host():
    with nk.options(backend="numpy"):
        yield


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("kind", HARD)
def test_the_definition(on_host, rng, kind, metric):
    for dtype, k, d in ((np.float16, 1, 3), (np.float32, 7, 40), (np.float64, 1100, 5)):
        check_hard(kind, rng, (140, 1300, d), dtype, k, metric)


def test_it_agrees_with_scikit_learn(backend, rng):
    x, y = normal(rng, 40, 300, 8)
    distances, indices = NearestNeighbors(n_neighbors=4, algorithm="brute").fit(np.float64(y)).kneighbors(np.float64(x))
    found = nk.nearest(x, y, 4)
    np.testing.assert_array_equal(found.indices, indices)
    np.testing.assert_allclose(found.distances, distances, rtol=1.2e-7)


@pytest.mark.parametrize(
    ("kernel", "dtype", "metric", "k"),
    [
        ("wgmma", np.float16, "euclidean", 1),
        ("wgmma", np.float32, "euclidean", 3),
        ("mma", np.float32, "dot", 3),
        ("simt", np.float32, "sqeuclidean", 3),
        pytest.param("mma", np.float32, "cosine", 1, marks=exhaustive),
        pytest.param("wgmma", np.float32, "sqeuclidean", 1, marks=exhaustive),
        pytest.param("wgmma", np.float16, "dot", 3, marks=exhaustive),
        pytest.param("wgmma", np.float16, "cosine", 3, marks=exhaustive),
        pytest.param("mma", np.float64, "euclidean", 3, marks=exhaustive),
        pytest.param("wgmma", np.float64, "cosine", 3, marks=exhaustive),
        pytest.param("wgmma", np.float64, "dot", 1, marks=exhaustive),
    ],
)
def test_hard_data(backend, rng, kernel, dtype, metric, k):
    with nk.options(kernel=kernel):
        for kind in HARD:
            check_hard(kind, rng, (100, 3000, 16) if backend == "cuda" else (6, 140, 16), dtype, k, metric)


@pytest.mark.parametrize(
    ("kernel", "m", "n", "d", "k"),
    [
        ("wgmma", 200, 300, 72, 1),
        ("wgmma", 5, 1100, 136, 6),
        ("mma", 37, 400, 40, 5),
        ("simt", 70, 130, 8, 1),
        ("simt", 2, 2500, 8, 20),
        ("simt", 3, 40, 16, 40),
        ("simt", 35, 300, 8, 300),
        pytest.param("simt", 70, 130, 3, 2, marks=exhaustive),
        pytest.param("wgmma", 900, 260, 128, 1, marks=exhaustive),
        pytest.param("wgmma", 130, 300, 1032, 2, marks=exhaustive),
        pytest.param("wgmma", 70, 600, 64, 128, marks=exhaustive),
        pytest.param("wgmma", 3, 20, 24, 20, marks=exhaustive),
        pytest.param("mma", 140, 300, 21, 1, marks=exhaustive),
        pytest.param("mma", 20, 400, 24, 256, marks=exhaustive),
    ],
)
def test_ragged_shapes(backend, rng, kernel, m, n, d, k):
    with nk.options(kernel=kernel), guarded((m, k), np.float32) as distances, guarded((m, k), np.int64) as indices:
        check(*normal(rng, m, n, d), k, out=(distances, indices))


@pytest.fixture
def rows_in_doubt(monkeypatch):
    """A call then stops after the product, and gives the number of rows that that left in doubt."""

    def report(cascade, product):
        product()
        copies.copy(cascade.program, cascade.operands.indices[0, :1], cascade.counters[:1])

    monkeypatch.setattr(nearest_plans._Cascade, "record", report)
    plans.clear()
    yield lambda *given, **settings: nk.nearest(*given, **settings).indices[0, 0]
    plans.clear()


@pytest.mark.parametrize(
    ("kernel", "dtype", "metric", "k"),
    [
        ("wgmma", np.float16, "euclidean", 1),
        ("wgmma", np.float32, "euclidean", 3),
        ("mma", np.float32, "dot", 3),
        pytest.param("mma", np.float32, "cosine", 1, marks=exhaustive),
    ],
)
def test_the_product_proves_ordinary_rows(backend, rng, rows_in_doubt, kernel, dtype, metric, k):
    x, y = normal(rng, 40, 300, 16, dtype)
    moved = dtype == np.float32 and metric == "euclidean"
    with nk.options(kernel=kernel):
        assert rows_in_doubt(x, y, k, metric=metric) <= 1
        assert rows_in_doubt(x, y[:1].repeat(300, 0), k, metric=metric) == 40
        if moved:  # the frame takes care of an offset, a scale and an outlier
            y[7] = 1e9
            assert rows_in_doubt(1e-20 * (x + 1000), 1e-20 * (y + 1000), k) <= 1


def test_an_infinity_in_float16_hides_no_other_point(backend, rng):
    x, y = normal(rng, 6, 140, 16, np.float16)
    y[2:8:2, 0], y[3:8:2], x[:, 0] = np.inf, x[:3], 1
    with nk.options(kernel="wgmma"):
        check(x, y, 3)


def test_the_rounding_that_misleads_most(backend, rng):
    """Every coordinate lies beside a midpoint of float16, so that the errors of a point all have one sign."""
    sides = rng.choice([-1, 1], size=(140, 1)) * 2.0**-20
    y = np.float32(1 + 2.0**-11 + sides + 2.0**-10 * rng.integers(2, size=(140, 16)))
    for kernel, metric in (("wgmma", "euclidean"), ("mma", "dot")):
        with nk.options(kernel=kernel):
            check(y[:6] + np.float32(2.0**-12), np.concatenate([y, np.zeros((150, 16), np.float32)]), 3, metric)


@pytest.mark.parametrize(
    ("format", "d", "metric", "kernel"),
    [
        ("int4", 72, "euclidean", "mma"),
        pytest.param("int8", 21, "cosine", "mma", marks=exhaustive),
        pytest.param("nvfp4", 64, "dot", "mma", marks=exhaustive),
        pytest.param("binary", 64, "euclidean", "mma", marks=exhaustive),
        pytest.param("q4_1", 64, "euclidean", "mma", marks=exhaustive),
        pytest.param("fp8_e4m3", 5, "sqeuclidean", "simt", marks=exhaustive),
    ],
)
def test_a_quantized_corpus(backend, rng, format, d, metric, kernel):
    x, y = normal(rng, 9, 150, d)
    with nk.options(backend="numpy"):
        corpus = nk.quantize(y, format)
        y = nk.dequantize(corpus)
        x[0] = y[5]
        check(x, y, 4, metric, corpus)
    with nk.options(kernel=kernel):
        check(x, y, 4, metric, corpus)


def test_a_quantized_corpus_is_not_copied(on_host):
    corpus = nk.quantize(np.ones((1 << 16, 256), np.float32), "int4")
    program = program_of(nk.nearest, (np.empty((64, 256), np.float32), corpus, 10), {}, H100)
    assert program.choices[0].kernel.name == "mma" and program.scratch_bytes < 2 * (1 << 24)


@pytest.mark.parametrize(
    ("x_dtype", "y_dtype", "result"),
    [
        (nk.bfloat16, nk.bfloat16, np.float32),
        (np.float32, np.float16, np.float32),
        (np.uint8, np.uint8, np.float64),
        (np.int64, np.float32, np.float64),
        (np.bool_, np.bool_, np.float64),
    ],
)
@pytest.mark.parametrize("kernel", [None, pytest.param("wgmma", marks=exhaustive)])
def test_dtypes_and_strides(request, rng, x_dtype, y_dtype, result, kernel):
    x, y = (np.floor(np.abs(3 * points)) for points in normal(rng, 24, 150, 24))
    x, y = x.astype(x_dtype).T[::-2], y.astype(y_dtype)
    backend = "numpy" if kernel is None else "emulator:sm_90"
    with nk.options(backend=backend, kernel=kernel):
        assert check(x, y, 3)[0].dtype == result


def test_equal_points_are_at_exactly_zero(on_host, rng):
    y = np.float32(rng.normal(size=(50, 33)) + 1e4)
    for metric in METRICS[:3]:
        distances, indices = nk.nearest(y, np.concatenate([y, y]), 2, metric=metric)
        assert not distances.any() and (indices == np.arange(50)[:, None] + [0, 50]).all()


@exhaustive
def test_multiples_of_a_point_tie_under_the_cosine(backend):
    y = np.arange(1, 41)[::-1, None] * np.array([[3.0, -7, 11]])
    y *= 2.0 ** np.arange(-1000, 1000, 50)[:, None]
    distances, indices = nk.nearest(y[:3], y, 5, metric="cosine")
    assert not distances.any() and (indices == np.arange(5)).all()


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(("k", "format"), [(1, None), (5, "int4"), (700, None)])
def test_a_host_corpus_streams(on_host, rng, metric, k, format):
    x, y = hard("not finite", rng, 3, 3000, 128, np.float32)
    y[2000:] = y[:1000]
    corpus = format and nk.quantize(y, format)
    with nk.options(memory_limit=400_000 if format is None else 100_000):
        check(x, nk.dequantize(corpus) if format else y, k, metric, corpus)


def test_the_kernels_stream(backend, rng):
    x, y = normal(rng, 3, 2400, 16)
    y[1200:] = y[:1200]
    with nk.options(memory_limit=150_000):
        assert nk.explain(nk.nearest, x, y, 3).blocks > 1
        check(x, y, 3)


@exhaustive
@pytest.mark.parametrize("metric", METRICS)
def test_a_large_k_on_hard_data(backend, rng, metric):
    for kind in ("ties", "not finite", "zeros"):
        check(*hard(kind, rng, 3, 700, 8, np.float32), 600, metric)


@pytest.mark.parametrize(("m", "n", "d", "k"), [(0, 5, 8, 2), (3, 0, 8, 0), (3, 5, 8, 0), (3, 5, 0, 2)])
def test_empty_sets(backend, m, n, d, k):
    x, y = np.ones((m, d), np.float32), np.ones((n, d), np.float32)
    for name in (backend, "numpy"):
        with nk.options(backend=name):
            distances, indices = nk.nearest(x, y, k)
        assert distances.shape == indices.shape == (m, k) and not distances.any() and (indices == np.arange(k)).all()


@pytest.mark.parametrize(
    ("y", "settings", "error", "message"),
    [
        (np.ones((4, 3)), {"k": 5}, ValueError, "k is 5; expected 0 to 4"),
        (np.ones((0, 3)), {}, ValueError, "k is 1; expected 0 to 0"),
        (np.ones((4, 3)), {"k": -1}, ValueError, "k is -1"),
        (np.ones((4, 3)), {"k": 1.5}, TypeError, "k is"),
        (np.ones((4, 2)), {}, ValueError, r"y has shape \(4, 2\); expected \(N, 3\)"),
        (np.ones(3), {}, ValueError, "y has shape"),
        (np.ones((4, 3), complex), {}, TypeError, "y has dtype complex128"),
        (None, {}, TypeError, "y is None"),
        (np.ones((4, 3)), {"metric": "manhattan"}, ValueError, "metric is 'manhattan'"),
    ],
)
def test_bad_arguments(on_host, y, settings, error, message):
    with pytest.raises(error, match=message):
        nk.nearest(np.ones((2, 3)), y, **settings)


@pytest.mark.parametrize("k", [1, 10, 128, 1000])
@pytest.mark.parametrize("hardware", [T4, H100], ids=lambda card: card.name)
def test_scratch_does_not_grow_with_the_pairs(hardware, k):
    x = np.empty((200_000, 64), np.float32)
    assert program_of(nk.nearest, (x, x, k), {}, hardware).scratch_bytes < 2 * x.nbytes + 128 * len(x) * k


def test_the_definition_holds_no_matrix(on_host, rng):
    x, y = normal(rng, 3000, 3000, 4)
    tracemalloc.start()
    nk.nearest(x, y, 2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(x) * len(y)


@pytest.mark.parametrize("hardware", [pytest.param(card, marks=exhaustive) for card in KNOWN], ids=lambda c: c.name)
@pytest.mark.parametrize(("dtype", "k"), [(np.float16, 1), (np.float32, 10), (np.float32, 128)])
def test_it_uses_the_tensor_cores_and_does_not_spill(hardware, dtype, k):
    x = np.empty((8192, 128), dtype)
    wanted = "wgmma.mma_async" if hardware.hopper else "mma.sync"
    assert any(wanted in binary.ptx for binary in compiled(hardware, nk.nearest, x, x, k))


@exhaustive
def test_on_compute_capability_75(rng):
    with nk.options(backend="emulator:sm_75", kernel="mma"):
        check(*hard("duplicates", rng, 20, 300, 40, np.float32), 3)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["wgmma", "mma", "simt"])
@pytest.mark.parametrize(
    ("m", "n", "d", "k"), [(30_000, 300, 128, 1), (1, 200_000, 64, 10), (300, 20_000, 384, 128), (200, 9000, 1032, 5)]
)
def test_large_searches(rng, kernel, m, n, d, k):
    x, y = normal(rng, m, n, d)
    with nk.options(backend="numpy"):
        want = nk.nearest(x, y, k)
    with nk.options(kernel=kernel):
        found = nk.nearest(x, y, k)
    np.testing.assert_array_equal(found.indices, want.indices)
    np.testing.assert_allclose(found.distances, want.distances, rtol=1.2e-7)
