"""Where a sequence's tokens lie: in arrays of shape (B, T, ...), along whose time axis `cu_seqlens` may pack several.

Tokens after the last entry of `cu_seqlens` are padding: they enter no state, and their results and gradients are zeros.
`varlen_device` reads the structs that are built here.

Where there are too few sequences to fill the card, each is split into *segments*, which is to a scan what split-K is to
a GEMM. A first pass summarises each segment from a zero state, the summaries give each its starting state, and a second
pass computes the outputs.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div, round_up
from numbakern.base.kernel_ref import KernelRef
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import VECTOR_BYTES, View
from numbakern.compiler.parameters import I32, I64, Address, Arguments

if TYPE_CHECKING:
    import numbakern.scans.varlen_device

THREADS = 128
PADDING_BLOCKS = 512
"""Only this many of a grid's blocks check `cu_seqlens` and zero the padding."""
MOST_PADDED = 10
"""One `record_padding` takes up to this many arrays."""

_VARLEN_PADDING = KernelRef("varlen_padding", lambda: numbakern.scans.varlen_device.build_padding)
_REVERSE_CU_SEQLENS = KernelRef("reverse_cu_seqlens", lambda: numbakern.scans.varlen_device.build_reversal)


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


class Faults(NamedTuple):
    """What can be wrong with an entry of `cu_seqlens`. If they are 0, a kernel neither checks nor pads."""

    start: Address = 0
    order: Address = 0
    end: Address = 0


_MESSAGES: Any = Faults._make(
    (
        "cu_seqlens starts with {value}; expected 0",
        "cu_seqlens holds {value} after {limit}; expected it never to fall",
        "cu_seqlens holds {value}; expected at most the {limit} tokens",
    )
)


class TokenRows(NamedTuple):
    """An array whose padding is to be zeroed, as `planes` matrices with a row of `nbytes` for each token."""

    address: Address = 0
    nbytes: I64 = 0
    planes: I32 = 0


class Varlen(NamedTuple):
    """The kernel parameter that says where the sequences lie. `varlen_device.sequence_bounds` reads it."""

    cu_seqlens: Address
    """It is 0 if each row of the batch is one sequence."""
    stride: I64
    is_int64: I32
    sequences: I32
    length: I32
    """The length of the time axis."""
    faults: Faults = Faults()
    result: TokenRows = TokenRows()


def count_sequences(batch: int, cu_seqlens: View | None) -> int:
    """The number of sequences, which is that of the state's rows."""
    if cu_seqlens is None:
        return batch
    dtypes.require_dtype("cu_seqlens", cu_seqlens.dtype, dtypes.INTEGERS)
    if cu_seqlens.ndim != 1 or not cu_seqlens.size:
        raise ValueError(f"cu_seqlens has shape {cu_seqlens.shape}; expected (sequences + 1,)")
    if batch != 1:
        raise ValueError(f"cu_seqlens is given with a batch of {batch}; expected the sequences packed in a batch of 1")
    return cu_seqlens.size - 1


def check_cu_seqlens(op: str, cu_seqlens: NDArray[Any], tokens: int) -> None:
    """Give a `cu_seqlens` on the host the errors that a kernel would report."""
    if cu_seqlens[0]:
        raise ValueError(f"{op}: {_MESSAGES.start.format(value=cu_seqlens[0])}")
    for index in np.flatnonzero((cu_seqlens[1:] < cu_seqlens[:-1]) | (cu_seqlens[1:] > tokens))[:1]:
        before, value = cu_seqlens[index : index + 2]
        message, limit = (_MESSAGES.order, before) if value < before else (_MESSAGES.end, tokens)
        raise ValueError(f"{op}: {message.format(value=value, limit=limit)}")


def as_indices(program: Program, view: View) -> View:
    """Integers as `varlen_device.read_index` takes them: int32 or int64."""
    return view if view.dtype in (dtypes.INT32, dtypes.INT64) else copies.contiguous(program, view, dtypes.INT64)


def make_varlen(program: Program, batch: int, length: int, cu_seqlens: View | None, y: View | None = None) -> Varlen:
    """`y` is the result whose padding `varlen_device.check_and_pad` zeroes."""
    if cu_seqlens is None:
        return Varlen(cu_seqlens=0, stride=0, is_int64=0, sequences=batch, length=length)
    cu_seqlens = as_indices(program, cu_seqlens)
    return Varlen(
        cu_seqlens=cu_seqlens.address,
        stride=cu_seqlens.strides[0],
        is_int64=cu_seqlens.dtype == dtypes.INT64,
        sequences=cu_seqlens.size - 1,
        length=length,
        faults=Faults._make(program.fault(ValueError, message) for message in _MESSAGES),
        result=token_rows(y),
    )


def is_packed(varlen: Varlen) -> bool:
    return varlen.cu_seqlens != 0


def token_rows(view: View | None) -> TokenRows:
    """`view` is (planes, T, ...), and contiguous but for any alignment of its last axis."""
    if view is None or not view.size:
        return TokenRows()
    extent = view.itemsize + sum((n - 1) * step for n, step in zip(view.shape[2:], view.strides[2:], strict=True))
    nbytes = view.strides[1] if view.shape[1] > 1 else extent
    return TokenRows(address=view.address, nbytes=nbytes, planes=view.shape[0])


def record_padding(program: Program, varlen: Varlen, *views: View | None) -> None:
    """Check any `cu_seqlens`, and zero the padding of `views`, in a launch of its own."""
    if is_packed(varlen):
        arrays = [token_rows(view) for view in views if view is not None]
        most = max([varlen.sequences + 1, *(varlen.length * rows.nbytes // VECTOR_BYTES for rows in arrays)])
        arguments = Arguments(varlen=varlen, arrays=(*arrays, *[TokenRows()] * (MOST_PADDED - len(arrays))))
        grid = min(ceil_div(most, THREADS), PADDING_BLOCKS)
        program.launch(_VARLEN_PADDING, None, arguments, grid=grid, block=THREADS)


def reversed_varlen(program: Program, varlen: Varlen) -> Varlen:
    """Where the sequences lie in `tokens[:, ::-1]`, for a backward pass.

    They come in reverse order there, after the padding, which kernels leave alone.
    """
    if not is_packed(varlen):
        return varlen
    cu_seqlens = program.scratch((varlen.sequences + 1,), dtypes.INT32)
    arguments = Arguments(result=cu_seqlens.address, varlen=varlen)
    program.launch(_REVERSE_CU_SEQLENS, None, arguments, grid=ceil_div(cu_seqlens.size, THREADS), block=THREADS)
    return make_varlen(program, 1, varlen.length, cu_seqlens)._replace(faults=Faults())


def count_segments(spare: int, length: int, shortest: int, *, fewest: int = 3, most: int = 64) -> int:
    """Into how many segments, of at least `shortest` tokens, to split a sequence of `length`.

    `spare` is how many times over the card could hold the unsplit work. Two passes take twice the time of one, so a
    split into fewer than `fewest` gains nothing. Combining the summaries takes time for each segment, hence `most`.
    """
    segments = min(spare, length // shortest, most)
    return segments if segments >= fewest else 1


def segments_to_fill(hardware: Hardware, blocks: int, length: int, shortest: int) -> int:
    """`count_segments` for a grid of `blocks` per segment, of which an SM runs two at once."""
    return count_segments(2 * hardware.multiprocessors // max(blocks, 1), length, shortest)


def segment_length(length: int, segments: int, chunk: int) -> int:
    """The tokens in each segment but the last: a whole number of chunks."""
    return round_up(ceil_div(max(length, 1), segments), chunk)
