"""The gradients of `scaled_dot_product_attention` and `varlen_attention`.

Their backward ops take the arguments and results of a forward call, which checked them. Each returns the gradients of
`q`, `k` and `v`, in the result's dtype, and then that of any `sinks`, in the lse's.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from numbakern.arrays.reductions.lowering import lower_reduction
from numbakern.attention import checks, reference
from numbakern.attention.backward.launches import BackwardOperands, BackwardProblem
from numbakern.attention.backward.plans import Bf16x6, Mma, Tiled
from numbakern.attention.backward.wgmma_plans import Wgmma
from numbakern.attention.checks import indexed_op
from numbakern.attention.kv_scales import FP8
from numbakern.attention.launches import launch_if_empty, with_unused_key
from numbakern.attention.op import DENSE, PACKED, scaled_dot_product_attention, varlen_attention
from numbakern.attention.problem import Operands, Problem, as_one_batch, pose
from numbakern.attention.settings import Settings, as_settings
from numbakern.base import dtypes
from numbakern.call import copies
from numbakern.call.declaration import Arguments
from numbakern.call.gradient import Backward, Rule
from numbakern.call.op import Op
from numbakern.call.program import Program
from numbakern.call.staging import copy_back, stand_in
from numbakern.call.view import Spec, View

KERNELS = (Wgmma(), Mma(), Bf16x6(), Tiled())

_INPUTS = ("q", "k", "v")
_DIFFERENTIATED = (*_INPUTS, "sinks")
_SCALES = ("k_scale", "v_scale")
_SETTINGS = ("causal", "window", "scale", "softcap", "score_mod", "return_lse", "precision")
_COMMON = ("q", "k", "v", "result", "statistics", "d_result", "d_lse?")


def _check(q: View, k: View, v: View, result: View, *rest: Any, packed: bool = False, **_: Any) -> Any:
    d_result, d_lse, sinks = rest[1:4]
    lse = Spec(q.shape[1::-1] if packed else q.shape[:3], dtypes.computed_as(result.dtype))
    for name, cotangent, like in (("d_result", d_result, result), ("d_lse", d_lse or lse, lse)):
        if (cotangent.shape, cotangent.dtype) != (like.shape, like.dtype):
            found = f"{name} has shape {cotangent.shape} and dtype {cotangent.dtype}"
            raise ValueError(f"{found}; expected {like.shape} and {like.dtype}, as the forward pass gave")
    return *(Spec(view.shape, result.dtype) for view in (q, k, v)), *([Spec(sinks.shape, lse.dtype)] if sinks else [])


def _lower(
    program: Program, gradients: Any, *views: Any, settings: Settings, deterministic: bool, packed: bool = False
) -> None:
    q, k, v, result, statistics, d_result, d_lse, sinks, *extras = views
    dtype = settings.working_dtype(result.dtype)
    if dtype != result.dtype:
        result, d_lse = (view and copies.contiguous(program, view, dtype) for view in (result, d_lse))
    found = [stand_in(program, view, dtype) for view in gradients[:3]]
    sink_terms = sinks and program.scratch(q.shape[:3], dtypes.computed_as(dtype))

    def dispatch(posed: Problem, forward: Operands, *targets: View) -> None:
        problem = BackwardProblem(**vars(posed), deterministic=deterministic)
        program.dispatch(KERNELS, problem, BackwardOperands(forward, d_result, d_lse, sink_terms, *targets))

    posed, forward = pose(Operands(result, None, statistics, q, k, v, settings, *extras)._replace(sinks=sinks), packed)
    if not launch_if_empty(program, posed, forward, ((view, 0) for view in (*found, sink_terms))):
        dispatch(posed, forward, *found)
    elif sinks and posed.batch and q.size:
        posed, forward = pose(with_unused_key(program, posed, forward), packed)
        dispatch(posed, forward, found[0], *(program.scratch(view.shape, dtype) for view in (forward.k, forward.v)))
    copy_back(program, *zip(gradients[:3], found, strict=True))
    if sinks:
        lower_reduction(program, "sum", gradients[3], sink_terms, (0, 2))


def _lower_packed(program: Program, gradients: Any, *views: Any, settings: Settings, deterministic: bool) -> None:
    given = *map(as_one_batch, views[: len(_COMMON)]), views[len(_COMMON)], None, *views[len(_COMMON) + 1 :]
    _lower(
        program,
        [*map(as_one_batch, gradients[:3]), *gradients[3:]],
        *given,
        settings=settings,
        deterministic=deterministic,
        packed=True,
    )


DENSE_BACKWARD = indexed_op(
    "scaled_dot_product_attention_backward",
    (*_COMMON, "sinks?", "mask?", "q_lengths?", "kv_lengths?"),
    _check,
    reference.dense_backward,
    _lower,
    check_values=checks.check_lengths,
)
PACKED_BACKWARD = indexed_op(
    "varlen_attention_backward",
    (*_COMMON, "sinks?", "cu_seqlens_q", "cu_seqlens_k"),
    partial(_check, packed=True),
    reference.packed_backward,
    _lower_packed,
    check_values=checks.check_starts,
)


def _attend(op: Op, extras: tuple[str, ...], given: Arguments) -> tuple[Any, tuple[Any, ...]]:
    """Each query's statistics are saved. Its lse would not do, as a huge row_max rounds the rest of it away."""
    settings = as_settings(*(given[name] for name in _SETTINGS))._replace(return_statistics=True)
    result, lse, statistics = settings.among(
        op(*(given[name] for name in (*_INPUTS, *extras, *_SCALES)), settings=settings)
    )
    return (result, lse) if settings.return_lse else result, (statistics,)


def _attention(op: Op, extras: tuple[str, ...], step: Backward) -> dict[str, Any]:
    given = step.arguments
    settings = as_settings(*(given[name] for name in _SETTINGS))
    result, cotangents = settings.among(step.result)[0], settings.among(step.cotangent)[:2]
    arrays = *(given[name] for name in _INPUTS), result, *step.saved, *cotangents, *(given[name] for name in extras)
    return dict(zip(_DIFFERENTIATED, op(*arrays, settings=settings, deterministic=step.deterministic), strict=False))


def _refuses(arguments: Arguments) -> str | None:
    if getattr(arguments["k"], "dtype", None) in FP8:
        return f"k has dtype {arguments['k'].dtype}; expected 16 bits or more, as a cache of fp8 has no gradient"
    return None if arguments["score_mod"] is None else "score_mod is given; expected None, or an additive mask instead"


def _attention_rule(op: Callable[..., Any], attend: Op, pull_back: Op, *extras: str) -> Rule:
    passes = partial(_attention, pull_back, extras), partial(_attend, attend, extras)
    return Rule(op, _DIFFERENTIATED, *passes, _refuses, unread=("state",), saved_shape=lambda q: (*q[:-1], 2))


RULES = (
    _attention_rule(scaled_dot_product_attention, DENSE, DENSE_BACKWARD, "sinks", "mask", "q_lengths", "kv_lengths"),
    _attention_rule(varlen_attention, PACKED, PACKED_BACKWARD, "sinks", "cu_seqlens_q", "cu_seqlens_k"),
)
