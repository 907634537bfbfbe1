"""Cutting a call on host arrays into blocks: to overlap its copies with its kernels, and to fit it in device memory.

A cost model ranks the ways to halve the loops of the op's `Split`, and a dry run of the blocks' plans measures the
memory that one needs. The best way depends only on the arrays' layouts. Memory changes it only if it does not fit.
"""

import itertools
import math
import weakref
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from numbakern.base import options
from numbakern.base.errors import DeviceError
from numbakern.base.fifo_cache import FifoCache
from numbakern.base.hardware import EMULATED, Hardware
from numbakern.base.integers import ceil_div, next_power_of_two, round_up
from numbakern.call import aliasing, copies, results
from numbakern.call.program import Program
from numbakern.call.split import Axes, Block, Scaled, Split
from numbakern.call.view import Spec, View
from numbakern.runtime import staging
from numbakern.runtime import strides as arithmetic
from numbakern.runtime.array import Array, dense_layout, overlap
from numbakern.runtime.device import Device, Launch, Storage
from numbakern.runtime.dry_run import DryRunDevice
from numbakern.runtime.strides import Shape

LARGE_BYTES = 16 << 20
"""A smaller call gains nothing from blocks, and does not ask how much memory is free."""
IN_FLIGHT = 2
"""The blocks that hold device memory at once."""
BLOCK_COST, RUN_COST = 16 << 20, 256
"""The host's time to start a block, and to start copying a contiguous run, as the bytes that it could copy instead."""

_PREFERRED_BYTES = 256 << 20
"""Blocks keep within this if they can. On the `numpy` back end, that stops a reference from copying a memmap whole."""
_DEVICE_SPEEDUP = 32
"""How much quicker a block's kernels pass over an array than the host copies it."""
_MOST_CANDIDATES = 1 << 17


class Call(NamedTuple):
    """A call whose arguments have been checked."""

    op: Any
    template: Any
    operands: Sequence[Any]
    targets: Sequence[Any]
    """For each result, its `out` array or None."""
    settings: dict[str, Any]
    scalars: Sequence[int]

    @property
    def specs(self) -> list[Spec]:
        return [spec for _, spec, _ in results.leaves(self.template, None)]

    @property
    def arrays(self) -> list[Any]:
        return [*self.operands, *self.targets]

    @property
    def resident(self) -> bool:
        """Whether its fresh results stay on the device."""
        return any(isinstance(x, Array) for x in self.arrays)

    def shares_device_memory(self, index: int) -> bool:
        """Whether the target of a result is an `Array` that overlaps another of the call's arrays."""
        others = self.arrays
        target = others.pop(len(self.operands) + index)
        return isinstance(target, Array) and any(isinstance(x, Array) and overlap(x, target) for x in others)


Cuts = Sequence[Scaled | None]
"""`Axes` for one array: an entry for each axis that it has, which is None if that is never cut."""


