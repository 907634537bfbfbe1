"""Attention's forward pass and decoding, in bfloat16, beside PyTorch's fused back ends and FlashInfer."""

import functools
import random
from collections.abc import Callable
from typing import Any

import numpy as np

import numbakern as nk
from numbakern.base.dtypes import FP8_E4M3
from numbakern.bench import State, Target, benchmark
from numbakern.bench.inputs import log_uniform
from numbakern.bench.peers import to_torch

_TOKENS, _MODEL_WIDTH = 16384, 2048
_HEADS, _KV_HEADS, _DEPTH, _PAGE_SIZE = 32, 8, 128, 16
_CACHES = ["32x8192", "1x65536"]
"""Sequences by keys."""
_TOLERANCE = 5e-3
"""About twice the RMS error of rounding the weights and the result to bfloat16."""
_CHECKED_QUERIES = 16


def _add_peers(
    state: State, q: nk.Array, k: nk.Array, v: nk.Array, *, causal: bool = False, cudnn: bool = True
) -> None:
    def on(backend: str) -> Callable[..., Any]:
        def attend(torch: Any, q: Any, k: Any, v: Any) -> Any:
            with torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, backend)):
                grouped = q.shape[1] != k.shape[1]
                return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=grouped)

        return attend

    if cudnn:
        state.torch_peer("cuDNN", on("CUDNN_ATTENTION"), q, k, v, tolerance=_TOLERANCE)
    state.torch_peer("FlashAttention-2", on("FLASH_ATTENTION"), q, k, v)


def check_last_queries(
    state: State, q: nk.Array, k: nk.Array, v: nk.Array, *, causal: bool = False, tolerance: float = _TOLERANCE
) -> None:
    """Those of the last head of the last sequence, against float64 on the host."""
    last = np.s_[-1:, -1:, -_CHECKED_QUERIES:]

    def pair(result: Any) -> tuple[Any, Any]:
        arrays = [nk.asnumpy(x).astype(np.float64) for x in (q[last], k[-1:, -1:], v[-1:, -1:])]
        with nk.options(backend="numpy"):
            want = nk.scaled_dot_product_attention(*arrays, causal=causal)
        return result[last], want

    state.check(pair, tolerance)


def _flash_attention_3(q: nk.Array, k: nk.Array, v: nk.Array, causal: bool, flashinfer: Any) -> Callable[[], Any]:
    """It takes one sequence, with tokens first, so the batch becomes more heads."""
    arrays = [to_torch(x).flatten(0, 1).transpose(0, 1).contiguous() for x in (q, k, v)]
    return lambda: flashinfer.single_prefill_with_kv_cache(*arrays, causal=causal, backend="fa3")


def prefill(state: State, shape: tuple[int, ...], causal: bool, *, cudnn: bool = True) -> list[nk.Array]:
    batch, heads, length, depth = shape
    q, k, v = (state.normal(shape, nk.bfloat16) for _ in range(3))
    state.flops = (2 if causal else 4) * batch * heads * length**2 * depth
    state.bytes = 4 * q.nbytes
    _add_peers(state, q, k, v, causal=causal, cudnn=cudnn)
    if cudnn and depth == _DEPTH:  # FlashInfer takes minutes to build each head size
        state.peer("FlashInfer FA3", functools.partial(_flash_attention_3, q, k, v, causal), needs="flashinfer")
    check_last_queries(state, q, k, v, causal=causal)
    return [q, k, v]


