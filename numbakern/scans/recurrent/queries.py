"""The checks that linear attention and the gated delta rule share."""

import numbers
from typing import Any

from numbakern.base import dtypes
from numbakern.call.declaration import Lengths
from numbakern.call.view import Spec, View
from numbakern.scans.sequence_op import check_axes, check_shape, check_state, result_shapes, with_state


def as_scale(scale: Any) -> float | None:
    if scale is not None and not isinstance(scale, numbers.Real):
        raise TypeError(f"scale is {scale!r}; expected a number or None")
    return None if scale is None else float(scale)


def scale_for(scale: float | None, keys: int) -> float:
    return max(keys, 1) ** -0.5 if scale is None else scale


def query_shapes(k: Lengths, v: Lengths, cu_seqlens: Lengths | None) -> list[Lengths]:
    """The shape rule that goes with `check_queries`."""
    return result_shapes(v, cu_seqlens, (v[2], k[3], v[3]))


def check_queries(
    q: View, k: View, v: View, initial_state: View | None, cu_seqlens: View | None, *, return_state: bool
) -> Any:
    """The result for q and k of (B, T, G, K), and v of (B, T, H, V), where H is a multiple of G."""
    batch, length, groups, keys = check_axes("q", q, "B, T, H, K")
    check_shape("k", k, q.shape)
    heads, values = check_axes("v", v, "B, T, H, V")[2:]
    if v.shape[:2] != (batch, length) or (heads % groups if groups else heads):
        raise ValueError(
            f"v has shape {v.shape}; expected ({batch}, {length}, a multiple of {groups}, V), as q is {q.shape}"
        )
    y = Spec(v.shape, dtypes.promote(q.dtype, k.dtype, v.dtype))
    return with_state(y, check_state(y, (heads, keys, values), initial_state, cu_seqlens), return_state)