class Schedule(NamedTuple):
    """The blocks of one call."""

    split: Split
    cuts: Sequence[Cuts]
    """For each operand, and then for each result."""
    block_shape: Shape
    nbytes: int = 0
    """The device memory that it needs."""
    programs: Sequence[Program] = ()
    """Those of the first block."""

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(map(ceil_div, self.split.lengths, self.block_shape))

    def blocks(self, *, sample: bool = False) -> Iterator[Block]:
        """All the blocks in order, or a `sample` with one of each shape and each place in a carried loop."""
        lengths, carried, order = self.split.lengths, self.split.carried, _nesting(self.split)
        starts: list[Sequence[int]] = []
        for loop in order:
            every = range(0, lengths[loop], self.block_shape[loop])[
                :: -1 if self.split.reverse and loop in carried else 1
            ]
            starts.append([*every[: 1 + (loop in carried)], every[-1]] if sample and len(every) > 3 else every)
        for index in itertools.product(*starts):
            start = tuple(index[order.index(loop)] for loop in range(len(order)))
            shape = tuple(min(size, n - at) for size, n, at in zip(self.block_shape, lengths, start, strict=True))
            yield Block(start, shape, all(start[loop] == starts[order.index(loop)][-1] for loop in carried))

    def part(self, index: int, array: Any, block: Block) -> Any:
        """A block's part of operand number `index`. The results are numbered after the operands."""
        key = [
            slice(None)
            if cut is None
            else slice(
                int(block.start[cut.loop] * cut.scale),
                math.ceil((block.start[cut.loop] + block.shape[cut.loop]) * cut.scale),
            )
            for cut in self.cuts[index]
        ]
        return None if array is None else array[(*key, ...)]

    def cut_loops(self, index: int) -> list[Scaled | None]:
        """`cuts[index]`, without the loops that are one block."""
        return [
            cut if cut and self.block_shape[cut.loop] < self.split.lengths[cut.loop] else None
            for cut in self.cuts[index]
        ]

    def compute(self, call: Call, block: Block, carry: Any, arrays: Sequence[Any]) -> tuple[list[Array | None], Any]:
        """Launch one block. It gives the results that are complete, ready to be copied out, and the next carry."""
        split = self.split
        if split.step and any(self.block_shape[loop] < split.lengths[loop] for loop in split.carried):
            found, carry = split.step(block._replace(scalars=call.scalars), carry, *arrays)
        else:
            settings = call.settings | (split.settings(block.shape) if split.settings else {})
            tree = call.op(*arrays, scalars=call.scalars, **settings)
            found = [leaf for _, _, leaf in results.leaves(call.template, tree)]
        ready: list[Array | None] = []
        for y, spec, target in zip(found, call.specs, call.targets, strict=True):
            for dtype in () if y is None else (spec.dtype, _native(spec if target is None else target)):
                y = y.astype(dtype, copy=not y._dense)
            ready.append(y)
        return ready, None if block.last else carry


def signature_of(operand: Any) -> Any:
    """The signature that an operand has, or will have, on the device."""
    if operand is None:
        return None
    return operand._signature if isinstance(operand, Array) else staging.layout_on_device(operand)


_schedules: FifoCache[tuple[Any, ...], tuple[Schedule | None, int]] = FifoCache(256)


