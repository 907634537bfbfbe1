"""The backward passes of the attention ops. They take the arguments and results of a forward call, which checked them.

Each returns the gradients of `q`, `k` and `v`, in the result's dtype.
"""

from functools import partial
from typing import Any

from numbakern.attention.backward import reference
from numbakern.attention.backward.plans.sweeps import Mma, Tiled
from numbakern.attention.backward.plans.wgmma import Wgmma
from numbakern.attention.backward.problem import Operands, Problem
from numbakern.attention.flash import problem as flash
from numbakern.attention.flash import values
from numbakern.attention.flash.lowering import has_keys, pose
from numbakern.attention.flash.rule import Rule
from numbakern.call import copies
from numbakern.call.op import Op
from numbakern.call.program import Program
from numbakern.call.view import Spec, View

KERNELS = (Wgmma(), Mma(), Tiled())

_COMMON = ("q", "k", "v", "result", "statistics", "d_result", "d_lse?")


def _check(q: View, k: View, v: View, result: View, *rest: Any, packed: bool = False, **_: Any) -> Any:
    statistics, d_result, d_lse = rest[:3]
    lse = Spec(q.shape[1::-1] if packed else q.shape[:3], statistics.dtype)
    for name, cotangent, like in (("d_result", d_result, result), ("d_lse", d_lse or lse, lse)):
        if (cotangent.shape, cotangent.dtype) != (like.shape, like.dtype):
            found = f"{name} has shape {cotangent.shape} and dtype {cotangent.dtype}"
            raise ValueError(f"{found}; expected {like.shape} and {like.dtype}, as the forward pass gave")
    return tuple(Spec(view.shape, result.dtype) for view in (q, k, v))


def _lower(
    program: Program, gradients: Any, *views: Any, rule: Rule, deterministic: bool, packed: bool = False
) -> None:
    q, k, v, result, statistics, d_result, d_lse, mask, q_lengths, kv_lengths = views
    scale = rule.scale_for(q.shape[-1])
    forward = flash.Operands(result, None, statistics, q, k, v, mask, q_lengths, kv_lengths, None, scale, rule.softcap)
    posed, forward = pose(forward, rule, packed)
    if q.size and has_keys(posed, forward):
        problem = Problem(**vars(posed), deterministic=deterministic)
        program.dispatch(KERNELS, problem, Operands(forward, d_result, d_lse, *gradients))
    else:
        for view in gradients:
            copies.fill(program, view)


def _lower_packed(program: Program, gradients: Any, *views: Any, rule: Rule, deterministic: bool) -> None:
    def batched(view: View | None) -> View | None:
        return view and (view.swapaxes(0, 1) if view.ndim == 3 else view)[None]

    given = *map(batched, views[: len(_COMMON)]), None, *views[len(_COMMON) :]
    _lower(program, tuple(map(batched, gradients)), *given, rule=rule, deterministic=deterministic, packed=True)


DENSE = Op(
    "scaled_dot_product_attention_backward",
    (*_COMMON, "mask?", "q_lengths?", "kv_lengths?"),
    _check,
    reference.dense,
    _lower,
    check_values=lambda q, k, *rest, **_: values.check_lengths(q, k, *rest[-2:]),
    sees_shapes=True,
)
PACKED = Op(
    "varlen_attention_backward",
    (*_COMMON, "cu_seqlens_q", "cu_seqlens_k"),
    partial(_check, packed=True),
    reference.packed,
    _lower_packed,
    check_values=lambda q, k, *rest, **_: values.check_starts(q, k, *rest[-2:]),
    sees_shapes=True,
)
