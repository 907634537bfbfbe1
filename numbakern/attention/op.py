"""`scaled_dot_product_attention`, `varlen_attention` and `paged_attention`."""

import math
from collections.abc import Callable
from typing import Any

from numbakern.attention import checks, reference
from numbakern.attention.checks import check_indices, check_page_table, count_sequences, indexed_op
from numbakern.attention.decode.plans import Decode, Mixed, Stream
from numbakern.attention.kv_scales import CACHE_DTYPES, FP8, NO_SCALES, check_scale, result_dtype, split_scales
from numbakern.attention.launches import launch_if_empty, with_unused_key
from numbakern.attention.params import LONGEST
from numbakern.attention.prefill.plans import Bf16x6Mma, Bf16x6Wgmma, Dmma, Mma, Tiled, Wgmma
from numbakern.attention.problem import Operands, as_one_batch, pose
from numbakern.attention.settings import Settings, as_settings
from numbakern.base import dtypes
from numbakern.call.declaration import declare, second_result_if
from numbakern.call.op import Op
from numbakern.call.program import Program
from numbakern.call.staging import copy_back, stand_in
from numbakern.call.view import Spec, View
from numbakern.runtime.array import Array

KERNELS = (Mixed(), Stream(), Decode(), Wgmma(), Mma(), Bf16x6Wgmma(), Bf16x6Mma(), Dmma(), Tiled())
LARGEST_HEAD = 512
_WITH_LSE = second_result_if("return_lse")


@declare(lambda q, v: [(*q[:3], v[3]), q[:3]], structure=_WITH_LSE, autocast=("q", "k", "v"))
def scaled_dot_product_attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool = False,
    mask: Any = None,
    window: Any = None,
    scale: float | None = None,
    softcap: float | None = None,
    q_lengths: Any = None,
    kv_lengths: Any = None,
    score_mod: Any = None,
    sinks: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    return_lse: bool = False,
    precision: str = "highest",
    out: Any = None,
    stream: Any = None,
) -> Any:
    """`softmax(q @ k.mT * scale) @ v`, with no S×S buffer.

    `q` is (B, Hq, Sq, D), `k` is (B, Hkv, Sk, D) and `v` is (B, Hkv, Sk, Dv), where Hq is a multiple of Hkv. The
    result is (B, Hq, Sq, Dv). `return_lse` adds the natural log of each softmax's denominator, (B, Hq, Sq).

    `q_lengths` and `kv_lengths`, (B,), say how much of each sequence is real. Query i stands at key position
    `i + kv_length - q_length`. `causal` hides the keys after that position, and `window=(left, right)` those further
    from it than that. A query that sees no key gives zeros.

    A score is scaled (by D^-½ unless `scale` is given), capped to `softcap * tanh(score / softcap)`, passed through
    `score_mod(score, batch, head, q_index, k_index)`, which is compiled in, and masked. `q_index` is the query's
    position. `mask` broadcasts to (B, Hq, Sq, Sk): True admits a key, and a float is added to the score.

    `sinks`, (Hq,), is one more logit in each of a head's softmaxes, with a value of zero. It is neither scaled nor
    capped, and it counts in the lse.

    `k` and `v` may both be of one fp8 dtype, which is read as it is stored. The keys and values are then those codes
    times `k_scale` and `v_scale`, each a number or (Hkv,), and the result has the dtype of `q`.

    `precision` is as in `matmul`: it permits float32 products that are less exact than a plain loop's.

    An `out` that is a (B, Sq, Hq, Dv) array with its middle axes swapped is written with no copy.

    >>> q, v = np.zeros((1, 1, 3, 4)), np.array([2.0, 4.0, 6.0]).reshape(1, 1, 3, 1)
    >>> nk.scaled_dot_product_attention(q, q, v, causal=True).ravel()  # equal scores give running means
    array([2., 3., 4.])
    """
    scales, numbers = split_scales(k_scale, v_scale)
    settings = as_settings(causal, window, scale, softcap, score_mod, return_lse, precision, numbers)
    operands = q, k, v, sinks, mask, q_lengths, kv_lengths, *scales
    if not settings.return_lse and _lies_by_tokens(out, q, v):
        _DENSE_BY_TOKENS(*operands, out=out.swapaxes(1, 2), stream=stream, settings=settings)
        return out
    return DENSE(*operands, out=out, stream=stream, settings=settings)


