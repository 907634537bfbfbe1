"""State slots: a sequence's state is a row of a *pool*, which `state_indices` names and the call updates in place.

A first small launch checks the indices, and leaves each sequence's slot in scratch memory: -1 for one that is skipped
or empty, and after any fault for all of them, so that a bad call changes no state. A kernel that takes one step, whose
time goes on moving the state, then works in the pool itself. Around any other, the states are gathered and scattered
back, since it may read a state again after it has written the new one. `slots_device` has these launches' kernels.
"""

import contextlib
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.integers import ceil_div
from numbakern.base.kernel_ref import KernelRef
from numbakern.base.shared_layout import SharedLayout
from numbakern.call.program import Program
from numbakern.call.view import View, tensor_of
from numbakern.compiler.parameters import I32, I64, Address, Arguments, Tensor1, Tensor4
from numbakern.dispatch.kernel import Config, Kernel, Problem
from numbakern.dispatch.selection import select
from numbakern.scans.varlen import PADDING_BLOCKS, as_indices, make_varlen, token_rows

if TYPE_CHECKING:
    import numbakern.scans.slots_device

THREADS = 256
WINDOW = 2048
"""The check counts how often each slot is named, for so many slots at a time."""
CHECK_LAYOUT = SharedLayout(counts=4 * WINDOW, warp_minima=4 * THREADS // 32)
MOST_PARTS, THREAD_VECTORS, _VECTOR = 4, 4, 4
"""A launch moves up to 4 arrays of a state, and a thread 4 vectors, of 4 elements where they are aligned."""
_ZEROED_BYTES = 16 << 10
"""A skipped sequence's output has a block for about every so many bytes."""

_CHECK_SLOTS = KernelRef("check_slots", lambda: numbakern.scans.slots_device.build_check)
_MOVE_SLOTS = KernelRef("move_slots", lambda: numbakern.scans.slots_device.build_move)

_OUT_OF_RANGE = "state_indices holds {value}; expected -1, or one of the {limit} slots of state"
_NAMED_TWICE = "state_indices holds {value} more than once; expected each slot at most once"


def check_state_indices(op: str, indices: NDArray[np.int64], slots: int) -> None:
    """Give a `state_indices` on the host the error that the kernel would report: that of its first bad entry."""
    _, kind, counts = np.unique(indices, return_inverse=True, return_counts=True)
    outside = (indices < -1) | (indices >= slots)
    for first in np.flatnonzero(outside | ((counts[kind] > 1) & (indices >= 0)))[:1]:
        message = _OUT_OF_RANGE if outside[first] else _NAMED_TWICE
        raise ValueError(f"{op}: {message.format(value=indices[first], limit=slots)}")


class Indices(NamedTuple):
    """`state_indices` as it was given. Without it, each sequence has the slot of its own number."""

    entries: Tensor1
    is_int64: I32
    slots: I64
    out_of_range: Address
    named_twice: Address


class Pool(NamedTuple):
    """The parameter of a kernel that works in the pool. `slots_device.slot_of` reads it."""

    slots: Address = 0
    """An int32 for each sequence. The kernel writes neither the state nor the output of one that has -1."""
    stride: I64 = 0
    """The bytes from one slot to the next."""


class Part(NamedTuple):
    """One array of a state, on its way out of the pool or back. Its last axis counts vectors."""

    target: Tensor4
    source: Tensor4
    rows: I32
    columns: I32
    vectors: I64
    """The vectors of one sequence."""


@dataclass(frozen=True)
class MoveConfig:
    source: DType
    target: DType
    vec_size: int


class SlotKernel(Kernel[Problem, Config]):
    """A kernel that can work in the pool. Its operands then have the pool as `initial` and `final`, and a `Pool`."""

    writes_skipped: ClassVar[bool] = False
    """Whether its launches may write a skipped sequence's output even so, as a sum over partial outputs does."""

    @abstractmethod
    def takes_pool(self, problem: Problem, config: Config, pool: View) -> bool:
        """Whether it can with this config, and this pool's dtype and strides."""


def has_dense_slots(pool: View, vec_size: int = 1) -> bool:
    """Whether each slot is contiguous, and starts on a whole vector."""
    alignment = vec_size * pool.itemsize
    return pool[0].contiguous and pool.offset % alignment == pool.strides[0] % alignment == 0


class Slots:
    """The slots of one call. Making it records their check, and zeros for the skipped sequences in the result `y`."""

    def __init__(
        self, program: Program, y: View, pools: Sequence[View], indices: View | None, cu_seqlens: View | None
    ) -> None:
        self.pools, self._program, self._working = pools, program, dtypes.computed_as(y.dtype)
        self._varlen = make_varlen(program, y.shape[0], y.shape[1], cu_seqlens)._replace(result=token_rows(y))
        self._slots = program.scratch((self._varlen.sequences,), dtypes.INT32)
        indices = indices and as_indices(program, indices)
        self._indices = Indices(
            entries=tensor_of(indices, 1),
            is_int64=indices is not None and indices.dtype == dtypes.INT64,
            slots=pools[0].shape[0],
            out_of_range=program.fault(ValueError, _OUT_OF_RANGE),
            named_twice=program.fault(ValueError, _NAMED_TWICE),
        )
        self._check_and_zero(checks=True)

    def zero_skipped(self) -> None:
        """Zero the skipped sequences' outputs again, after a kernel that writes them."""
        if self._indices.entries.address != 0:
            self._check_and_zero(checks=False)

    def dispatch(self, kernels: Sequence[Kernel[Any, Any]], problem: Any, pool: View, bind: Callable[..., Any]) -> None:
        """`program.dispatch` on the states in `pool`. `bind(initial=, final=, pool=)` gives the kernel's operands."""
        program = self._program
        choice = select(kernels, problem, program.hardware, program.options)
        if isinstance(kernel := choice.kernel, SlotKernel) and kernel.takes_pool(problem, choice.config, pool):
            parameter = Pool(self._slots.address, pool.strides[0])
            program.dispatch(kernels, problem, bind(initial=pool, final=pool, pool=parameter))
            if not kernel.writes_skipped:
                return
        else:
            with self.gathered(pool) as ([initial], [final]):
                program.dispatch(kernels, problem, bind(initial=initial, final=final))
        self.zero_skipped()

    @contextlib.contextmanager
    def gathered(self, *pools: View) -> Iterator[tuple[list[View], list[View]]]:
        """Contiguous initial and final states, with a row for each sequence. The final ones then go to their slots."""
        shapes = [(self._varlen.sequences, *pool.shape[1:]) for pool in pools]
        initial, final = ([self._program.scratch(shape, self._working) for shape in shapes] for _ in range(2))
        self._move(initial, pools, gathers=True)
        yield initial, final
        self._move(pools, final, gathers=False)

    def _check_and_zero(self, *, checks: bool) -> None:
        varlen, skips = self._varlen, self._indices.entries.address != 0
        most = max(PADDING_BLOCKS // max(varlen.sequences, 1), 1)
        tiles = min(ceil_div(varlen.length * varlen.result.nbytes, _ZEROED_BYTES), most) * skips
        arguments = Arguments(slots=self._slots if checks else None, indices=self._indices, varlen=varlen, tiles=tiles)
        grid = 1 + varlen.sequences * tiles
        self._program.launch(_CHECK_SLOTS, None, arguments, grid=grid, block=THREADS, shared=CHECK_LAYOUT.nbytes)

    def _move(self, targets: Sequence[View], sources: Sequence[View], *, gathers: bool) -> None:
        """Arrays that need the same kernel share a launch."""
        launches: dict[MoveConfig, list[Part]] = {}
        for pair in zip(targets, sources, strict=True):
            if math.prod(pair[0].shape[1:]):
                vec_size = _VECTOR if all(view.vectorizable(_VECTOR) for view in pair) else 1
                target, source = (view[(slice(None), *[None] * (4 - view.ndim))][..., ::vec_size] for view in pair)
                part = Part._make((target.tensor(), source.tensor(), *target.shape[2:], math.prod(target.shape[1:])))
                launches.setdefault(MoveConfig(source.dtype, target.dtype, vec_size), []).append(part)
        for config, parts in launches.items():
            tiles = ceil_div(max(part.vectors for part in parts), THREADS * THREAD_VECTORS)
            arguments = Arguments(
                parts=tuple((parts * MOST_PARTS)[:MOST_PARTS]), slots=self._slots, tiles=tiles, gathers=gathers
            )
            grid = self._varlen.sequences * tiles, len(parts)
            self._program.launch(_MOVE_SLOTS, config, arguments, grid=grid, block=THREADS)


def dispatch_on(
    slots: Slots | None, program: Program, kernels: Sequence[Kernel[Any, Any]], problem: Any, operands: Any
) -> None:
    """`program.dispatch`, for operands whose `initial`, `final` and `pool` any `slots` fill from their first pool."""
    if slots is None:
        return program.dispatch(kernels, problem, operands)
    return slots.dispatch(kernels, problem, slots.pools[0], operands._replace)
