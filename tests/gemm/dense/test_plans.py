"""Dispatch against descriptions of real cards, and what its choices compile to."""

import numpy as np
import pytest

import numbakern as nk
from numbakern.base import options
from numbakern.base.hardware import A100, B200, H100, KNOWN, RTX_4090, RTX_5090, T4
from numbakern.call.explain import program_of
from numbakern.gemm.dense.wgmma_plans import WgmmaConfig
from tests.support.compiling import compiled, float64_arithmetic

BF16, F16, F32, F64 = nk.bfloat16, np.float16, np.float32, np.float64
every_card = pytest.mark.parametrize("hardware", KNOWN, ids=lambda card: card.architecture)


def pair(dtype, m, n, k):
    return np.empty((m, k), dtype), np.empty((n, k), dtype).T


def plan(hardware, dtype, m=4096, n=4096, k=4096, **keywords):
    with options.override(hardware=hardware):
        return nk.explain(nk.matmul, *pair(dtype, m, n, k), **keywords)


@pytest.mark.parametrize(
    ("dtype", "precision", "kernels"),
    [
        (F16, "highest", "mma mma mma wgmma mma"),
        (BF16, "highest", "simt mma mma wgmma mma"),
        (np.int8, "highest", "mma mma mma wgmma mma"),
        (F32, "highest", "simt bf16x6_mma simt bf16x6_wgmma simt"),
        (F32, "high", "simt bf16x6_mma simt bf16x6_wgmma simt"),
        (F32, "tf32", "simt mma mma wgmma mma"),
        (F32, "tf32x3", "simt bf16x6_mma simt bf16x6_wgmma simt"),
        (F64, "highest", "ozaki_mma mma ozaki_mma dmma mma"),
        (np.complex64, "highest", "simt bf16x6_mma simt bf16x6_wgmma simt"),
    ],
)
def test_the_kernel_on_each_card(dtype, precision, kernels):
    cards = (T4, A100, RTX_4090, H100, B200)
    assert [plan(card, dtype, precision=precision).kernel for card in cards] == kernels.split()


def test_kernels_say_why_they_decline():
    assert plan(T4, BF16).declined == {
        "short_k": "it takes elements of 4 bytes or more",
        "long_k": "it takes elements of 4 bytes or more",
        "gemv": "it takes at most 8 rows or columns",
        "bf16x6_wgmma": "it needs compute capability 9.0",
        "bf16x6_mma": "tensor cores take bfloat16 only from compute capability 8.0",
        "ozaki_wgmma": "it needs compute capability 9.0",
        "ozaki_mma": "it takes float64",
        "wgmma": "it needs compute capability 9.0",
        "dmma": "it needs compute capability 9.0",
        "mma": "tensor cores take bfloat16 only from compute capability 8.0",
    }


def test_a_forced_kernel_never_falls_back():
    with nk.options(kernel="wgmma"), pytest.raises(ValueError, match="needs compute capability 9"):
        plan(A100, F16)
    with nk.options(kernel="fast"), pytest.raises(ValueError, match="expected one of matmul's: short_k, long_k, gemv"):
        plan(A100, F16)


def test_odd_sizes_cost_a_repack_and_not_the_slow_kernel():
    assert plan(H100, BF16).launches == ("gemm_wgmma",)
    assert plan(H100, BF16, 4097, 4095, 4099).launches == ("copy_rows", "copy_rows", "gemm_wgmma", "copy_rows")
    assert plan(A100, BF16, 4097, 4095, 4099).kernel == "mma"


@every_card
def test_few_rows_and_long_k(hardware):
    assert plan(hardware, F32, m=1).kernel == plan(hardware, F32, n=1).kernel == "gemv"
    assert plan(hardware, F16, 64, 64, 2**17).config.splits > 8


@every_card
@pytest.mark.parametrize("dtype", [F16, F32, F64, np.int8, np.complex128])
def test_every_candidate_fits_shared_memory(hardware, dtype):
    for arguments in (pair(dtype, 512, 512, 512), (np.empty((512, 512), dtype).T, np.empty((512, 512), dtype))):
        choice = program_of(nk.matmul, arguments, {}, hardware).choices[0]
        for config in choice.kernel.candidates(choice.problem, hardware):
            with options.override(kernel=choice.kernel.name, config=config):
                launches = program_of(nk.matmul, arguments, {}, hardware).launches
            assert max(launch.geometry.shared_bytes for launch in launches) <= hardware.shared_per_block