@declare(lambda q, v: [(*q[:2], v[2]), (q[1], q[0])], structure=_WITH_LSE, autocast=("q", "k", "v"))
def varlen_attention(
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    *,
    causal: bool = False,
    window: Any = None,
    scale: float | None = None,
    softcap: float | None = None,
    score_mod: Any = None,
    sinks: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    return_lse: bool = False,
    precision: str = "highest",
    out: Any = None,
    stream: Any = None,
) -> Any:
    """`scaled_dot_product_attention` of sequences that are packed end to end.

    `q` is (Tq, Hq, D), `k` is (Tk, Hkv, D) and `v` is (Tk, Hkv, Dv). Sequence b has the tokens from `cu_seqlens[b]`
    up to `cu_seqlens[b + 1]`. The result is (Tq, Hq, Dv), with zeros after the last sequence, and the lse (Hq, Tq).

    >>> q, v = np.zeros((3, 1, 4)), np.array([2.0, 4.0, 9.0]).reshape(3, 1, 1)
    >>> nk.varlen_attention(q, q, v, [0, 2, 3], [0, 2, 3]).ravel()  # equal scores give each sequence's mean
    array([3., 3., 9.])
    """
    scales, numbers = split_scales(k_scale, v_scale)
    settings = as_settings(causal, window, scale, softcap, score_mod, return_lse, precision, numbers)
    return PACKED(q, k, v, sinks, cu_seqlens_q, cu_seqlens_k, *scales, out=out, stream=stream, settings=settings)


@declare(lambda q, v_pages: [(*q[:-1], v_pages[3]), q[:3] if len(q) == 4 else (q[1], q[0])], structure=_WITH_LSE)
def paged_attention(
    q: Any,
    k_pages: Any,
    v_pages: Any,
    page_table: Any,
    kv_lengths: Any,
    *,
    causal: bool = True,
    mask: Any = None,
    window: Any = None,
    scale: float | None = None,
    softcap: float | None = None,
    q_lengths: Any = None,
    cu_seqlens_q: Any = None,
    score_mod: Any = None,
    sinks: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    return_lse: bool = False,
    precision: str = "highest",
    out: Any = None,
    stream: Any = None,
) -> Any:
    """`scaled_dot_product_attention` over a cache that is kept in pages.

    `q` is (B, Hq, Sq, D), `k_pages` is (P, page_size, Hkv, D) and `v_pages` is (P, page_size, Hkv, Dv). Key j of
    sequence b is in slot `j % page_size` of page `page_table[b, j // page_size]`, for j below `kv_lengths[b]`.

    With `cu_seqlens_q`, (B + 1,), the queries are packed as in `varlen_attention`, so that sequences which prefill and
    sequences which decode share the call. `q` is then (T, Hq, D), the result (T, Hq, Dv), and the lse (Hq, T).

    >>> k_pages, v_pages = np.zeros((3, 2, 1, 1)), np.arange(6.0).reshape(3, 2, 1, 1)
    >>> nk.paged_attention(np.ones((1, 1, 1, 1)), k_pages, v_pages, [[2, 0]], [3])  # the mean of 4, 5 and 0
    array([[[[3.]]]])
    """
    scales, numbers = split_scales(k_scale, v_scale)
    settings = as_settings(causal, window, scale, softcap, score_mod, return_lse, precision, numbers)
    operands = q, k_pages, v_pages, sinks, page_table, kv_lengths
    if cu_seqlens_q is None:
        return PAGED(*operands, mask, q_lengths, *scales, out=out, stream=stream, settings=settings)
    if mask is not None or q_lengths is not None:
        raise TypeError(f"{'q_lengths' if mask is None else 'mask'} is given; expected None, as the queries are packed")
    return _PAGED_PACKED(*operands, cu_seqlens_q, *scales, out=out, stream=stream, settings=settings)


