"""A matrix by its own transpose: one triangle is computed, and the result is exactly symmetric."""

import numpy as np
import pytest

import numbakern as nk
from numbakern.base import options
from numbakern.base.hardware import H100
from numbakern.call.explain import program_of
from numbakern.gemm.dense.plans import MmaConfig, SimtConfig
from numbakern.gemm.dense.wgmma_plans import WgmmaConfig
from tests.gemm.dense.test_kernels import bound
from tests.support.checks import assert_close, guarded, random, skip_unless_hopper, wide

BF16, F32, F64 = nk.bfloat16, np.float32, np.float64
exhaustive = pytest.mark.exhaustive


def assert_symmetric(c):
    c = nk.asnumpy(c)
    assert c.tobytes() == c.mT.tobytes()


def check_gram(x, precision="highest"):
    want = wide(x) @ wide(x).mT
    with guarded(want.shape, x.dtype) as out:
        nk.matmul(x, x.mT, precision=precision, out=out)
    diagonal, terms = np.eye(want.shape[-1], dtype=bool), x.shape[-1] * (2 if x.dtype.kind == "c" else 1)
    for part in (diagonal, ~diagonal):  # the sums of squares are far larger than the rest
        assert_close(wide(out)[..., part], want[..., part], bound(x.dtype, terms, precision))
    assert_symmetric(out)


def is_symmetric(op, *arguments, **keywords):
    return program_of(op, arguments, keywords, H100).choices[0].problem.symmetric


@pytest.mark.parametrize(
    ("kernel", "config", "dtype"),
    [
        ("simt", SimtConfig(16, 32, 8, 4, 4, 1, splits=3), F32),
        ("wgmma", WgmmaConfig(64, 64, consumers=1, cluster_m=2), BF16),
        pytest.param("wgmma", WgmmaConfig(64, 96, consumers=1, splits=2), BF16, marks=exhaustive),
        pytest.param("mma", MmaConfig(128, 64, 2, 2, 128, 3), F64, marks=exhaustive),
        pytest.param("simt", SimtConfig(64, 64, 8, 4, 4, 1), np.complex128, marks=exhaustive),
    ],
)
def test_the_triangle_of_every_side(backend, rng, kernel, config, dtype):
    if kernel == "wgmma":
        skip_unless_hopper()
    with options.override(kernel=kernel, config=config):
        for shape in [(8, 136), (2, 72, 136), (136, 136), (264, 136), (400, 136)]:
            check_gram(nk.asarray(random(rng, shape, dtype)))


def test_only_a_view_of_the_same_elements_counts(backend):
    for x in (np.zeros((3, 40, 40), F32), nk.zeros((3, 40, 40), F32)):
        assert is_symmetric(nk.matmul, x, x.mT) and is_symmetric(nk.matmul, x[1].T, x[1])
        assert is_symmetric(nk.linear, x[0], x[0]) and is_symmetric(nk.linear, x[:1], x[0])
        assert is_symmetric(nk.addmm, x[0, 0, :1], x[0, ::2], x[0, ::2].T, alpha=2)
        assert not is_symmetric(nk.linear, x[0], x[0], x[0, 0])
        for a, b in [(x, x), (x[0], x[1].T), (x[0], x.mT), (x[0, :20], x[0, ::2].T), (x[0, :20], x[0].T)]:
            assert not is_symmetric(nk.matmul, a, b)
        assert not is_symmetric(nk.linear, x[0], x[0].T) and not is_symmetric(nk.matmul, x, x.view(np.int32).mT)


@pytest.mark.targets(exhaustive=["sm_90"])
def test_terms_that_differ_between_the_triangles(backend, rng):
    x, c = random(rng, (1030, 72), F32), random(rng, (72, 72), F32)
    with options.override(kernel="simt", config=SimtConfig(16, 32, 8, 4, 4, 1, splits=3)):
        assert is_symmetric(nk.addmm, c, x.T, x)
        assert_close(nk.addmm(c, x.T, x, beta=50), wide(x).T @ wide(x) + 50 * wide(c), bound(F32, 1030))
        assert_symmetric(nk.addmm(c + c.T, x.T, x, beta=50))


@pytest.mark.parametrize("dtype", [BF16, F32, np.complex64])
def test_the_numpy_back_end(rng, dtype):
    with nk.options(backend="numpy"):
        check_gram(random(rng, (2, 67, 301), dtype)[..., ::2])


@pytest.mark.targets("numpy")
@pytest.mark.parametrize("resident", [False, True])
def test_a_host_array_in_blocks(backend, rng, resident):
    x = random(rng, (600, 300), np.complex64)
    out = nk.empty((600, 600), x.dtype) if resident else None
    with nk.options(memory_limit=2**20):
        assert nk.explain(nk.matmul, x, x.T, out=out).blocks > 1 or backend == "numpy"
        got = nk.matmul(x, x.T, out=out)
    assert_close(got, wide(x) @ wide(x).T, bound(x.dtype, 300))
    assert_symmetric(got)


def test_a_result_that_fits_is_not_cut():
    x = np.empty((8192, 2048), F32)
    with nk.options(backend="emulator:sm_90"):
        assert nk.explain(nk.matmul, x, x.copy().T).blocks > 1
        assert "gemm_mirror" in nk.explain(nk.matmul, x, x.T).launches


@pytest.mark.parametrize("dtype", [BF16, F32, F64, np.complex64])
def test_half_of_the_tiles_are_visited(dtype):
    x = np.empty((8192, 8192), dtype)
    with options.override(kernel="simt" if x.dtype.kind == "c" else None):  # as a real product, it is computed whole
        choice = program_of(nk.matmul, (x.T, x), {}, H100).choices[0]
    assert choice.problem.symmetric and choice.kernel.triangular
    assert choice.problem.visited_tiles(128, 256) == 32 * 33