def test_int8_tiles_have_only_the_widths_of_integer_wgmma():
    for m in (24, 100, 168, 777, 4096):
        choice = program_of(nk.matmul, pair(np.int8, m, 4096, 4096), {}, H100).choices[0]
        assert all(each.block_n == 8 or each.block_n % 16 == 0 for each in choice.kernel.valid(choice.problem, H100))


@pytest.mark.parametrize(
    ("dtype", "config"),
    [
        (F32, WgmmaConfig(256, 88, splits=4, swap_ab=True, cluster_split_k=True)),
        (BF16, WgmmaConfig(64, 24, consumers=1, splits=2, swap_ab=True)),
    ],
)
def test_an_accumulator_that_is_stored_as_it_is_stays_in_float_registers(dtype, config):
    with options.override(kernel="wgmma", config=config):
        assert compiled(H100, nk.matmul, *pair(dtype, 176, 304, 1024), precision="tf32" if dtype == F32 else "highest")


def test_lengths_share_a_few_kernels():
    programs = [program_of(nk.matmul, pair(BF16, m, 1024, 1024), {}, H100) for m in range(1, 301)]
    assert len({launch.source for program in programs for launch in program.launches}) <= 8


@pytest.mark.parametrize(
    ("hardware", "dtype", "instructions"),
    [
        (T4, F16, ["mma.sync.aligned.m16n8k8", "ldmatrix"]),
        (A100, BF16, ["mma.sync.aligned.m16n8k16", "cp.async.cg"]),
        (RTX_4090, np.int8, ["mma.sync.aligned.m16n8k32"]),
        (H100, BF16, ["wgmma.mma_async", "cp.async.bulk.tensor", "stmatrix", "setmaxnreg"]),
        (RTX_4090, F32, ["fma.rn.f32", "ld.shared.v4"]),
        (H100, F64, ["mma.sync.aligned.m16n8k16", "cp.async.bulk.tensor", "setmaxnreg"]),
        (B200, BF16, ["mma.sync.aligned.m16n8k16"]),
        (B200, F64, ["mma.sync.aligned.m16n8k4"]),
        (RTX_5090, F16, ["mma.sync.aligned.m16n8k16"]),
    ],
    ids=lambda value: getattr(value, "architecture", None),
)
def test_large_products_compile_cleanly(hardware, dtype, instructions):
    *before, binary = compiled(hardware, nk.matmul, *pair(dtype, 4096, 4096, 4096))
    assert len(before) == (binary.name == "nk_gemm_dmma")  # Stream-K's semaphores are zeroed first
    assert all(instruction in binary.ptx for instruction in instructions)
    assert dtype == F64 or not float64_arithmetic(binary)


@pytest.mark.parametrize(
    ("terms", "widest"),
    [
        ({}, 192),
        ({"bias": np.empty(1536, F32)}, 192),
        ({"bias": np.empty(1536, BF16), "activation": "gelu"}, 160),
        ({"residual": np.empty((32768, 1536), BF16)}, 160),
    ],
)
def test_the_widest_ping_pong_tile_is_for_short_epilogues(terms, widest):
    x, weight = pair(BF16, 32768, 1536, 384)
    choice = program_of(nk.linear, (x, weight.T), terms, H100).choices[0]
    assert max(each.block_n for each in choice.kernel.valid(choice.problem, H100) if each.pingpong) == widest
    assert (choice.config.block_n, choice.config.pingpong) == (192, True) or widest < 192
    compiled(H100, nk.linear, x, weight.T, **terms)


def test_a_full_epilogue_compiles_cleanly():
    (x, weight), bias, residual = pair(BF16, 4096, 14336, 4096), np.empty(14336, BF16), np.empty((4096, 14336), BF16)
    (binary,) = compiled(H100, nk.linear, x, weight.T, bias, activation="gelu", residual=residual)
    assert not float64_arithmetic(binary)


@pytest.mark.exhaustive
@every_card
@pytest.mark.parametrize(("dtype", "precision"), [(BF16, "tf32"), (F32, "highest"), (F32, "high"), (F64, "highest")])
@pytest.mark.parametrize("m", [1, 8, 16, 128, 4096])
def test_every_shipped_choice_compiles_cleanly(hardware, dtype, precision, m):
    for binary in compiled(hardware, nk.matmul, *pair(dtype, m, 4096, 4096), precision=precision):
        assert dtype == F64 or not float64_arithmetic(binary)
