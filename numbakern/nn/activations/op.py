"""`relu`, `silu` and `gelu`, and the gated forms `silu_and_mul` and `gelu_and_mul`."""

from typing import TYPE_CHECKING, Any, NamedTuple

from numpy.typing import NDArray

from numbakern.base import dtypes
from numbakern.base.activations import DEFINITIONS
from numbakern.base.host_blocks import by_blocks
from numbakern.base.kernel_ref import KernelRef
from numbakern.call.declaration import Lengths, declare
from numbakern.call.op import Op
from numbakern.call.program import Program
from numbakern.call.split import broadcasting
from numbakern.call.view import Spec, View
from numbakern.inline.plans import record_elementwise

if TYPE_CHECKING:
    import numbakern.nn.activations.kernels

_BUILDER = KernelRef("activation", lambda: numbakern.nn.activations.kernels.build_forward)
_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}


class Operation(NamedTuple):
    activation: str
    gated: bool


@declare()
def relu(x: Any, *, out: Any = None, stream: Any = None) -> Any:
    """`max(x, 0)`. NaN stays NaN.

    >>> nk.relu([-1.0, 2.0])
    array([0., 2.])
    """
    return _PLAIN.apply_to_one(x, (("activation", "relu"),), out, stream)


@declare()
def silu(x: Any, *, out: Any = None, stream: Any = None) -> Any:
    """`x * sigmoid(x)`.

    >>> nk.silu([-1.0, 0.0, 1.0]).round(4)
    array([-0.2689,  0.    ,  0.7311])
    """
    return _PLAIN.apply_to_one(x, (("activation", "silu"),), out, stream)


@declare()
def gelu(x: Any, approximate: str = "none", *, out: Any = None, stream: Any = None) -> Any:
    """`x * Φ(x)`, or with `approximate="tanh"` its approximation by `tanh`.

    >>> nk.gelu([-1.0, 0.0, 1.0]).round(4)
    array([-0.1587,  0.    ,  0.8413])
    """
    return _PLAIN.apply_to_one(x, (("activation", gelu_named(approximate)),), out, stream)


def _halved(x: Lengths) -> Lengths:
    return (*x[:-1], x[-1] // 2)


@declare(_halved)
def silu_and_mul(x: Any, *, reverse: bool = False, out: Any = None, stream: Any = None) -> Any:
    """`silu(x[..., :D]) * x[..., D:]` for `x` of shape (..., 2 D), rounded once. `reverse` swaps the halves' roles.

    >>> nk.silu_and_mul([0.0, 1.0, 10.0, 10.0]).round(3)
    array([0.   , 7.311])
    """
    return _GATED(x, out=out, stream=stream, activation="silu", reverse=bool(reverse))


@declare(_halved)
def gelu_and_mul(
    x: Any, approximate: str = "none", *, reverse: bool = False, out: Any = None, stream: Any = None
) -> Any:
    """As `silu_and_mul`, with `gelu`.

    >>> nk.gelu_and_mul([0.0, 1.0, 10.0, 10.0]).round(3)
    array([0.   , 8.413])
    """
    return _GATED(x, out=out, stream=stream, activation=gelu_named(approximate), reverse=bool(reverse))


def gelu_named(approximate: Any) -> str:
    if not isinstance(approximate, str) or approximate not in _GELUS:
        raise ValueError(f"approximate is {approximate!r}; expected 'none' or 'tanh'")
    return _GELUS[approximate]


def _check_plain(x: View, **_: Any) -> Spec:
    dtypes.require_dtype("x", x.dtype, dtypes.FLOATS)
    return Spec(x.shape, x.dtype)


def _activated(activation: str, x: NDArray[Any]) -> NDArray[Any]:
    return DEFINITIONS[activation](x.astype(dtypes.computed_as(x.dtype), copy=False))


def _plain_reference(x: NDArray[Any], *, activation: str) -> NDArray[Any]:
    if activation == "relu" and x.dtype not in dtypes.HALVES:  # one pass, with no temporary
        return _activated(activation, x)
    return by_blocks(lambda part: _activated(activation, part), x.dtype, x)


def _lower_plain(program: Program, y: View, x: View, *, activation: str) -> None:
    record_elementwise(program, _BUILDER, Operation(activation, False), (y,), (x,), (x.dtype,))


def halves(x: Any, reverse: bool) -> tuple[Any, Any]:
    """The gate, then the values that it scales."""
    first, second = x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]
    return (second, first) if reverse else (first, second)


def _check_gated(x: View, *, reverse: bool, **_: Any) -> Spec:
    if not x.ndim or x.shape[-1] % 2:
        raise ValueError(f"x has shape {x.shape}; expected a last axis of even length")
    return _check_plain(halves(x, reverse)[0])


def _gated_reference(x: NDArray[Any], *, activation: str, reverse: bool) -> NDArray[Any]:
    return by_blocks(lambda gate, values: _activated(activation, gate) * values, x.dtype, *halves(x, reverse))


def _lower_gated(program: Program, y: View, x: View, *, activation: str, reverse: bool) -> None:
    record_elementwise(program, _BUILDER, Operation(activation, True), (y,), halves(x, reverse), (x.dtype,) * 2)


_PLAIN = Op(
    "activation",
    ("x",),
    _check_plain,
    _plain_reference,
    _lower_plain,
    elementwise=True,
    split=lambda x, **_: broadcasting(x),
)
_GATED = Op(
    "gated activation",
    ("x",),
    _check_gated,
    _gated_reference,
    _lower_gated,
    split=lambda x, **_: broadcasting(x, whole=[-1]),
)
