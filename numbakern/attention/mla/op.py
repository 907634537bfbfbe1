"""`mla_attention`: `paged_attention` with one head of keys, whose values are a view of the keys."""

from typing import Any

from numbakern.attention import op as attention
from numbakern.attention import reference
from numbakern.attention.checks import check_pages, indexed_op
from numbakern.attention.kv_scales import NO_SCALES
from numbakern.attention.mla.plans import MlaMma, MlaWgmma
from numbakern.attention.problem import Operands
from numbakern.attention.settings import Settings, as_settings
from numbakern.base import dtypes
from numbakern.base.axes import as_integer
from numbakern.call.declaration import declare, second_result_if
from numbakern.call.program import Program
from numbakern.call.view import View

KERNELS = (MlaWgmma(), MlaMma(), *attention.KERNELS)
LARGEST_KEY = 768


@declare(lambda q, *, value_size: [(*q[:3], value_size), q[:3]], structure=second_result_if("return_lse"))
def mla_attention(
    q: Any,
    pages: Any,
    page_table: Any,
    kv_lengths: Any,
    *,
    scale: float,
    value_size: int = 512,
    causal: bool = True,
    sinks: Any = None,
    return_lse: bool = False,
    precision: str = "highest",
    out: Any = None,
    stream: Any = None,
) -> Any:
    """DeepSeek's multi-head latent attention over a paged cache, in the absorbed form that decoding uses.

    `q` is (B, H, Sq, D) and `pages` is (P, page_size, D), usually with D = 576. All heads share the keys, and a key's
    first `value_size` entries are its value, so the result is (B, H, Sq, value_size). `scale` has no default, since a
    model takes it from the head size before absorption. The rest is as in `paged_attention`.

    >>> pages = np.arange(18.0).reshape(3, 2, 3)
    >>> nk.mla_attention(np.zeros((1, 1, 1, 3)), pages, [[2, 0]], [3], scale=1.0, value_size=2)  # the mean of 3 keys
    array([[[[ 9., 10.]]]])
    """
    if scale is None:
        raise TypeError("scale is None; expected a real number")
    settings = as_settings(causal, None, scale, None, None, return_lse, precision)
    size = as_integer("value_size", value_size)
    return _MLA(q, pages, page_table, kv_lengths, sinks, out=out, stream=stream, settings=settings, value_size=size)


def _as_paged(q: Any, pages: Any, page_table: Any, kv_lengths: Any, sinks: Any, *, value_size: int) -> tuple[Any, ...]:
    """The operands of `paged_attention`, from views or from arrays."""
    return q, pages[:, :, None], pages[:, :, None, :value_size], sinks, page_table, kv_lengths, None, None


def _check(q: View, pages: View, *rest: Any, settings: Settings, value_size: int) -> Any:
    for name, view, layout in (("q", q, "B, H, Sq, D"), ("pages", pages, "P, page_size, D")):
        dtypes.require_dtype(name, view.dtype, dtypes.FLOATS)
        if view.ndim != layout.count(",") + 1 or not 1 <= view.shape[-1] <= LARGEST_KEY:
            raise ValueError(f"{name} has shape {view.shape}; expected ({layout}), with D from 1 to {LARGEST_KEY}")
    if pages.shape[-1] != q.shape[-1]:
        raise ValueError(f"pages has shape {pages.shape}; expected keys of {q.shape[-1]}, as q has shape {q.shape}")
    if not 1 <= value_size <= (most := min(q.shape[-1], attention.LARGEST_HEAD)):
        raise ValueError(f"value_size is {value_size}; expected 1 to {most}, as q has shape {q.shape}")
    # The head sizes are settled, and `paged_attention` would refuse that of the keys.
    values = q[..., :value_size], pages[..., :value_size]
    return attention.PAGED.check(*_as_paged(*values, *rest, value_size=value_size), *NO_SCALES, settings=settings)


def _check_values(q: Any, pages: Any, page_table: Any, kv_lengths: Any, *_: Any, **__: Any) -> None:
    check_pages(q, pages, page_table, None, kv_lengths, None)


def _reference(*arrays: Any, settings: Settings, value_size: int) -> Any:
    return reference.paged(*_as_paged(*arrays, value_size=value_size), settings=settings)


def _lower(
    program: Program, results: Any, q: View, pages: View, *rest: Any, settings: Settings, value_size: int
) -> None:
    (page_table, kv_lengths, sinks), k = rest, pages[:, None]
    given = {"kv_lengths": kv_lengths, "page_table": page_table, "sinks": sinks}
    operands = Operands(*settings.among(results), q, k, k[..., :value_size], settings, **given)
    attention.dispatch(program, operands, packed=False, kernels=KERNELS)


_MLA = indexed_op(
    "mla_attention",
    ("q", "pages", "page_table", "kv_lengths", "sinks?"),
    _check,
    _reference,
    _lower,
    check_values=_check_values,
)
