"""The values that lengths, `cu_seqlens`, pages and positions may hold. Those on the host are checked here.

The kernels check them too, in `paged_kv`, and raise the same errors through the arguments that `faults` makes.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numbakern.base import dtypes
from numbakern.call.op import Op
from numbakern.call.program import Program
from numbakern.call.view import View
from numbakern.compiler.parameters import Address

indexed_op = partial(Op, sees_shapes=True, checks_when_empty=True)
"""An `Op` with such operands. A bad value is an error even if the op has nothing to write."""


def check_indices(name: str, view: View | None, shape: tuple[int, ...], meaning: str) -> None:
    """Check that `view`, if given, holds integers and broadcasts to `shape`."""
    if view is not None:
        dtypes.require_dtype(name, view.dtype, dtypes.INTEGERS)
        try:
            view.broadcast_to(shape)
        except ValueError:
            raise ValueError(f"{name} has shape {view.shape}; expected {shape}, {meaning}") from None


def on_host(operand: Any, *shape: int) -> NDArray[Any] | None:
    """The operand, if its values can be checked without waiting for a device. It is broadcast to `shape`, if any."""
    return np.broadcast_to(operand, shape or operand.shape) if isinstance(operand, np.ndarray) else None


class LengthFaults(NamedTuple):
    out_of_range: Address
    starts_late: Address
    falls: Address
    """The last two are 0 unless the sequences are packed."""


class Range(NamedTuple):
    """An argument whose values must lie from 0 to some limit. The host and the kernels raise the same error for it."""

    name: str
    meaning: str
    """What the limit stands for."""

    @property
    def message(self) -> str:
        return f"{self.name} holds {{value}}; expected values from 0 to {{limit}}, {self.meaning}"

    def check(self, values: NDArray[Any] | None, limit: int) -> None:
        """Check `values`, if they are on the host."""
        if values is not None and values.size:
            for value in (int(values.min()), int(values.max())):
                if not 0 <= value <= limit:
                    raise ValueError(self.message.format(value=value, limit=limit))

    def fault(self, program: Program) -> int:
        return program.fault(ValueError, self.message)

    def check_starts(self, starts: NDArray[Any] | None, tokens: int) -> None:
        """`check` for a `cu_seqlens`, which must also start at 0 and never fall."""
        if starts is not None:
            self.check(starts, tokens)
            if starts[0]:
                raise ValueError(self.name + _STARTS_LATE.format(value=starts[0]))
            if (falls := np.flatnonzero(starts[1:] < starts[:-1])).size:
                raise ValueError(self.name + _FALLS.format(limit=starts[falls[0]], value=starts[falls[0] + 1]))

    def length_faults(self, program: Program, *, ragged: bool = True, packed: bool) -> LengthFaults:
        return LengthFaults(
            out_of_range=self.fault(program) if ragged else 0,
            starts_late=program.fault(ValueError, self.name + _STARTS_LATE) if packed else 0,
            falls=program.fault(ValueError, self.name + _FALLS) if packed else 0,
        )


def count_sequences(name: str, cu_seqlens: View) -> int:
    dtypes.require_dtype(name, cu_seqlens.dtype, dtypes.INTEGERS)
    if cu_seqlens.ndim != 1 or not cu_seqlens.size:
        raise ValueError(f"{name} has shape {cu_seqlens.shape}; expected (sequences + 1,)")
    return cu_seqlens.size - 1


def check_page_table(page_table: View, batch: int) -> None:
    dtypes.require_dtype("page_table", page_table.dtype, dtypes.INTEGERS)
    if page_table.ndim != 2 or page_table.shape[0] != batch:
        raise ValueError(f"page_table has shape {page_table.shape}; expected ({batch}, pages of one sequence)")


_Q_LENGTHS, _KV_LENGTHS = Range("q_lengths", "the tokens of q"), Range("kv_lengths", "the tokens of k")
_PAGED_LENGTHS = Range("kv_lengths", "the tokens that page_table has room for")
_PAGES = Range("page_table", "the pages of k_pages")
_STARTS = Range("cu_seqlens_q", "the tokens of q"), Range("cu_seqlens_k", "the tokens of k")
_STARTS_LATE = " starts at {value}; expected it to start at 0"
_FALLS = " falls from {limit} to {value}; expected it never to fall"


def check_lengths(q: Any, k: Any, *others: Any, **_: Any) -> None:
    """It is the `check_values` of ops whose last operands are `q_lengths` and `kv_lengths`."""
    q_lengths, kv_lengths = others[-2:]
    _Q_LENGTHS.check(on_host(q_lengths, q.shape[0]), q.shape[2])
    _KV_LENGTHS.check(on_host(kv_lengths, q.shape[0]), k.shape[2])


def check_starts(q: Any, k: Any, *others: Any, **_: Any) -> None:
    """The same where they are `cu_seqlens_q` and `cu_seqlens_k`."""
    for allowed, starts, tokens in zip(_STARTS, map(on_host, others[-2:]), (q, k), strict=True):
        allowed.check_starts(starts, tokens.shape[0])


def check_pages(q: Any, k_pages: Any, page_table: Any, q_lengths: Any, kv_lengths: Any, left: int | None) -> None:
    """Only a page that holds a key within some query's window must exist. The window admits `left` earlier keys.

    If `q` is packed, `q_lengths` is `cu_seqlens_q`.
    """
    (count, size), (batch, entries) = k_pages.shape[:2], page_table.shape
    if q.ndim == 3:
        _STARTS[0].check_starts(on_host(q_lengths), q.shape[0])
        q_lengths = q_lengths if on_host(q_lengths) is None else np.diff(q_lengths)
    else:
        _Q_LENGTHS.check(on_host(q_lengths, batch), q.shape[2])
    _PAGED_LENGTHS.check(on_host(kv_lengths, batch), entries * size)
    given = page_table, np.array(q.shape[2]) if q_lengths is None else q_lengths, kv_lengths
    if all(on_host(x) is not None for x in given):
        queries, keys = (np.broadcast_to(x, batch).astype(np.int64)[:, None] for x in given[1:])
        first = 0 if left is None else keys - queries - min(left, entries * size)
        starts = np.arange(entries) * size
        _PAGES.check(page_table[(queries > 0) & (starts < keys) & (starts + size > first)], count - 1)


class Faults(NamedTuple):
    q: LengthFaults
    kv: LengthFaults
    page: Address


def faults(program: Program, *, ragged: bool, packed: bool, paged: bool) -> Faults:
    """A launch with no lengths to read gets none, which spares it the status word."""
    q, kv = _STARTS if packed else (_Q_LENGTHS, _KV_LENGTHS)
    return Faults(
        q=q.length_faults(program, ragged=ragged, packed=packed),
        kv=(_PAGED_LENGTHS if paged else kv).length_faults(program, ragged=ragged, packed=packed and not paged),
        page=_PAGES.fault(program) if paged else 0,
    )
