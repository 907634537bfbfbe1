"""Arrays of shape (B, T, channels) or (B, T, heads, channels) as parameters of kernels that walk along time."""

from typing import NamedTuple

from numbakern.base.dtypes import DType
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import View
from numbakern.compiler.parameters import I32, I64, Address


class TokenTensor(NamedTuple):
    """A `Tensor4` whose token stride has 32 bits, so that a loop finds a token's address with one `mad.wide`."""

    address: Address = 0
    batch_stride: I64 = 0
    token_stride: I32 = 0
    head_stride: I64 = 0
    channel_stride: I64 = 0


def walkable(program: Program, view: View, dtype: DType | None = None) -> View:
    """`view`, or a copy if it is not of `dtype` or its tokens lie too far apart for a `TokenTensor`."""
    fits = view.shape[1] <= 1 or abs(view.strides[1]) < 2**31
    return view if fits and (dtype is None or view.dtype == dtype) else copies.contiguous(program, view, dtype)


def token_tensor(view: View | None) -> TokenTensor:
    if view is None:
        return TokenTensor()
    return TokenTensor(
        address=view.address,
        batch_stride=view.strides[0],
        token_stride=view.strides[1] if view.shape[1] > 1 else 0,
        head_stride=view.strides[2] if view.ndim == 4 else 0,
        channel_stride=view.strides[-1],
    )


def address_of(view: View | None) -> int:
    """`view.address`, or the null address for an array that was not given."""
    return 0 if view is None else view.address
