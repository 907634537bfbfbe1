"""The calls that reach every kernel, and the main compile-time features of each. They use only the public API.

A case's name seeds its data and pairs it across snapshots, so it stays.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

import numbakern as nk
from numbakern.base.dtypes import FP8_E4M3
from tools.snapshot.case import Case, Quantized, Random

CASES: list[Case] = []

BF16, F16, F32, F64, I8, I32 = nk.bfloat16, np.float16, np.float32, np.float64, np.int8, np.int32
ALL: tuple[str, ...] = ("h100", "a100", "rtx4090", "t4")
AMPERE: tuple[str, ...] = ("h100", "a100")
TURING = ("h100", "t4")


def add(
    name: str,
    op: Callable[..., Any],
    *args: Any,
    kernel: str | None = None,
    grad: bool | dict[str, Any] = False,
    on: tuple[str, ...] = ("h100",),
    large: bool = False,
    **kwargs: Any,
) -> None:
    pullback = grad if isinstance(grad, dict) else {} if grad else None
    CASES.append(Case(name, op, args, kwargs, kernel, pullback, on, large))


def x(*shape: int, dtype: Any = BF16, low: float = -1, high: float = 1, transposed: bool = False) -> Random:
    return Random(shape, dtype, low, high, transposed)


def ints(*values: Any) -> Any:
    return np.array(values, I32)


def leaky(value: Any) -> Any:
    return value if value > 0 else 0.125 * value


def softplus(value: Any, beta: Any) -> Any:
    return math.log1p(math.exp(beta * value)) / beta


def alibi(score: Any, batch: Any, head: Any, q_index: Any, kv_index: Any) -> Any:
    return score + 0.125 * (head + 1) * (kv_index - q_index)


def affine(earlier: Any, later: Any) -> Any:
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


def gram(tall: Any) -> Any:
    return nk.matmul(tall.T, tall)


def draw(method: str, dtype: Any) -> Any:
    return getattr(nk.random.default_rng(0), method)(5001, dtype)


def arrays() -> None:
    matrix = x(96, 200, dtype=F32)
    add("arrays.add", operator.add, matrix, x(200, dtype=F32), on=ALL)
    add("arrays.multiply_scalar", operator.mul, x(4096), 0.5)
    add("arrays.clip", np.clip, matrix, -1.0, 1.0)
    add("arrays.where", nk.where, np.arange(200) % 3 == 0, matrix, 0.0)
    add("arrays.cast", nk.asarray, matrix, F16, on=TURING)
    add("arrays.transpose", np.negative, x(1024, 1024, dtype=F32, transposed=True), on=TURING)
    add("arrays.arange", nk.arange, 0.5, 100, 0.3, on=TURING)
    add("arrays.einsum", nk.einsum, "ij,kj,k->i", matrix, x(40, 200, dtype=F32), x(40, dtype=F32))
    add("arrays.concatenate", nk.concatenate, (matrix, matrix), axis=1)
    add("arrays.take", nk.take, matrix, ints(5, 0, 95), axis=0, on=TURING)
    add("arrays.take_along_axis", nk.take_along_axis, matrix, np.arange(192).reshape(96, 2))
    add("arrays.sum_rows", nk.sum, matrix, axis=1, on=TURING)
    add("arrays.mean_columns", nk.mean, x(96, 200), axis=0)
    add("arrays.argmax", nk.argmax, x(1 << 17, dtype=F32))
    add("arrays.sum_narrow_rows", nk.sum, x(3000, 3, dtype=F32), axis=1, kernel="narrow")
    add("arrays.argmax_narrow_columns", nk.argmax, x(3000, 5, dtype=F32), axis=0, kernel="narrow")
    add("arrays.std_columns", np.std, x(3000, 40, dtype=F32), axis=0, on=TURING)
    add("arrays.nanmean_narrow_columns", np.nanmean, x(3000, 5, dtype=F32), axis=0, kernel="narrow")
    add("arrays.any_short_rows", np.any, np.arange(9600).reshape(960, 10) % 15 == 0, axis=1, kernel="short_rows")
    add("arrays.any_rows", np.any, np.arange(9600).reshape(96, 100) % 150 == 0, axis=1, on=TURING)
    add("arrays.prod", np.prod, x(96, 200, dtype=F32, low=0.5, high=2), axis=1)
    add("arrays.random_uniform", draw, "random", F64, on=TURING)
    add("arrays.random_normal", draw, "standard_normal", F32, on=TURING)
    add("arrays.topk", nk.topk, x(4, 500, dtype=F32), 8, on=TURING)
    add("arrays.topk_long", nk.topk, x(1, 50000), 50)
    add("arrays.sort_tiny_rows", nk.sort, x(300, 9, dtype=F32), on=TURING)
    add("arrays.sort_rows", nk.sort, x(3, 1000, dtype=F32), on=TURING)
    add("arrays.argsort_long", nk.argsort, x(9000, dtype=F64), on=TURING)
    add("arrays.assign_masked", operator.setitem, x(9000), np.arange(9000) % 3 == 0, x(3000), on=TURING)
    add("arrays.assign_rows", operator.setitem, matrix, ints(5, 0, 5), x(3, 200, dtype=F32), on=TURING)
    add("arrays.segment_sum", nk.segment_sum, matrix, np.arange(96) % 7, 7, grad=True, on=TURING)
    add("arrays.divide_at", np.divide.at, matrix, ints(5, 0, 5), 3.0)
    add("arrays.reduceat", np.add.reduceat, matrix, ints(0, 50, 7), on=TURING)
    add("arrays.histogram", np.histogram, matrix, np.linspace(-1, 1, 9), on=TURING)
    add("arrays.user_elementwise", nk.elementwise(softplus), matrix, 2.0, on=TURING)


def nearest() -> None:
    halves, floats = (x(70, 72, dtype=F16), x(300, 72, dtype=F16)), (x(20, 40, dtype=F32), x(300, 40, dtype=F32))
    add("nearest.centres", nk.nearest, *halves, kernel="wgmma")
    add("nearest.cosine", nk.nearest, *floats, 5, metric="cosine", kernel="wgmma")
    add("nearest.mma", nk.nearest, *floats, 5, kernel="mma", on=TURING)
    add("nearest.quantized", nk.nearest, floats[0], Quantized("int4", (300, 40)), metric="dot", kernel="mma")
    add("nearest.few_dimensions", nk.nearest, x(50, 3, dtype=F64), x(300, 3, dtype=F64), 20, on=TURING)
    add("nearest.large_k", nk.nearest, *floats, 300)


def nn() -> None:
    rows, weight = x(24, 512), x(512)
    draws = x(2, 20000, dtype=F32), x(2, dtype=F32, low=0)
    add("nn.sample", nk.sample, *draws, top_k=50, top_p=0.9, on=TURING)
    add("nn.gelu", nk.gelu, rows, grad=True, on=TURING)
    add("nn.silu_and_mul", nk.silu_and_mul, rows, grad=True)
    add("nn.gelu_and_mul_odd", nk.gelu_and_mul, x(5, 14, dtype=F32), grad=True)
    add("nn.rms_norm", nk.rms_norm, rows, weight, grad=True, on=ALL)
    add("nn.rms_norm_gated", nk.rms_norm, rows, weight, gate=rows, gate_first=True, group_size=128, grad=True)
    add("nn.layer_norm", nk.layer_norm, rows, weight, weight, residual=rows, return_sum=True, grad=True)
    add("nn.softmax", nk.softmax, x(24, 333, dtype=F32), grad=True)
    add("nn.log_softmax", nk.log_softmax, x(8, 256, dtype=F64), grad=True)
    add("nn.normalize_columns", nk.normalize, x(64, 48, dtype=F32), axis=0)
    add("nn.softmax_narrow_rows", nk.softmax, x(3000, 3, dtype=F32), kernel="narrow")
    add("nn.softmax_narrow_columns", nk.softmax, x(3000, 5, dtype=F64), axis=0, kernel="narrow")
    add("nn.softmax_cluster", nk.softmax, x(2, 32768), kernel="cluster")
    add("nn.softmax_two_passes", nk.softmax, x(2, 32768), kernel="two_passes", on=TURING)
    add("nn.rms_norm_streamed", nk.rms_norm, x(4, 65536), x(65536), grad=True)


def gemm() -> None:
    a, b, weight, bias = x(192, 256), x(256, 160), x(160, 256), x(160)
    for name, dtype, on in (("f16", F16, ALL), ("f32", F32, ALL), ("f64", F64, AMPERE)):
        add(f"gemm.{name}", nk.matmul, x(192, 128, dtype=dtype), x(128, 160, dtype=dtype), on=on)
    add("gemm.int8", nk.linear, *(x(n, 256, dtype=I8, low=-99, high=99) for n in (192, 160)), on=ALL)
    floats = x(96, 64, dtype=F32), x(64, 64, dtype=F32)
    add("gemm.tf32", nk.linear, *floats, precision="tf32", on=AMPERE)
    for kernel, card in (("bf16x6_wgmma", "h100"), ("bf16x6_mma", "a100")):
        add(f"gemm.{kernel}", nk.linear, *floats, kernel=kernel, on=(card,))
    add("gemm.gradients", nk.linear, a, weight, bias, activation="silu", grad=True)
    add("gemm.transposed", nk.matmul, x(256, 192, transposed=True), b, on=AMPERE)
    add("gemm.ragged_batch", nk.matmul, x(3, 67, 45), x(3, 45, 51))
    add("gemm.addmm", nk.addmm, x(192, 160), a, b, alpha=0.5, beta=2, out_dtype=F32)
    add("gemm.gated", nk.linear, a, weight, bias, activation="silu", gated=True, on=ALL)
    add("gemm.user_activation", nk.linear, a, weight, activation=leaky)
    for kernel, on in (("wgmma", ("h100",)), ("mma", ALL[:3]), ("simt", ("t4",))):
        epilogue: dict[str, Any] = {"activation": "gelu", "residual": x(192, 160)}
        add(f"gemm.{kernel}.epilogue", nk.linear, a, weight, bias, **epilogue, kernel=kernel, on=on)
        add(f"gemm.{kernel}.split_k", nk.linear, x(64, 8192), x(64, 8192), kernel=kernel, on=on[:2])
    add("gemm.dmma.stream_k", nk.matmul, x(1536, 1536, dtype=F64), x(1536, 1536, dtype=F64), large=True)
    doubles = x(96, 200, dtype=F64), x(200, 80, dtype=F64)
    for kernel, card in (("ozaki_wgmma", "h100"), ("ozaki_mma", "t4")):
        add(f"gemm.{kernel}", nk.matmul, *doubles, kernel=kernel, on=(card,))
    add("gemm.complex", nk.matmul, x(200, 128, dtype=np.complex128), x(128, 100, dtype=np.complex128), on=AMPERE)
    add("gemm.gemv.rows", nk.linear, x(1, 1024), x(96, 1024), x(96), kernel="gemv", on=ALL)
    add("gemm.gemv.columns", nk.matmul, x(4, 512, dtype=F32), x(512, 128, dtype=F32), kernel="gemv", on=AMPERE)
    add("gemm.symmetric", gram, x(2048, 160), on=AMPERE)
    add("gemm.short_k", nk.matmul, x(4100, 40, dtype=F32), x(40, 8, dtype=F32), on=TURING)
    add("gemm.short_k.batch", nk.matmul, x(1400, 3, 3, dtype=F64), x(1400, 3, 3, dtype=F64))
    add("gemm.long_k", gram, x(16384, 16, dtype=F32), on=TURING)
    add("gemm.large.square", nk.matmul, x(4096, 4096), x(4096, 4096), on=ALL, large=True)
    add("gemm.large.shallow", nk.linear, x(16384, 256), x(4096, 256), x(4096), activation="gelu", large=True)
    add("gemm.large.skinny", nk.linear, x(128, 8192), x(8192, 8192), large=True)
    add("gemm.large.f32", nk.matmul, x(4096, 4096, dtype=F32), x(4096, 4096, dtype=F32), large=True)


def quantization() -> None:
    shape = (64, 512)
    for format in ("int8", "int4", "fp8_e4m3", "nvfp4", "mxfp4", "ternary", "q4_0", "q4_1"):
        on = ALL if format in ("int4", "fp8_e4m3") else ("h100",)
        add(f"quantization.quantize.{format}", nk.quantize, x(*shape), format, on=on)
    add("quantization.quantize.blocks", nk.quantize, x(256, 256), "fp8_e4m3", group_size=(128, 128))
    add("quantization.quantize.staged", nk.quantize, x(9, 77, dtype=F32), "int8", group_size="tensor", on=TURING)
    add("quantization.quantize.row_counts", nk.quantize, x(2, 9, 128), "int4", row_counts=np.array([9, 4]))
    add("quantization.quantize.range_check", nk.quantize, x(*shape), "int4", kernel="staged")
    for format in ("int8", "int4", "fp8_e5m2", "nvfp4", "mxfp4", "binary", "q5_1", "q4_k", "q6_k"):
        on = ALL if format in ("int4", "fp8_e5m2") else ("h100",)
        add(f"quantization.dequantize.{format}", nk.dequantize, Quantized(format, shape), BF16, on=on)


def quantized_gemm() -> None:
    def product(kernel: str, m: int, format: str, group: Any = None, on: tuple[str, ...] = ("h100",)) -> None:
        name = f"quantized_gemm.{kernel}.{format}.m{m}"
        add(name, nk.linear, x(m, 1024), Quantized(format, (128, 1024), group), kernel=kernel, on=on)

    for format in ("int8", "fp8_e4m3", "nvfp4", "ternary", "q4_k"):
        product("decoding_wgmma", 48, format)
        product("decoding_mma", 16, format, on=("a100",))
    product("decoding_wgmma", 48, "int4", 128)
    product("decoding_wgmma", 16, "int4", 32)
    product("decoding_wgmma", 8, "int4", 128)
    product("decoding_mma", 48, "int4", 128, ALL[:3])
    for format in ("int4", "mxfp4", "q6_k"):
        product("decoding_gemv", 1, format, on=ALL if format == "int4" else ("t4",))
    for kernel, m, formats in (
        ("streaming_digits", 1, ("ternary", "q4_0")),
        ("streaming_halves", 8, ("mxfp4", "int8")),
    ):
        product(kernel, m, "int4", 128)
        for format in formats:
            product(kernel, m, format)
    product("dequantized", 64, "q8_0")
    normed = x(1, 1024), x(1024), Quantized("q4_k", (128, 1024))
    add("quantized_gemm.normed", nk.rms_norm_linear, *normed, activation="silu", gated=True)
    halves = x(8, 1024, dtype=F16), Quantized("mxfp4", (128, 1024))
    for kernel in ("streaming_halves", "decoding_wgmma", "decoding_mma", "dequantized"):
        add(f"quantized_gemm.{kernel}.float16", nk.linear, *halves, kernel=kernel)
    add("quantized_gemm.gradient.float16", nk.linear, *halves, grad=True)
    for name, format, x_group, group in (
        ("int8", "int8", None, None),
        ("fp8", "fp8_e4m3", None, None),
        ("fp8_blocks", "fp8_e4m3", 128, (128, 128)),
    ):
        operands = Quantized(format, (128, 512), x_group), Quantized(format, (256, 512), group)
        add(f"quantized_gemm.scaled.{name}", nk.linear, *operands, kernel="scaled", on=("h100", "rtx4090"))
    add("quantized_gemm.bitlinear", nk.bitlinear, x(4, 512), Quantized("ternary", (64, 512)), x(64), activation="relu")
    for m in (1, 16, 256):
        weight = Quantized("int4", (28672, 8192), 128)
        add(f"quantized_gemm.large.m{m}", nk.linear, x(m, 8192), weight, on=AMPERE, large=True)


def attention() -> None:
    sdpa = nk.scaled_dot_product_attention

    def qkv(dim: int = 64, dtype: Any = BF16, *, queries: int = 160, keys: int = 200) -> tuple[Random, ...]:
        return x(1, 2, queries, dim, dtype=dtype), x(1, 1, keys, dim, dtype=dtype), x(1, 1, keys, dim, dtype=dtype)

    packed = x(200, 2, 64), x(230, 1, 64), x(230, 1, 64), ints(0, 70, 200), ints(0, 90, 230)
    pages = x(24, 16, 2, 128), x(24, 16, 2, 128), np.arange(24, dtype=I32)[::-1].reshape(2, 12).copy(), ints(190, 77)
    visible, lengths = np.arange(160 * 200).reshape(160, 200) % 7 > 0, {"kv_lengths": ints(170), "q_lengths": ints(150)}
    for kernel, card in (("wgmma", "h100"), ("mma", "a100")):
        common: dict[str, Any] = {"kernel": kernel, "on": (card,)}
        name = f"attention.{kernel}"
        add(f"{name}.causal", sdpa, *qkv(128), causal=True, grad=True, **common)
        add(f"{name}.boolean_mask", sdpa, *qkv(), mask=visible, grad=True, **common)
        add(f"{name}.additive_mask", sdpa, *qkv(), mask=x(160, 200), **common)
        add(f"{name}.window_softcap", sdpa, *qkv(), window=(40, 8), softcap=20.0, grad=True, **lengths, **common)
        add(f"{name}.score_mod", sdpa, *qkv(), score_mod=alibi, return_lse=True, **common)
        add(f"{name}.varlen", nk.varlen_attention, *packed, causal=True, grad=True, **common)
        add(f"{name}.paged", nk.paged_attention, x(2, 4, 70, 128), *pages, **common)
        add(f"{name}.dim256", sdpa, *qkv(256), grad=kernel == "mma", **common)
    add("attention.no_keys", sdpa, *qkv(keys=0), kv_lengths=ints(0))
    add("attention.f16", sdpa, *qkv(64, F16), grad={"deterministic": False}, on=ALL)
    add("attention.mma.f16", sdpa, *qkv(64, F16), grad=True, kernel="mma")
    add("attention.tiled.f32", sdpa, *qkv(40, F32, queries=50, keys=70), causal=True, grad=True, on=TURING)
    add("attention.bf16x6", sdpa, *qkv(128, F32, keys=520), causal=True, on=AMPERE)
    add("attention.bf16x6.high", sdpa, *qkv(40, F32), mask=visible, precision="high", on=AMPERE)
    add("attention.tiled.f64_mask", sdpa, *qkv(16, F64), mask=visible, grad=True, kernel="tiled")
    add("attention.dmma", sdpa, *qkv(64, F64), causal=True, on=AMPERE)
    add("attention.bf16x6.grad", sdpa, *qkv(64, F32, keys=300), causal=True, grad=True, on=AMPERE)
    add("attention.tiled.paged", nk.paged_attention, x(2, 4, 3, 128), *pages, kernel="tiled", on=("t4",))
    for kernel, on in (("stream", ("h100",)), ("decode", ALL[:3])):
        cache = x(2, 8, 1, 128), x(2, 2, 1500, 128), x(2, 2, 1500, 128)
        add(f"attention.{kernel}.dense", sdpa, *cache, kv_lengths=ints(1500, 700), kernel=kernel, on=on)
        add(f"attention.{kernel}.paged", nk.paged_attention, x(2, 8, 1, 128), *pages, kernel=kernel, on=on[:2])
    codes, step = [x(24, 16, 2, 128, dtype=FP8_E4M3)] * 2, {"cu_seqlens_q": ints(0, 1, 150), "k_scale": 0.5}
    add("attention.mixed.fp8", nk.paged_attention, x(152, 8, 128, dtype=F16), *codes, *pages[2:], **step, on=ALL)
    single = *[x(384, 1, 2, 128)] * 2, np.arange(384, dtype=I32)[::-1].reshape(2, 192).copy(), pages[3]
    add("attention.mixed.gather", nk.paged_attention, x(152, 8, 128), *single, cu_seqlens_q=ints(0, 1, 150))
    for dim, causal in ((64, False), (128, True)):
        large = [x(4, 2048 // dim, 4096, dim)] * 3
        add(f"attention.large.dim{dim}", sdpa, *large, causal=causal, grad=True, on=AMPERE, large=True)
    add("attention.decode.cluster", sdpa, x(1, 32, 1, 128), *[x(1, 8, 1024, 128)] * 2)
    add("attention.large.decode", sdpa, x(32, 32, 1, 128), *[x(32, 8, 8192, 128)] * 2, on=AMPERE, large=True)
    latent = x(2, 20, 1, 576, dtype=F16), x(6, 64, 576, dtype=F16), ints([4, 0, 2], [1, 5, 3]), ints(150, 70)
    for kernel, on in (("mla_wgmma", ("h100",)), ("mla_mma", ALL)):
        add(f"attention.{kernel}", nk.mla_attention, *latent, scale=0.1, kernel=kernel, on=on)
    angles = x(40, 32, dtype=F32), x(40, 32, dtype=F32)
    add("attention.rope", nk.rope, x(2, 3, 20, 64), *angles, grad=True, on=TURING)
    add("attention.rope.interleaved", nk.rope, x(1, 3, 2, 80), *angles, positions=ints(7, 3), interleaved=True)
    new = x(2, 2, 3, 128), x(2, 2, 3, 128), ints(4, 30)
    add("attention.append_kv", nk.append_kv, x(2, 2, 40, 128), x(2, 2, 40, 128), *new, on=TURING)
    packing = {"page_table": pages[2], "cu_seqlens": ints(0, 1, 6), "k_scale": 0.5}
    add("attention.append_kv.packed_fp8", nk.append_kv, *codes, *[x(7, 2, 128)] * 2, new[2], **packing, on=TURING)
    rotary: dict[str, Any] = {"q": x(2, 8, 3, 128), "cos": angles[0], "sin": angles[1]}
    add("attention.append_kv.rope", nk.append_kv, x(2, 2, 40, 128), x(2, 2, 40, 128), *new, **rotary, on=TURING)
    add("attention.append_kv.paged", nk.append_kv, *pages[:2], *new, page_table=pages[2])


def prefix_scans() -> None:
    rows = x(6, 700, dtype=F32)
    add("prefix.cumsum", nk.cumsum, rows, axis=1, grad=True, on=TURING)
    add("prefix.cumsum_long", nk.cumsum, x(100000, dtype=I32, low=-99, high=99))
    add("prefix.cummax_columns", nk.cummax, x(300, 40), axis=0, reverse=True, exclusive=True)
    add("prefix.narrow_rows", nk.cumsum, x(3000, 3, dtype=F32), axis=1, kernel="narrow")
    add("prefix.narrow_columns", nk.cumsum, x(3000, 5, dtype=F32), axis=0, kernel="narrow", on=TURING)
    add("prefix.logcumsumexp", nk.logcumsumexp, rows, axis=1)
    add("prefix.user_function", nk.associative_scan, affine, (rows, rows))
    add("prefix.matrices", nk.associative_scan, np.matmul, x(100, 2, 2, dtype=F32), axis=0, on=TURING)
    state: dict[str, Any] = {"initial_state": x(6, dtype=F32), "return_state": True}
    add("prefix.linear_recurrence", nk.linear_recurrence, rows, rows, **state, grad=True, on=TURING)
    add("prefix.complex", nk.linear_recurrence, *[x(2, 200, 8, dtype=np.complex64)] * 2, axis=1)
    add("prefix.large", nk.cumsum, x(1 << 26, dtype=F32), large=True)


def short_scans() -> None:
    packed: dict[str, Any] = {"cu_seqlens": ints(0, 33, 100), "return_state": True}
    filter = x(1, 100, 64), x(64, 4), x(64)
    add("conv1d.sliding", nk.causal_conv1d, *filter, activation="silu", grad=True, on=TURING)
    add("conv1d.varlen", nk.causal_conv1d, *filter, initial_state=x(2, 3, 64), **packed, grad=True)
    add("conv1d.direct", nk.causal_conv1d, *filter, activation="silu", kernel="direct", grad=True)
    add("conv1d.user_activation", nk.causal_conv1d, *filter, activation=leaky)

    def mamba1(length: int, dtype: Any = BF16, *, batch: int = 1, channels: int = 64) -> tuple[Random, ...]:
        tokens, projection = (batch, length, channels), x(batch, length, 16, dtype=dtype)
        dt, decay = x(*tokens, dtype=dtype, low=0, high=0.2), x(channels, 16, dtype=F32, high=0)
        return x(*tokens, dtype=dtype), dt, decay, projection, projection

    gates: dict[str, Any] = {"D": x(64, dtype=F32), "dt_bias": x(64, dtype=F32), "dt_softplus": True}
    add("selective.gated", nk.mamba1_scan, *mamba1(100), z=x(1, 100, 64), **gates, grad=True, on=ALL)
    add("selective.varlen", nk.mamba1_scan, *mamba1(100, F32), **packed, grad=True)
    add("selective.segments", nk.mamba1_scan, *mamba1(1024), grad=True)
    add("selective.step", nk.mamba1_scan, *mamba1(1), initial_state=x(1, 64, 16, dtype=F32), kernel="step", on=TURING)
    add("selective.large", nk.mamba1_scan, *mamba1(4096, batch=8, channels=4096), grad=True, large=True)


def linear_attention() -> None:
    def calls(batch: int, length: int, heads: int, dtype: Any = BF16) -> dict[str, Any]:
        tokens = (batch, length, heads)
        v, k = x(*tokens, 64, dtype=dtype), x(*tokens, 64, dtype=dtype, low=-0.15, high=0.15)
        gate, decay = x(*tokens, dtype=F32, low=0), x(*tokens, dtype=F32, low=-0.2, high=0)
        key_decay, rate = x(*tokens, 64, dtype=F32, low=-0.2, high=0), x(heads, dtype=F32, high=0)
        return {
            "mamba2": (nk.mamba2_scan, v, gate, rate, k, k),
            "mamba3": (nk.mamba3_scan, v, gate, rate, k, k, gate, x(*tokens, 16, dtype=F32)),
            "plain": (nk.linear_attention, k, k, v),
            "gla": (nk.linear_attention, k, k, v, key_decay),
            "delta": (nk.gated_delta_rule, k, k, v, decay, gate),
            "kda": (nk.gated_delta_rule, k, k, v, key_decay, gate),
            "rwkv7": (nk.rwkv7, k, key_decay, k, v, k, k),
        }

    small, prefix = calls(1, 80, 2), "linear_attention"
    for name, call in small.items():
        on = {"mamba2": ALL[:3], "delta": AMPERE}.get(name, ("h100",))
        add(f"{prefix}.chunked.{name}", *call, kernel="chunked", grad=True, on=on)
    for name in ("mamba2", "mamba3", "gla", "delta", "rwkv7"):
        on = {"mamba2": TURING}.get(name, ("t4",))
        add(f"{prefix}.recurrent.{name}", *calls(1, 24, 2, F32)[name], kernel="recurrent", grad=True, on=on)
    for name in ("mamba3", "delta", "kda", "rwkv7"):
        add(f"{prefix}.bf16x6.{name}", *calls(1, 80, 2, F32)[name], kernel="chunked_bf16x6", on=AMPERE)
    gates: dict[str, Any] = {
        "D": x(2, dtype=F32),
        "z": x(1, 80, 2, 64),
        "dt_bias": x(2, dtype=F32),
        "dt_softplus": True,
    }
    add(f"{prefix}.mamba2_gated", *small["mamba2"], **gates, grad=True)
    state = tuple(x(1, 2, *shape, dtype=F32) for shape in ((16,), (64, 64), (64,), (64,)))
    add(f"{prefix}.mamba3_state", *small["mamba3"], initial_state=state, return_state=True, grad=True)
    add(f"{prefix}.delta_varlen", *small["delta"], cu_seqlens=ints(0, 33, 80), return_state=True, grad=True)
    add(f"{prefix}.decode", *calls(2, 1, 2)["delta"], initial_state=x(2, 2, 64, 64, dtype=F32), return_state=True)
    slots: dict[str, Any] = {"state": x(3, 2, 64, 64, dtype=F32), "state_indices": ints(2, -1)}
    add(f"{prefix}.slots.step", *calls(2, 1, 2)["delta"], **slots, normalize_qk=True, on=TURING)
    add(f"{prefix}.slots.packed", *small["delta"], **slots, normalize_qk=True, cu_seqlens=ints(0, 33, 80))
    for name in ("mamba2", "delta"):
        add(f"{prefix}.segments.{name}", *calls(1, 2048, 1)[name])
    for name in ("mamba2", "gla", "delta"):
        add(f"{prefix}.large.{name}", *calls(4, 4096, 32)[name], grad=True, large=True)


def wide_keys() -> None:
    def qv(dtype: Any, length: int = 48, keys: int = 256) -> tuple[Random, Random]:
        return x(1, length, 2, keys, dtype=dtype, low=0, high=0.1), x(1, length, 1, 32, dtype=dtype)

    decay, bdh = x(2, dtype=F32, low=0.9), nk.recurrent_attention
    add("wide.triangle", bdh, *qv(F32), decay, kernel="triangle", grad=True, on=TURING)
    add("wide.triangle.bf16", nk.dense_causal_attention, *qv(BF16), kernel="triangle", grad=True)
    add("wide.panels", nk.dense_causal_attention, *qv(BF16, 128), decay, kernel="panels", grad=True, on=AMPERE)
    add("wide.recurrent", bdh, *qv(F32), decay, return_state=True, kernel="recurrent", grad=True, on=TURING)
    add("wide.varlen", bdh, *qv(BF16), decay, cu_seqlens=ints(0, 20, 48), grad=True)
    add("wide.rwkv8", nk.rwkv8, *qv(F32), x(2, 256, dtype=F32, low=0.9), grad=True)
    add("wide.rwkv8.recurrent", nk.rwkv8, *qv(BF16), x(2, 256, dtype=F32, low=0.9), kernel="recurrent", grad=True)
    add("wide.large", bdh, *qv(BF16, 4096, 2048), decay, return_state=True, grad=True, large=True)


def experts() -> None:
    def layer(tokens: int, dtype: Any = BF16) -> tuple[Random, ...]:
        routed = x(tokens, 2, dtype=F32), x(tokens, 2, dtype=I32, low=0, high=4)
        return x(tokens, 64, dtype=dtype), x(4, 96, 64, dtype=dtype), x(4, 64, 48, dtype=dtype), *routed

    grouped = x(200, 64), x(3, 96, 64), ints(0, 130, 130, 190), x(3, 96)
    add("experts.route", nk.route, x(20, 40), 4, on=TURING)
    add("experts.grouped_linear", nk.grouped_linear, *grouped, activation="relu", grad=True, on=AMPERE)
    add("experts.moe.one_token", nk.moe, *layer(1), on=TURING)
    add("experts.moe.prefill", nk.moe, *layer(200), on=TURING)
    quantized = grouped[0], Quantized("mxfp4", (3, 96, 64)), *grouped[2:]
    for kernel in ("decoding_wgmma", "decoding_mma", "decoding_gemv", "dequantized"):
        add(f"experts.quantized.{kernel}", nk.grouped_linear, *quantized, activation="silu", gated=True, kernel=kernel)
    add("experts.moe.float16", nk.moe, *layer(20, F16), on=TURING)


def pairs() -> None:
    def points(d: int, dtype: Any = F32) -> tuple[Random, Random]:
        return x(70, d, dtype=dtype), x(300, d, dtype=dtype)

    total = nk.kernel_sum
    add("pairs.cdist.simt", nk.cdist, *points(3), on=TURING)
    add("pairs.cdist.wgmma", nk.cdist, *points(40, F16), "cosine", kernel="wgmma")
    add("pairs.cdist.dot", nk.cdist, *points(20), "dot", on=TURING)
    add("pairs.sum.dmma", total, softplus, *points(3), args=(-0.5,), kernel="dmma")
    add("pairs.sum.simt", total, softplus, *points(9, F64), x(300, 12, dtype=F64), args=(-0.5,), on=AMPERE)
    add("pairs.sum.wgmma", total, softplus, *points(64), x(300, dtype=F32), args=(-0.1,), kernel="wgmma")


for family in (
    *(arrays, nn, gemm, experts, pairs, nearest, quantization, quantized_gemm, attention),
    *(prefix_scans, short_scans, linear_attention, wide_keys),
):
    family()