def _lies_by_tokens(out: Any, q: Any, v: Any) -> bool:
    """Whether `out` has the result's shape, and holds each token's heads side by side."""
    if not (isinstance(out, Array) and isinstance(q, Array) and isinstance(v, Array) and out.ndim == 4):
        return False
    return out.shape == q.shape[:-1] + v.shape[-1:] and out.strides[1] < out.strides[2]


def _check_heads(
    views: dict[str, View],
    sinks: View | None,
    layouts: tuple[str, str],
    kv_axis: int,
    lse_shape: Any,
    settings: Settings,
    scales: Any,
) -> Any:
    """The checks that every layout shares. `layouts` spell the axes of q and of k, and `kv_axis` is k's of heads."""
    for (name, view), layout in zip(views.items(), (*layouts, layouts[1] + "v"), strict=True):
        dtypes.require_dtype(name, view.dtype, dtypes.FLOATS if name == "q" else CACHE_DTYPES)
        if view.ndim != layout.count(",") + 1:
            raise ValueError(f"{name} has shape {view.shape}; expected ({layout})")
        if not 1 <= view.shape[-1] <= LARGEST_HEAD:
            raise ValueError(f"{name} has shape {view.shape}; expected a head size from 1 to {LARGEST_HEAD}")
    (_, k_name, v_name), (q, k, v) = views, views.values()
    if k.dtype != v.dtype and (k.dtype in FP8 or v.dtype in FP8):
        raise TypeError(f"{v_name} has dtype {v.dtype}; expected {k.dtype}, as {k_name} has, since one is of fp8")
    if k.shape[-1] != q.shape[-1]:
        raise ValueError(
            f"{k_name} has shape {k.shape}; expected a head size of {q.shape[-1]}, as q has shape {q.shape}"
        )
    if v.shape[:-1] != k.shape[:-1]:
        raise ValueError(f"{v_name} has shape {v.shape}; expected it to start with {k.shape[:-1]}, as {k_name} does")
    heads, kv_heads = q.shape[1], k.shape[kv_axis]
    if heads % kv_heads if kv_heads else heads:
        raise ValueError(f"{k_name} has {kv_heads} heads; expected a number that divides the {heads} heads of q")
    check_scale("k_scale", scales[0], settings.kv_scales[0], k, kv_heads)
    check_scale("v_scale", scales[1], settings.kv_scales[1], v, kv_heads)
    if sinks is not None:
        dtypes.require_dtype("sinks", sinks.dtype, dtypes.FLOATS)
        if sinks.shape != (heads,):
            raise ValueError(f"sinks has shape {sinks.shape}; expected {(heads,)}, a logit for each head of q")
    _check_tokens("q", q.shape[0 if q.ndim == 3 else 2] * (heads // max(kv_heads, 1)))
    result = Spec((*q.shape[:-1], v.shape[-1]), result_dtype(q, k, v))
    statistics = Spec((*q.shape[:-1], 2), dtypes.computed_as(settings.working_dtype(result.dtype)))
    return settings.returned(result, Spec(lse_shape, dtypes.computed_as(result.dtype)), statistics)


def _check_tokens(name: str, count: int) -> None:
    if count >= LONGEST:
        raise ValueError(f"{name} has {count} rows for each head of keys; expected fewer than {LONGEST}")


def _check_extras(q: View, keys: int, mask: View | None, q_lengths: View | None, kv_lengths: View | None) -> None:
    if mask is not None:
        if mask.dtype not in (dtypes.BOOL, *dtypes.FLOATS):
            raise TypeError(f"mask has dtype {mask.dtype}; expected bool, where True admits a key, or floats to add")
        mask.broadcast_to((*q.shape[:3], keys), "mask")
    check_indices("q_lengths", q_lengths, q.shape[:1], "a length for each sequence")
    check_indices("kv_lengths", kv_lengths, q.shape[:1], "a length for each sequence")


def _check_dense(
    q: View,
    k: View,
    v: View,
    sinks: Any,
    mask: Any,
    q_lengths: Any,
    kv_lengths: Any,
    *,
    settings: Settings,
    scales: Any,
) -> Any:
    specs = _check_heads(
        {"q": q, "k": k, "v": v}, sinks, ("B, Hq, Sq, D", "B, Hkv, Sk, D"), 1, q.shape[:3], settings, scales
    )
    if k.shape[0] != q.shape[0]:
        raise ValueError(f"k has shape {k.shape}; expected a batch of {q.shape[0]}, as q has shape {q.shape}")
    _check_tokens("k", k.shape[2])
    _check_extras(q, k.shape[2], mask, q_lengths, kv_lengths)
    return specs


def _check_dense_by_tokens(*views: Any, **settings: Any) -> Spec:
    result = _check_dense(*views, **settings)
    batch, heads, tokens, head_dim_v = result.shape
    return Spec((batch, tokens, heads, head_dim_v), result.dtype)


def _check_packed(
    q: View, k: View, v: View, sinks: Any, cu_seqlens_q: View, cu_seqlens_k: View, *, settings: Settings, scales: Any
) -> Any:
    specs = _check_heads(
        {"q": q, "k": k, "v": v}, sinks, ("Tq, Hq, D", "Tk, Hkv, D"), 1, q.shape[1::-1], settings, scales
    )
    _check_tokens("k", k.shape[0])
    count_sequences("cu_seqlens_q", cu_seqlens_q)
    count_sequences("cu_seqlens_k", cu_seqlens_k)
    if cu_seqlens_k.shape != cu_seqlens_q.shape:
        raise ValueError(
            f"cu_seqlens_k has shape {cu_seqlens_k.shape}; expected {cu_seqlens_q.shape}, as cu_seqlens_q has"
        )
    return specs


def _check_paged(
    q: View,
    k: View,
    v: View,
    sinks: Any,
    page_table: View,
    kv_lengths: View,
    mask: Any,
    q_lengths: Any,
    *,
    settings: Settings,
    scales: Any = NO_SCALES,
) -> Any:
    views = {"q": q, "k_pages": k, "v_pages": v}
    specs = _check_heads(views, sinks, ("B, Hq, Sq, D", "P, page_size, Hkv, D"), 2, q.shape[:3], settings, scales)
    check_page_table(page_table, q.shape[0])
    _check_tokens("page_table", page_table.shape[1] * k.shape[1])
    _check_extras(q, page_table.shape[1] * k.shape[1], mask, q_lengths, kv_lengths)
    return specs


def _check_paged_packed(q: View, k: View, v: View, sinks: Any, *rest: View, settings: Settings, scales: Any) -> Any:
    views, (page_table, kv_lengths, cu_seqlens_q) = {"q": q, "k_pages": k, "v_pages": v}, rest
    specs = _check_heads(views, sinks, ("T, Hq, D", "P, page_size, Hkv, D"), 2, q.shape[1::-1], settings, scales)
    batch = count_sequences("cu_seqlens_q", cu_seqlens_q)
    check_page_table(page_table, batch)
    _check_tokens("page_table", page_table.shape[1] * k.shape[1])
    check_indices("kv_lengths", kv_lengths, (batch,), "a length for each sequence")
    return specs


def _check_paged_values(
    q: Any, k: Any, v: Any, sinks: Any, table: Any, kv_lengths: Any, *rest: Any, settings: Settings, **_: Any
) -> None:
    checks.check_pages(q, k, table, rest[-1], kv_lengths, settings.window[0])


def _lower(
    program: Program, results: Any, q: View, k: View, v: View, sinks: Any, *rest: Any, settings: Settings, scales: Any
) -> None:
    """`rest` are the fields of `Operands` from the mask on."""
    operands = Operands(*settings.among(results), q, k, v, settings, *rest)
    dispatch(program, operands._replace(sinks=sinks, kv_scales=scales), packed=False)


def _lower_packed(program: Program, results: Any, *views: View, settings: Settings, scales: Any) -> None:
    o, lse, statistics, q, k, v = map(as_one_batch, (*settings.among(results), *views[:3]))
    operands = Operands(
        o, lse, statistics, q, k, v, settings, None, views[4], views[5], sinks=views[3], kv_scales=scales
    )
    dispatch(program, operands, packed=True)


def _lower_paged(
    program: Program, results: Any, q: View, k: View, v: View, *rest: Any, settings: Settings, scales: Any = NO_SCALES
) -> None:
    """`rest` are the sinks, the table and the lengths, and then `mask` and `q_lengths`, or only `cu_seqlens_q`."""
    (sinks, table, kv_lengths), packed = rest[:3], q.ndim == 3
    o, lse, statistics, q = (as_one_batch(view) if packed else view for view in (*settings.among(results), q))
    extras = None if packed else rest[3], rest[-1], kv_lengths, table, sinks, scales
    dispatch(program, Operands(o, lse, statistics, q, k.swapaxes(1, 2), v.swapaxes(1, 2), settings, *extras), packed)


def dispatch(program: Program, operands: Operands, packed: bool, kernels: Any = KERNELS) -> None:
    results, dtype = operands[:2], operands.settings.working_dtype(operands.o.dtype)
    o, lse = stand_in(program, operands.o, dtype), stand_in(program, operands.lse, dtypes.computed_as(dtype))
    problem, operands = pose(operands._replace(o=o, lse=lse), packed)
    if not launch_if_empty(program, problem, operands, zip(operands[:3], (0, -math.inf, -math.inf), strict=True)):
        program.dispatch(kernels, problem, operands)
    elif operands.sinks and problem.batch and o.size:
        program.dispatch(kernels, *pose(with_unused_key(program, problem, operands), packed))
    copy_back(program, *zip(results, (o, lse), strict=True))


def _attention_op(name: str, operands: tuple[str, ...], *parts: Callable[..., Any], check_values: Any) -> Op:
    """An `Op` whose last two operands are the scales. Its parts get those by the keyword `scales`."""

    def with_scales(part: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *given, settings: part(*given[:-2], settings=settings, scales=given[-2:])

    operands = *operands, "k_scale?", "v_scale?"
    return indexed_op(name, operands, *map(with_scales, parts), check_values=with_scales(check_values))


DENSE = _attention_op(
    "scaled_dot_product_attention",
    ("q", "k", "v", "sinks?", "mask?", "q_lengths?", "kv_lengths?"),
    _check_dense,
    reference.dense,
    _lower,
    check_values=checks.check_lengths,
)
_DENSE_BY_TOKENS = _attention_op(
    DENSE.name,
    DENSE.operands[:-2],
    _check_dense_by_tokens,
    lambda *arrays, **settings: reference.dense(*arrays, **settings).swapaxes(1, 2),
    lambda program, result, *views, **settings: _lower(program, result.swapaxes(1, 2), *views, **settings),
    check_values=checks.check_lengths,
)
PACKED = _attention_op(
    "varlen_attention",
    ("q", "k", "v", "sinks?", "cu_seqlens_q", "cu_seqlens_k"),
    _check_packed,
    reference.packed,
    _lower_packed,
    check_values=checks.check_starts,
)
PAGED = _attention_op(
    "paged_attention",
    ("q", "k_pages", "v_pages", "sinks?", "page_table", "kv_lengths", "mask?", "q_lengths?"),
    _check_paged,
    reference.paged,
    _lower_paged,
    check_values=_check_paged_values,
)
_PAGED_PACKED = _attention_op(
    PAGED.name,
    (*PAGED.operands[:6], "cu_seqlens_q"),
    _check_paged_packed,
    reference.paged,
    _lower_paged,
    check_values=_check_paged_values,
)
