"""Tall and thin products, and batches of tiny ones."""

import collections

import numpy as np
import pytest

import numbakern as nk
from numbakern.base import options
from numbakern.base.hardware import H100, KNOWN, T4
from numbakern.call.explain import program_of
from tests.gemm.dense.test_kernels import bound, check, operands
from tests.gemm.dense.test_symmetric import assert_symmetric, check_gram
from tests.support.checks import assert_close, epsilon, guarded, random, wide
from tests.support.compiling import compiled, float64_arithmetic

F32, F64 = np.float32, np.float64
exhaustive = pytest.mark.exhaustive
MILLION = 10**6


def rare(*values):
    return pytest.param(*values, marks=exhaustive)


@pytest.mark.parametrize(
    ("dtype", "batch", "shape", "layout"),
    [
        (F32, (), (701, 8, 40), "kn"),
        (F32, (301,), (4, 4, 4), "kn"),
        (F32, (21,), (16, 16, 16), "kn"),
        rare(F32, (2,), (300, 36, 12), "kn"),
        rare(F32, (), (8, 1400, 12), "kn"),
        (F32, (301,), (3, 3, 3), "kn"),
        (F32, (77,), (7, 7, 5), "kn"),
        rare(F32, (3,), (31, 35, 33), "kn"),
        (F32, (3,), (701, 7, 39), "kn"),
        (F64, (), (203, 1, 120), "kn"),
        rare(F64, (), (701, 6, 10), "mk"),
        rare(F32, (300,), (1, 1, 3), "kk"),
        rare(F32, (150,), (1, 5, 6), "kn"),
        rare(np.complex64, (70,), (3, 2, 5), "mk"),
        rare(np.complex128, (), (5, 300, 7), "kk"),
        rare(np.int32, (70,), (4, 1, 4), "kn"),
    ],
)
def test_short_k(backend, rng, dtype, batch, shape, layout):
    check("short_k", None, *operands(rng, dtype, *shape, layout, batch))


@pytest.mark.parametrize(
    ("dtype", "batch", "shape", "layout"),
    [
        (F32, (), (16, 16, 9001), "mn"),
        rare(F32, (3,), (12, 40, 1003), "mn"),
        rare(F32, (20,), (8, 8, 13), "mn"),
        (F32, (), (17, 7, 2001), "mn"),
        (F64, (), (3, 4, 5001), "kk"),
        (F64, (), (1, 120, 701), "kn"),
        rare(F32, (), (1, 1, 20001), "kk"),
        rare(F32, (2,), (9, 3, 3002), "kn"),
        rare(F64, (), (48, 33, 801), "mk"),
        rare(np.complex128, (), (5, 6, 3001), "mn"),
        rare(np.int64, (), (2, 1, 30001), "mn"),
    ],
)
def test_long_k(backend, rng, dtype, batch, shape, layout):
    check("long_k", None, *operands(rng, dtype, *shape, layout, batch))


@pytest.mark.parametrize(
    ("kernel", "dtype", "shape", "transposed"),
    [
        ("long_k", F32, (12001, 16), True),
        rare("long_k", F32, (2, 601, 44), True),
        ("long_k", F32, (1201, 17), True),
        ("long_k", F64, (3, 4001), False),
        rare("long_k", F32, (21, 1001), False),
        rare("long_k", np.complex64, (2001, 11), True),
        rare("short_k", F32, (100, 3, 5), False),
        rare("short_k", np.complex64, (100, 3, 5), False),
    ],
)
def test_gram_matrices(backend, rng, kernel, dtype, shape, transposed):
    x = nk.asarray(random(rng, shape, dtype))
    with nk.options(kernel=kernel):
        check_gram(x.mT if transposed else x)


@pytest.mark.targets("sm_75")
@pytest.mark.parametrize("kernel", ["short_k", rare("long_k")])
def test_any_strides_are_read_in_place(backend, rng, kernel):
    """NaN surrounds each operand, so that a read of padding shows."""
    for key in (np.s_[:, :12], np.s_[:, :11], np.s_[:, 1:12], np.s_[::-1, 14:2:-1], np.s_[::2, ::2]):
        x, y = nk.full((402, 16), np.nan, F32)[key], nk.full((402, 16), np.nan, F32)[key]
        x[...], y[...] = random(rng, x.shape, F32), random(rng, y.shape, F32)
        a, b = (x, y[: x.shape[1], :4]) if kernel == "short_k" else (x.T, y)
        with nk.options(kernel=kernel):
            assert not any("copy" in name for name in nk.explain(nk.matmul, a, b).launches)
        check(kernel, None, a, b)


@exhaustive
def test_a_stream_that_starts_off_a_vector_and_broadcast_operands(backend, rng):
    a, b = operands(rng, F32, 3, 3, 3, "kn", (301,))
    for pair in ((a[1:], b[:-1]), (a[5], b), (a, b[5]), (a[:, :1], b)):
        check("short_k", None, *pair)


@pytest.mark.parametrize(
    ("kernel", "m", "n", "k"), [("short_k", 301, 7, 5), rare("long_k", 16, 16, 9001), rare("long_k", 16, 16, 30)]
)
def test_the_epilogue(backend, rng, kernel, m, n, k):
    x, weight = operands(rng, F32, m, n, k, "mn")
    bias, residual = random(rng, n, F32), random(rng, (m, n), F32)
    with nk.options(kernel=kernel), guarded((m, n), F32) as out:
        nk.linear(x, weight.T, bias, activation="relu", residual=residual, out=out)
    assert_close(out, np.maximum(wide(x) @ wide(weight) + bias, 0) + residual, bound(F32, k))


