"""`rope`."""

from typing import Any

from numbakern.attention.checks import check_indices, on_host
from numbakern.attention.problem import as_flag
from numbakern.attention.rope import plans, reference
from numbakern.base import dtypes
from numbakern.call.declaration import declare
from numbakern.call.op import Op
from numbakern.call.view import Spec, View


@declare()
def rope(
    x: Any, cos: Any, sin: Any, *, positions: Any = None, interleaved: bool = False, out: Any = None, stream: Any = None
) -> Any:
    """Rotary position embedding: rotate pairs of the entries of `x`, (B, H, S, D), by each token's angles.

    `cos` and `sin` are (positions, R), with 2R ≤ D. Entry i pairs with i + R, or 2i with 2i + 1 if `interleaved`, and
    entries from 2R on are kept. `positions` broadcasts to (B, S), and defaults to 0, 1, ....
    """
    return _ROPE(x, cos, sin, positions, out=out, stream=stream, interleaved=as_flag("interleaved", interleaved))


def _check(x: View, cos: View, sin: View, positions: View | None, *, interleaved: bool) -> Spec:
    for name, view in (("x", x), ("cos", cos), ("sin", sin)):
        dtypes.require_dtype(name, view.dtype, dtypes.FLOATS)
    if x.ndim != 4:
        raise ValueError(f"x has shape {x.shape}; expected (B, H, S, D)")
    batch, _, tokens, size = x.shape
    if cos.ndim != 2 or 2 * cos.shape[1] > size:
        raise ValueError(
            f"cos has shape {cos.shape}; expected (positions, R) with R at most {size // 2}, half of x's D"
        )
    if sin.shape != cos.shape:
        raise ValueError(f"sin has shape {sin.shape}; expected {cos.shape}, as cos has")
    if positions is None and cos.shape[0] < tokens:
        raise ValueError(f"cos has shape {cos.shape}; expected a row for each of the {tokens} tokens of x")
    check_indices("positions", positions, (batch, tokens), "a position for each token")
    return Spec(x.shape, x.dtype)


def check_values(x: Any, cos: Any, sin: Any, positions: Any, *, interleaved: bool) -> None:
    plans.POSITIONS.check(on_host(positions), cos.shape[0] - 1)


_ROPE = Op(
    "rope",
    ("x", "cos", "sin", "positions?"),
    _check,
    reference.rope,
    plans.lower,
    check_values=check_values,
    sees_shapes=True,
    elementwise=True,
)