def schedule(call: Call, device: Device) -> Schedule | None:
    """How to stream a call, or None to run it whole. It raises if neither fits in memory."""
    if not (device.lowers and any(isinstance(x, np.ndarray) for x in call.operands)):
        return None
    chosen = options.current.get()
    limit = chosen.memory_limit or math.inf
    if device.hardware is None and limit == math.inf:
        sizes = (math.prod(x.shape) * x.dtype.itemsize for x in (*call.operands, *call.specs) if x is not None)
        if sum(sizes) <= _PREFERRED_BYTES:
            return None
        found, nbytes = _best(call, device, _PREFERRED_BYTES)
        return found if nbytes <= _PREFERRED_BYTES else None
    found, nbytes = _best(call, device, limit)
    if nbytes > limit:
        raise _too_large(call, found, nbytes, f"memory_limit is {int(limit)}. Raise the limit")
    if nbytes > (free := device.free_memory(nbytes)):
        # A power of two leaves room for the pool's fragments, and repeats from call to call.
        found, nbytes = _best(call, device, next_power_of_two(int(free * 0.9) + 2) // 2)
        if nbytes > free:
            raise _too_large(call, found, nbytes, f"only {int(free)} are free. Free some arrays")
    return found


def _too_large(call: Call, found: Schedule | None, nbytes: int, remedy: str) -> DeviceError:
    why = "even in its smallest blocks" if found else "as this call cannot be streamed in blocks"
    return DeviceError(
        f"Out of memory: {call.op.name} needs {nbytes} bytes ({nbytes / 2**30:.2f} GiB) of device memory, {why}, "
        f"but {remedy}, or work in smaller pieces."
    )


def _best(call: Call, device: Device, limit: float) -> tuple[Schedule | None, int]:
    """The quickest way that fits `limit`, or else the smallest, with the memory that it needs."""
    chosen = options.current.get()._replace(stream=0, capture=None, memory_limit=None)
    layouts = [None if x is None else (type(x), x.strides, signature_of(x)) for x in call.arrays]
    shared = map(call.shares_device_memory, range(len(call.targets)))
    key = (call.op, chosen, tuple(call.settings.items()), device, limit, *layouts, *_origins(call), *shared)
    found = _schedules.get(key)
    if found is None:
        # The `numpy` back end has no plans. It counts a GPU's, so that a limit gives the same errors.
        hardware = device.hardware or EMULATED["sm_90"]
        chosen = chosen if device.hardware else chosen._replace(kernel=None, config=None)
        overlaps = device.hardware is not None and not (call.resident or chosen.kernel)
        with options.override(**chosen._asdict()):
            found = _schedules.remember(key, _search(call, hardware, limit, overlaps))
    return found


def _search(call: Call, hardware: Hardware, limit: float, overlaps: bool) -> tuple[Schedule | None, int]:
    undivided: tuple[Schedule | None, int] = None, _whole_bytes(call, hardware)
    if call.op.split is None or (undivided[1] <= limit and not overlaps):
        return undivided
    views = [x and copies.native(View(slot, *x)) for slot, x in enumerate(map(signature_of, call.operands))]
    split = call.op.split(*views, **call.settings)
    if not all(split.lengths) or not split.lengths:
        return undivided
    axes = zip((*split.operands, *split.results), (*call.operands, *call.specs), strict=True)
    whole = Schedule(split, [() if x is None else _cuts(each, x.shape) for each, x in axes], split.lengths)
    shapes = _candidates(whole)
    cost, footprint = _model(call, whole, shapes)
    cost += cost.max() * 2 * (shapes != shapes[0])[:, list(split.finished_loops)].any(1)
    best = _preferred(split, shapes, cost, footprint) if overlaps else 0
    while True:
        found, nbytes = undivided
        if best:
            found = _measured(call, whole._replace(block_shape=tuple(shapes[best].tolist())), hardware)
            nbytes = found.nbytes
        if nbytes <= limit:
            return found, nbytes
        if best == footprint.argmin():
            return (found, nbytes) if nbytes < undivided[1] else undivided
        # The footprint leaves out the scratch, so each dry run that does not fit tells how far to scale it down.
        room = min(limit, footprint[best] * min(max(limit / nbytes, 0.5), 0.9))
        best = _cheapest(cost, footprint <= room, footprint.argmin())


def _preferred(split: Split, shapes: Any, cost: Any, footprint: Any) -> int:
    """The way to take where memory is no object. Its blocks are small, so that few limits change it, or its bits."""
    if footprint[0] <= _PREFERRED_BYTES:  # overlap alone is not worth another order of summation
        carried = list(split.carried)
        return _cheapest(cost, (shapes[:, carried] == shapes[0, carried]).all(1), 0)
    return _cheapest(cost, (footprint <= _PREFERRED_BYTES) & (cost <= 1.25 * cost.min()), cost.argmin())


def _cheapest(cost: Any, allowed: Any, otherwise: int) -> int:
    return int(np.where(allowed, cost, math.inf).argmin() if allowed.any() else otherwise)


def _cuts(axes: Axes, shape: Shape) -> Cuts:
    padded = [*[None] * len(shape), *axes][len(axes) :]
    return [
        None if axis is None or n == 1 else axis if isinstance(axis, Scaled) else Scaled(axis, Fraction(1))
        for axis, n in zip(padded, shape, strict=True)
    ]


def _nesting(split: Split) -> list[int]:
    """The loops from the outermost."""
    return sorted(range(len(split.lengths)), key=lambda loop: loop in split.carried)


def _candidates(whole: Schedule) -> Any:
    """A block's shape in each row, starting with the whole. Sizes are round, to keep tiles full and rows aligned."""
    lengths = whole.split.lengths
    declared = [axis for axes in (*whole.split.operands, *whole.split.results) for axis in axes]
    sizes = [[n] for n in lengths]
    for loop in sorted(range(len(lengths)), key=lambda loop: -lengths[loop]):
        scales = [axis.scale for axis in declared if isinstance(axis, Scaled) and axis.loop == loop]
        halves = (ceil_div(lengths[loop], 2 << power) for power in range(lengths[loop].bit_length()))
        group = math.lcm(*(scale.denominator for scale in scales))
        rounded = {round_up(n, math.lcm(group, min(next_power_of_two(ceil_div(n, 4)), 256))) for n in halves}
        if (scales or loop in declared) and math.prod(map(len, sizes)) * len(rounded) <= _MOST_CANDIDATES:
            sizes[loop] += sorted((n for n in rounded if n < lengths[loop]), reverse=True)
    return np.array(list(itertools.product(*sizes)), np.int64)


def _model(call: Call, whole: Schedule, shapes: Any) -> tuple[Any, Any]:
    """For each shape of a block, the call's time in bytes copied, and the bytes of the arrays' parts on the device."""
    counts = np.ceil(np.array(whole.split.lengths) / shapes)
    blocks, origins = counts.prod(1), _origins(call)
    cost, footprint = blocks * BLOCK_COST, np.zeros(len(shapes))
    seen: dict[int, list[Any]] = {}
    for index, (x, cuts) in enumerate(zip((*call.operands, *call.specs), whole.cuts, strict=True)):
        if x is None or isinstance(x, Array):
            continue
        strides = arithmetic.dense(x.shape, 1) if isinstance(x, Spec) else x.strides
        axes = sorted((axis for axis in range(len(x.shape)) if strides[axis]), key=lambda axis: abs(strides[axis]))
        nbytes = run = np.full(len(shapes), float(x.dtype.itemsize))
        contiguous = np.ones(len(shapes), bool)
        for axis in axes:
            cut = cuts[axis]
            extent = x.shape[axis] if cut is None else np.ceil(shapes[:, cut.loop] * float(cut.scale))
            nbytes, run = nbytes * extent, np.where(contiguous, run * extent, run)
            contiguous &= extent >= x.shape[axis]

        # A part is copied again whenever one of its loops, or one outside them, moves on.
        own = {cut.loop for cut in cuts if cut}
        copied, outer = np.ones(len(shapes)), np.ones(len(shapes))
        for loop in _nesting(whole.split):
            outer = outer * counts[:, loop]
            copied = np.where(counts[:, loop] > 1, outer, copied) if loop in own else copied
        each = nbytes * (1 + RUN_COST / np.maximum(run, 1))
        if isinstance(x, Spec):
            # Nothing hides the last download, and a strided one takes the host's time.
            cost += nbytes + copied * (each - nbytes + np.where(run < nbytes, nbytes, 0))
        else:
            # Two views of the same elements share a part, unless a loop that is cut crosses them differently.
            loops = [cuts[axis] for axis in axes]
            if origins[index] in seen:
                apart = {
                    cut.loop
                    for pair in zip(loops, seen[origins[index]], strict=True)
                    for cut in pair
                    if cut and pair[0] != pair[1]
                }
                needed = (counts[:, list(apart)] > 1).any(1)
                each, nbytes = each * needed, nbytes * needed
            seen.setdefault(origins[index], loops)
            cost += copied * each
        cost += (blocks - copied) * nbytes / _DEVICE_SPEEDUP
        footprint += nbytes * np.where(copied > 1, IN_FLIGHT, 1)
    return cost, footprint


def _origins(call: Call) -> list[int]:
    """For each operand, the number of the first that shows the same elements of host memory, as `x.T` does of `x`."""
    keys = [
        (x.ctypes.data, x.dtype, sorted(zip(x.strides, x.shape, strict=True))) if isinstance(x, np.ndarray) else index
        for index, x in enumerate(call.operands)
    ]
    return [keys.index(key) for key in keys]


def _native(x: Any) -> Any:
    return x.dtype if x.dtype.isnative else x.dtype.newbyteorder("=")


def _allocated(nbytes: int) -> int:
    """What an allocation takes. The GPU's pool rounds a small one up to a power of two."""
    return max(next_power_of_two(nbytes), 512) if 0 < nbytes <= 1 << 20 else nbytes


def _packed_bytes(x: Any) -> int:
    shape, strides, dtype, _ = signature_of(x)
    low, high = arithmetic.span(shape, strides, dtype.itemsize)
    return _allocated(high - low)


def _whole_bytes(call: Call, hardware: Hardware) -> int:
    """The device memory of the call in one piece."""
    op, operands, origins = call.op, call.operands, _origins(call)
    _, program = op.record(hardware, list(map(signature_of, operands)), call.settings, options.current.get())
    uploaded = (x for i, x in enumerate(operands) if isinstance(x, np.ndarray) and (origins[i] == i or op.updated))
    nbytes = sum(map(_packed_bytes, (*uploaded, *(operands[i] for i in aliasing.overwritten(op, operands)))))
    layouts = [dense_layout(*spec) for spec in call.specs]
    direct = aliasing.direct_targets(op, call.targets, [layout for layout, _ in layouts], operands)
    for (layout, size), target, taken in zip(layouts, call.targets, direct, strict=True):
        nbytes += _allocated(size) if taken is None else 0
        nbytes += _allocated(target.nbytes) if isinstance(target, np.ndarray) and _native(target) != layout[2] else 0
    return nbytes + _allocated(program.scratch_bytes)


class _Counted(Storage):
    __slots__ = ("__weakref__",)


class _Meter(DryRunDevice):
    """This device notes the programs that would run on it, and the most memory that they would hold at once."""

    def __init__(self, hardware: Hardware) -> None:
        super().__init__("dry-run:blocks", hardware)
        self.peak = 0
        self.programs: list[Program] = []
        self._held: list[weakref.ref[Storage]] = []

    def allocate(self, nbytes: int, stream: int) -> Storage:
        storage = _Counted(self, super().allocate(nbytes, stream).address, nbytes)
        alive = [storage, *filter(None, (held() for held in self._held))]
        self._held = list(map(weakref.ref, alive))
        self.peak = max(self.peak, sum(_allocated(each.nbytes) for each in alive))
        return storage

    def launches_for(self, program: Any) -> list[Launch]:
        return [lambda addresses, stream: self.programs.append(program)]

    def stand_in(self, x: Any) -> Array | None:
        """An array with an operand's signature, whose memory is not counted."""
        if x is None:
            return None
        shape, strides, dtype, offset = signature_of(x)
        return Array(Storage(self, 0, 0), offset, shape, strides, dtype)


def _measured(call: Call, schedule: Schedule, hardware: Hardware) -> Schedule:
    """A schedule with its memory, from a dry run. That also finds every error of its plans before any write."""
    meter, carry, programs = _Meter(hardware), None, None
    uploads: dict[Any, int] = {}
    origins = _origins(call)
    with options.override(backend=meter.backend):
        for block in schedule.blocks(sample=True):
            parts = [schedule.part(index, x, block) for index, x in enumerate(call.operands)]
            for index, x in enumerate(parts):
                if isinstance(x, np.ndarray):
                    cut = frozenset(pair for pair in zip(x.strides, schedule.cut_loops(index), strict=True) if pair[1])
                    uploads[origins[index], cut] = max(
                        uploads.get((origins[index], cut), 0), _packed_bytes(x) * (IN_FLIGHT if cut else 1)
                    )
            carry = schedule.compute(call, block, carry, list(map(meter.stand_in, parts)))[1]
            programs = programs or list(meter.programs)
    nbytes = sum(uploads.values()) + IN_FLIGHT * meter.peak
    for index, (spec, target) in enumerate(zip(call.specs, call.targets, strict=True)):
        if (target is None and call.resident) or call.shares_device_memory(index):
            nbytes += _allocated(dense_layout(spec.shape, _native(spec if target is None else target))[1])
    return schedule._replace(nbytes=nbytes, programs=programs or ())
