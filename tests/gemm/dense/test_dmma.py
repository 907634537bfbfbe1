"""The float64 kernel for Hopper."""

from dataclasses import replace

import numpy as np
import pytest

import numbakern as nk
from numbakern.base import options
from numbakern.base.hardware import H100
from numbakern.call.explain import program_of
from numbakern.gemm.dense.dmma_plans import DmmaConfig
from tests.gemm.dense.test_kernels import bound, check, gelu, operands
from tests.support.checks import assert_close, epsilon, guarded, hardware, random, skip_unless_hopper, wide
from tests.support.compiling import compiled

F64 = np.float64
LARGEST, SMALL = DmmaConfig(128, 128, 2, 4), DmmaConfig(64, 32, 2, 2, blocks_per_sm=2)


@pytest.fixture
def hopper(backend):
    skip_unless_hopper()


@pytest.mark.parametrize(
    ("config", "layout"),
    [
        (LARGEST, "kn"),
        (DmmaConfig(128, 128, 2, 4, splits=3), "mn"),
        (DmmaConfig(128, 64, 4, 2), "kk"),
        (SMALL, "mk"),
        pytest.param(DmmaConfig(64, 64, 2, 4), "mn", marks=pytest.mark.exhaustive),
        pytest.param(DmmaConfig(32, 32, 2, 2, blocks_per_sm=2), "kn", marks=pytest.mark.exhaustive),
    ],
)
def test_ragged_tiles(hopper, rng, config, layout):
    check("dmma", config, *operands(rng, F64, 264, 280, 150, layout))
    check("dmma", config, *operands(rng, F64, 17, 66, 129, layout, batch=(2,)))


@pytest.mark.parametrize(("config", "layout"), [(LARGEST, "kn"), (SMALL, "mk")])
@pytest.mark.parametrize(("waves", "k"), [(1, 170), (2, 70), (1, 20)])
def test_stream_k_keeps_the_bits_of_whole_tiles(hopper, rng, config, layout, waves, k):
    wave = config.blocks_per_sm * hardware().multiprocessors
    a, b = operands(rng, F64, 20, config.block_n * (waves * wave + 3) - 6, k, layout)
    with options.override(kernel="dmma", config=config):
        whole = nk.asnumpy(a @ b)
    with options.override(kernel="dmma", config=replace(config, stream_k=True)), guarded(whole.shape, F64) as out:
        assert nk.explain(nk.matmul, a, b).launches == ("copy_rows", "gemm_dmma")
        nk.matmul(a, b, out=out)
    np.testing.assert_array_equal(nk.asnumpy(out), whole)
    assert_close(out, wide(a) @ wide(b), bound(F64, k))


@pytest.mark.parametrize("changes", [{"stream_k": True}, {"splits": 2}])
def test_a_symmetric_product(hopper, rng, changes):
    x = nk.asarray(random(rng, (70, 300), F64))
    with options.override(kernel="dmma", config=replace(SMALL, **changes)):
        found = nk.asnumpy(x.T @ x)
    np.testing.assert_array_equal(found, found.T)
    assert_close(found, wide(x).T @ wide(x), bound(F64, 70), 30 * bound(F64, 70))


def test_one_matrix_for_the_whole_batch(hopper, rng):
    check("dmma", LARGEST, operands(rng, F64, 20, 66, 7, "kn")[0], operands(rng, F64, 20, 66, 7, "kn", (3,))[1])


@pytest.mark.parametrize("n", [136, pytest.param(77, marks=pytest.mark.exhaustive)])
def test_fused_epilogue(hopper, rng, n):
    x, residual = random(rng, (70, 72), F64), random(rng, (70, n), F64)
    weight, bias = random(rng, (n, 72), F64) / 8, random(rng, n, np.float32)
    with options.override(kernel="dmma", config=SMALL), guarded((70, n), F64) as out:
        nk.linear(x, weight, bias, activation="gelu", residual=residual, out=out)
    assert_close(out, gelu(x @ weight.T + bias) + residual, bound(F64, 72))


def test_extreme_values_are_a_plain_loop_s(hopper, rng):
    a, b = rng.integers(-8, 8, (40, 50)).astype(F64), rng.integers(-8, 8, (50, 30)).astype(F64)
    a[0] *= 2.0**-1074
    a[1] *= 2.0**1012
    a[2, 49], a[3, 0], b[7, 5] = np.inf, np.nan, -np.inf
    with options.override(kernel="dmma", config=LARGEST), np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(nk.matmul(a, b), (a[:, :, None] * b).sum(1))


@pytest.mark.parametrize("size", [1000, 1280, 1536, 2048, 3000, 4096, 8192])
def test_large_products_fill_the_last_wave(size):
    program = program_of(nk.matmul, (np.empty((size, size)), np.empty((size, size))), {}, H100)
    config = program.choices[0].config
    work_tiles = -(-size // config.block_m) * -(-size // config.block_n) * config.splits
    assert program.choices[0].kernel.name == "dmma"
    assert config.stream_k or work_tiles / (-(-work_tiles // 132) * 132) > 0.95


@pytest.mark.exhaustive
@pytest.mark.parametrize("terms", [False, True])
def test_every_config_compiles_cleanly(terms):
    x = np.empty((4096, 4096))
    keywords = {"bias": x[0], "activation": "gelu", "residual": x} if terms else {}
    choice = program_of(nk.linear, (x, x.copy()), keywords, H100).choices[0]
    for config in choice.kernel.candidates(choice.problem, H100):
        with options.override(kernel="dmma", config=config):
            compiled(H100, nk.linear, x, x.copy(), **keywords)


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "layout"), [((2100, 2050, 1030), "kn"), ((700, 650, 20000), "mn")])
def test_large_products_are_accurate_and_repeat_their_bits(rng, shape, layout):
    skip_unless_hopper()
    a, b = operands(rng, F64, *shape, layout)
    assert nk.explain(nk.matmul, a, b).kernel == "dmma"
    found, a_host, b_host = nk.asnumpy(a @ b), wide(a), wide(b)
    assert all(np.array_equal(nk.asnumpy(a @ b), found) for _ in range(10))
    assert (abs(found - a_host @ b_host) <= 8 * epsilon(F64) * (abs(a_host) @ abs(b_host))).all()