@benchmark(
    axes={"head_size": [64, 128, 256], "length": [1024, 4096, 16384], "causal": [False, True]},
    target=Target("Attention forward", floor=0.92, goal=1.1, worst=(0.75, 0.75)),
)
def forward(state: State) -> None:
    depth, length, causal = state["head_size"], state["length"], state["causal"]
    q, k, v = prefill(state, (max(_TOKENS // length, 1), _MODEL_WIDTH // depth, length, depth), causal)
    state.exec(lambda launch: nk.scaled_dot_product_attention(q, k, v, causal=causal))


def random_shape(seed: int) -> str:
    """Batch, heads, length and head size: any length from 256 to 16384, and about 2048 to 32768 tokens."""
    draw = random.Random(seed)
    length, tokens, heads = log_uniform(draw, 256, 16384), log_uniform(draw, 2048, 32768), log_uniform(draw, 4, 48)
    depth = (64, 80, 96, 128, 128, 256)[int(6 * draw.random())]
    return f"{max(round(tokens / length), 1)}x{heads}x{length}x{depth}" + ":causal" * (seed % 2)


def parsed(shape: str) -> tuple[tuple[int, ...], bool]:
    extents, _, causal = shape.partition(":")
    return tuple(map(int, extents.split("x"))), bool(causal)


@benchmark(
    axes={"shape": map(random_shape, range(20))},
    target=Target("Attention forward, random shapes", floor=0.92, goal=1.1, worst=(0.75, 0.75)),
    tunable=False,
)
def random_shapes(state: State) -> None:
    shape, causal = parsed(state["shape"])
    q, k, v = prefill(state, shape, causal)
    state.exec(lambda launch: nk.scaled_dot_product_attention(q, k, v, causal=causal))


@benchmark(axes={"length": [131072]})
def long_context(state: State) -> None:
    """Four causal heads, whose scores alone would take 128 GiB."""
    q, k, v = prefill(state, (1, 4, state["length"], _DEPTH), causal=True)
    state.exec(lambda launch: nk.scaled_dot_product_attention(q, k, v, causal=True), batched=False)


def _operands(state: State, batch: int, keys: int, queries: int = 1) -> list[nk.Array]:
    sizes = (_HEADS, queries), (_KV_HEADS, keys), (_KV_HEADS, keys)
    return [state.normal((batch, *size, _DEPTH), nk.bfloat16) for size in sizes]


def _decoding(state: State) -> list[nk.Array]:
    q, k, v = _operands(state, *state.extents())
    state.bytes = 2 * q.nbytes + k.nbytes + v.nbytes
    check_last_queries(state, q, k, v)
    return [q, k, v]


@benchmark(axes={"shape": _CACHES}, target=Target("Decode, dense", floor=0.9, goal=1.05))
def decode(state: State) -> None:
    q, k, v = _decoding(state)
    _add_peers(state, q, k, v)
    state.exec(lambda launch: nk.scaled_dot_product_attention(q, k, v))


@benchmark(axes={"shape": _CACHES}, target=Target("Decode, paged", floor=0.9, goal=1.05))
def decode_paged(state: State) -> None:
    """The pages are shuffled. The peers read the same keys from a dense cache."""
    q, k, v = _decoding(state)
    _add_peers(state, q, k, v)
    batch, keys = state.extents()
    pages, lengths = _in_pages(k, v), _lengths(*[keys] * batch)
    state.exec(lambda launch: nk.paged_attention(q, *pages, lengths))


@benchmark(axes={"shape": ["48x8192", "5x32768", "256x1024", "1x4096"]})
def decode_ragged(state: State) -> None:
    """Shuffled pages, of which the last sequence fills its room and the others a random part of theirs."""
    q, k, v = _decoding(state)
    batch, keys = state.extents()
    counts = np.append(np.random.default_rng(0).integers(1, keys, batch - 1), keys).astype(np.int32)
    state.bytes = 2 * q.nbytes + int(counts.sum()) * (k.nbytes + v.nbytes) // (batch * keys)
    pages, lengths = _in_pages(k, v), nk.asarray(counts)
    state.exec(lambda launch: nk.paged_attention(q, *pages, lengths))


@benchmark(axes={"shape": _CACHES}, target=Target("Decode from an fp8 cache", floor=1.55, goal=1.9), tunable=False)
def decode_fp8(state: State) -> None:
    """Shuffled pages of e4m3, beside the same of bfloat16."""
    (q, k, v), (batch, keys) = _operands(state, *state.extents()), state.extents()
    halves, codes, lengths = _in_pages(k, v), _in_pages(k, v, dtype=FP8_E4M3), _lengths(*[keys] * batch)
    state.bytes = 2 * q.nbytes + codes[0].nbytes + codes[1].nbytes
    state.peer("Our bfloat16 cache", lambda: lambda: nk.paged_attention(q, *halves, lengths))
    _check_on_host(state, q, *codes, lengths)
    state.exec(lambda launch: nk.paged_attention(q, *codes, lengths))


@benchmark(
    axes={"shape": ["32x8192x1", "4x4096x2048"]}, target=Target("Pages of 1 token", floor=0.8, goal=0.95), tunable=False
)
def pages_of_one(state: State) -> None:
    """Sequences by keys by queries, with every token at a random place."""
    (q, k, v), (batch, keys, _) = _operands(state, *state.extents()), state.extents()
    usual, single, lengths = _in_pages(k, v), _in_pages(k, v, page_size=1), _lengths(*[keys] * batch)
    state.peer("Our pages of 16", lambda: lambda: nk.paged_attention(q, *usual, lengths), tolerance=_TOLERANCE)
    check_last_queries(state, q, k, v, causal=True)
    state.exec(lambda launch: nk.paged_attention(q, *single, lengths))


@benchmark(
    axes={"keys": [1024, 4096]},
    target=Target("512 prefill tokens and 63 decodes, packed", floor=1, goal=1.2),
    tunable=False,
)
def mixed_step(state: State) -> None:
    """63 sequences decode, and the last has a chunk of its prompt."""
    decodes, chunk, keys = 63, 512, state["keys"]
    _, k, v = _operands(state, decodes + 1, keys)
    q, (*pages, table) = state.normal((decodes + chunk, _HEADS, _DEPTH), nk.bfloat16), _in_pages(k, v)
    lengths, starts = _lengths(*[keys] * (decodes + 1)), _lengths(*range(decodes + 1), decodes + chunk)
    decoding = q[:decodes, :, None], *pages, table[:decodes], lengths[:decodes]
    prefill = q[decodes:].swapaxes(0, 1)[None], *pages, table[decodes:], lengths[decodes:]

    def apart() -> Any:
        return nk.paged_attention(*decoding), nk.paged_attention(*prefill)

    def pair(result: Any) -> tuple[Any, Any]:
        decoded, filled = map(nk.asnumpy, apart())
        return result, np.concatenate([decoded[:, :, 0], filled[0].swapaxes(0, 1)])

    state.peer("Our two separate calls", lambda: apart)
    state.check(pair, _TOLERANCE)
    state.exec(lambda launch: nk.paged_attention(q, pages[0], pages[1], table, lengths, cu_seqlens_q=starts))


@benchmark(axes={"tokens": [1, 4096]}, tunable=False)
def append_with_rope(state: State) -> None:
    """q, k and v are slices of one product."""
    tokens, rotated = state["tokens"], _HEADS + _KV_HEADS
    x = state.normal((1, tokens, rotated + _KV_HEADS, _DEPTH), nk.bfloat16).swapaxes(1, 2)
    q, k, v, qk = x[:, :_HEADS], x[:, _HEADS:rotated], x[:, rotated:], x[:, :rotated]
    cos, sin = (state.normal((tokens, _DEPTH // 2), np.float32) for _ in range(2))
    cache, start = (nk.empty(k.shape, dtype=k.dtype), nk.empty(k.shape, dtype=k.dtype)), _lengths(0)

    def apart() -> Any:
        y = nk.rope(qk, cos, sin)
        nk.append_kv(*cache, y[:, _HEADS:], v, start)
        return y[:, :_HEADS]

    state.bytes = 2 * x.nbytes + cos.nbytes + sin.nbytes
    state.peer("Our two separate calls", lambda: apart, tolerance=_TOLERANCE)
    state.exec(lambda launch: nk.append_kv(*cache, k, v, start, q=q, cos=cos, sin=sin))


def _check_on_host(state: State, q: nk.Array, k: nk.Array, v: nk.Array, table: nk.Array, lengths: nk.Array) -> None:
    """The last head of the last sequence, from its pages."""

    def pair(result: Any) -> tuple[Any, Any]:
        arrays = [nk.asnumpy(x) for x in (q[-1:, -1:], k[:, :, -1:], v[:, :, -1:], table[-1:], lengths[-1:])]
        with nk.options(backend="numpy"):
            return result[-1:, -1:], nk.paged_attention(arrays[0].astype(np.float64), *arrays[1:])

    state.check(pair, _TOLERANCE)


def _lengths(*values: int) -> nk.Array:
    return nk.asarray(np.array(values, np.int32))


def _in_pages(
    k: nk.Array, v: nk.Array, page_size: int = _PAGE_SIZE, dtype: Any = nk.bfloat16
) -> tuple[nk.Array, nk.Array, nk.Array]:
    batch, _, keys, _ = k.shape
    count = batch * keys // page_size
    table = nk.asarray(np.random.default_rng(0).permutation(count).astype(np.int32).reshape(batch, -1))
    k_pages, v_pages = (nk.empty((count, page_size, _KV_HEADS, _DEPTH), dtype=dtype) for _ in range(2))
    nk.append_kv(k_pages, v_pages, k, v, 0, page_table=table)
    return k_pages, v_pages, table