@pytest.mark.parametrize(
    ("kernel", "shape", "layout"), [("short_k", (701, 7, 39), "kn"), ("long_k", (17, 7, 2001), "mn")]
)
def test_infinities_and_nans_stay_in_their_rows(backend, rng, kernel, shape, layout):
    a, b = operands(rng, F32, *shape, layout)
    a[1, 0], a[-1, -1], b[2, 0] = np.inf, np.nan, -np.inf
    with nk.options(kernel=kernel), np.errstate(invalid="ignore"):
        np.testing.assert_allclose(wide(nk.matmul(a, b)), wide(a) @ wide(b), atol=1e-3)


def test_a_long_sum_is_more_accurate_than_a_loop(backend, rng):
    x = np.abs(random(rng, (20000, 16), F32))
    loop = np.cumsum(x[:, :, None] * x[:, None], 0, F32)[-1]
    want = wide(x).T @ wide(x)
    assert np.abs(nk.matmul(x.T, x) - want).max() <= np.abs(loop - want).max() / 2


def every_width(dtype, width):
    """The kernel and the operands of each kind of thin product."""
    small, batch = np.empty((width, width), dtype), np.empty((20000, width, width), dtype)
    for order in "CF":
        x, y = (np.empty((MILLION + 1, width), dtype, order) for _ in range(2))
        yield from [("long_k", x.T, x), ("long_k", x.T, y), ("long_k", y[:, 0], x)]
        yield from [("short_k", x, small), ("short_k", x, small[0]), ("short_k", small, x.T)]
    yield from [("short_k", batch, batch), ("short_k", batch, batch[..., :1]), ("short_k", small, batch)]


@pytest.mark.parametrize("hardware", [T4, H100], ids=lambda card: card.architecture)
@pytest.mark.parametrize("dtype", [F32, F64])
def test_every_width_is_read_in_place_by_a_few_kernels(hardware, dtype):
    sources = collections.defaultdict(set)
    for width in range(2, 25):
        for kind, (kernel, a, b) in enumerate(every_width(dtype, width)):
            program = program_of(nk.matmul, (a, b), {}, hardware)
            assert program.choices[0].kernel.name == kernel
            assert len(program.launches) == (1 if kernel == "short_k" else 2) and program.scratch_bytes < 2**23
            assert program.launches[0].geometry.shared_bytes <= hardware.shared_per_block
            sources[kind].add(program.launches[0].source)
    assert max(map(len, sources.values())) <= 8


@pytest.mark.parametrize("hardware", KNOWN, ids=lambda card: card.architecture)
@pytest.mark.parametrize("dtype", [F32, F64, np.complex128])
def test_whatever_they_take_fits_shared_memory(rng, hardware, dtype):
    for m, n, k in [(12, 5, 3), (165, 48, 12), *np.exp(rng.uniform(0, 7, (60, 3))).astype(int).tolist()]:
        a, b = (np.empty((40, *shape), dtype) for shape in ((m, k), (k, n)))
        a, b = (x if rng.integers(2) else np.empty(x.mT.shape, dtype).mT for x in (a, b))
        with options.override(kernel="simt"):  # so that a complex problem stays complex
            choice = program_of(nk.matmul, (a, b), {}, hardware).choices[0]
        for kernel in choice.kernels:
            if kernel.name in ("short_k", "long_k") and not kernel.declines(choice.problem, hardware):
                for config in kernel.candidates(choice.problem, hardware):
                    with options.override(kernel=kernel.name, config=config):
                        launch = program_of(nk.matmul, (a, b), {}, hardware).launches[0]
                    assert launch.geometry.shared_bytes <= hardware.shared_per_block


@pytest.mark.parametrize("hardware", [H100, *(rare(card) for card in KNOWN if card is not H100)])
@pytest.mark.parametrize("dtype", [F32, rare(F64)])
def test_they_compile_cleanly(hardware, dtype):
    x = np.empty((3 * MILLION, 16), dtype)
    for binary in compiled(hardware, nk.matmul, x.T, x) + compiled(hardware, nk.matmul, x, x[:16]):
        assert dtype == F64 or not float64_arithmetic(binary)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("width", [3, 16, 31])
def test_large_ones(rng, dtype, width):
    x = random(rng, (MILLION // 4 + 1, width), dtype)
    tiny = x[: len(x) // width * width].reshape(-1, width, width)
    for a, b in ((x.T, x), (x, x[:width]), (x, x[0]), (tiny, tiny)):
        pair = (nk.asarray(x).T, nk.asarray(x)) if b is x else (nk.asarray(a), nk.asarray(b))
        got = nk.asnumpy(nk.matmul(*pair))
        assert (np.abs(got - wide(a) @ wide(b)) <= 16 * epsilon(dtype) * (np.abs(wide(a)) @ np.abs(wide(b)))).all()
        assert got.tobytes() == nk.asnumpy(nk.matmul(*pair)).tobytes()
    assert_symmetric(nk.matmul(x.T, x))
