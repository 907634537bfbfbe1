"""Bulk copies (TMA), plain and of tensors.

A load poisons its destination until its mbarrier has been waited for. A store reads shared memory only when its
thread waits for it, and reaches global memory only after a wait without `.read`, or when the block exits.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from numbakern.base.integers import round_up
from numbakern.emulator import spaces, tensor_maps
from numbakern.emulator.blocks import GRANULE, Batch
from numbakern.emulator.crew import Crew
from numbakern.emulator.faults import Violation
from numbakern.emulator.formats import DTYPES, UNITS, Array, poisoned
from numbakern.emulator.instructions.atomics import UPDATES, update_function
from numbakern.emulator.instructions.conversions import to_tf32
from numbakern.emulator.instructions.mbarriers import MBarriers, barrier_offsets, per_lane
from numbakern.emulator.operands import Instruction
from numbakern.emulator.program import Step, Trait
from numbakern.emulator.syntax import Statement, split_operands
from numbakern.emulator.table import instruction

_SHARED = ("shared::cluster", "shared::cta", "shared")
_BOX_ALIGNMENT = 128
_MAP_ALIGNMENT = 64
_POISON = poisoned(1, UNITS[GRANULE])
# A reduction takes its type from the tensor map, and the runtime makes maps of unsigned integers.
_REDUCED_TYPES = {4: "u32", 8: "u64"}


class _Region(NamedTuple):
    """The far side of one thread's copy: a box of a tensor, or a plain run of bytes."""

    window: tensor_maps.Window | None
    shape: tuple[int, ...]
    itemsize: int = 1
    swizzle: int = 0
    alignment: int = GRANULE
    round_to_tf32: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    def read(self) -> Array:
        """Its granules, with zeros for what lies outside the tensor."""
        box = np.zeros(self.shape, UNITS[self.itemsize])
        if self.window:
            box[self.window.within] = self.window.elements
        if self.round_to_tf32:
            box = to_tf32(box.view(np.float32), "rn")
        return box.reshape(-1).view(UNITS[GRANULE])


@dataclass(eq=False)
class _Store:
    statement: Statement
    thread: tuple[int, int]
    group: int
    granules: Array
    early: Array
    """What shared memory held when the copy was issued."""
    write: Callable[[Array], None]
    has_read: bool = False


class _Stores:
    """The bulk stores of a batch that have not reached global memory, and the groups that each thread has committed."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.pending: list[_Store] = []
        self.committed: dict[tuple[int, int], int] = {}
        batch.on_block_exit.append(self._finish_block)

    def wait(self, threads: set[tuple[int, int]], allowed: int, only_read: bool) -> None:
        cells = self.batch.shared.view(UNITS[GRANULE])
        for store in list(self.pending):
            if store.thread in threads and store.group < self.committed.get(store.thread, 0) - allowed:
                if not store.has_read and cells.take(store.granules).tobytes() != store.early.tobytes():
                    raise Violation(f"shared memory was overwritten while {store.statement} was reading it")
                store.has_read = True
                if not only_read:
                    self._write(store)

    def _write(self, store: _Store) -> None:
        store.write(store.early)
        self.pending.remove(store)
        self.batch.launch.progress += 1

    def _finish_block(self, block: int) -> None:
        for store in [store for store in self.pending if store.thread[0] == block]:
            if not store.has_read:
                raise Violation(f"a block exits without waiting for {store.statement} to read its shared memory")
            self._write(store)


def _threads(crew: Crew) -> list[tuple[int, int]]:
    return [(crew.home, thread) for thread in crew.thread[crew.lanes].tolist()]


@lru_cache(1024)
def _granule_indices(offset: int, nbytes: int, swizzle: int) -> Array:
    return tensor_maps.swizzled(np.arange(offset, offset + nbytes, GRANULE), swizzle) // GRANULE


def _granules(batch: Batch, offset: int, region: _Region) -> Array:
    """Where a region's granules lie in shared memory, when it starts at `offset`."""
    within = offset % batch.stride
    if within % region.alignment:
        raise Violation(f"misaligned bulk copy: shared offset {within} is not a multiple of {region.alignment}")
    if within + region.nbytes > batch.shared_bytes:
        raise Violation(
            f"out-of-bounds access to {region.nbytes} bytes of shared memory: "
            f"offset {within} of {batch.shared_bytes} bytes"
        )
    return _granule_indices(offset, region.nbytes, region.swizzle)


def _plain_regions(op: Instruction, position: int, space: str) -> Callable[[Crew], list[_Region]]:
    where, sizes = spaces.place(op, position, space), per_lane(op, 2, "u32")

    def regions(crew: Crew) -> list[_Region]:
        found = []
        for lane, nbytes in zip(crew.active(), sizes(crew), strict=True):
            if nbytes % GRANULE or not nbytes:
                raise Violation(f"a bulk copy moves a positive multiple of {GRANULE} bytes, not {nbytes}", lane)
            lanes = np.array([lane])
            ((data, offsets, _),) = where.locate(crew, GRANULE, lanes)
            last = where.address(crew.registers)[lanes] + (nbytes - GRANULE)
            if where.locator(crew, lanes, last, GRANULE)[0].data is not data:
                raise Violation(f"out-of-bounds bulk copy of {nbytes} bytes", lane)
            if data is crew.batch.shared and crew.batch.recent:
                crew.batch.recent.check(_granule_indices(int(offsets[0]), nbytes, 0), int(crew.warp[lane]))
            found.append(_Region(tensor_maps.Window(data[offsets[0] :][:nbytes], (slice(None),)), (nbytes,)))
        return found

    return regions


def _tensor_regions(op: Instruction, position: int, storing: bool) -> Callable[[Crew], list[_Region]]:
    op.has("tile")
    rank = int(op.choice(("1d", "2d", "3d", "4d", "5d"))[0])
    pointer, vector = op.parts(position)
    maps, axes = (
        per_lane(op, pointer, "u64"),
        [per_lane(op, text, "s32") for text in split_operands(vector.strip("{}"))],
    )

    def region(crew: Crew, map_address: int, corner: list[int]) -> _Region:
        if map_address % _MAP_ALIGNMENT:
            raise Violation(f"misaligned tensor map: {map_address:#x} is not a multiple of {_MAP_ALIGNMENT}")
        address, layout = tensor_maps.decode(crew.launch.memory.view(map_address, tensor_maps.NBYTES).tobytes())
        if not len(layout.shape) == len(corner) == rank:
            raise Violation(f"its tensor map has {len(layout.shape)} axes")
        if corner[0] * layout.itemsize % GRANULE:
            raise Violation(f"misaligned box: its corner {corner} is not a multiple of {GRANULE} bytes into a row")
        if storing and min(corner) < 0:
            raise Violation(f"a box that is stored cannot start at the negative coordinates {corner}")
        if layout.swizzle not in (0, layout.box[0] * layout.itemsize):
            raise Violation("the emulator does not know the layout of a box whose rows are shorter than its swizzle")
        if storing:  # the card fills the last granule of a row whole
            whole = round_up(layout.shape[0], GRANULE // layout.itemsize)
            layout = layout._replace(shape=(whole, *layout.shape[1:]))
        window = tensor_maps.window(crew.launch.memory, address, layout, corner)
        return _Region(window, layout.box[::-1], layout.itemsize, layout.swizzle, _BOX_ALIGNMENT, layout.round_to_tf32)

    return lambda crew: [
        region(crew, address, corner)
        for address, *corner in zip(maps(crew), *(axis(crew) for axis in axes), strict=True)
    ]


@instruction("cp.async.bulk", "cp.reduce.async.bulk")
def bulk_copy(op: Instruction) -> Step:
    op.needs(Trait.COOPERATES | Trait.ONE_CLUSTER)
    op.has("L2::cache_hint", "global", *_SHARED)
    destination, source = (word for word in op.qualifiers if word in ("global", *_SHARED))
    storing, tensor = destination == "global", op.has("tensor")
    if source != "global":
        op.needs(Trait.ASYNC_READS)
    position = 0 if storing else 1
    if tensor:
        regions = _tensor_regions(op, position, storing)
    else:
        regions = _plain_regions(op, position, "global" if storing else source)
    if storing:
        op.choice(("bulk_group",))
        return _store(op, regions)
    op.choice(("mbarrier::complete_tx::bytes",))
    return _load(op, regions, destination, 2 if tensor else 3)


def _load(op: Instruction, regions: Callable[[Crew], list[_Region]], space: str, barrier_position: int) -> Step:
    destination, signals = spaces.place(op, 0, space), barrier_offsets(op, barrier_position, space)
    masks = per_lane(op, barrier_position + 1, "u16") if op.has("multicast::cluster") else None
    statement = op.statement

    def step(crew: Crew) -> None:
        batch, cells = crew.batch, crew.batch.shared.view(UNITS[GRANULE])
        offsets = destination.locate(crew, GRANULE)[0].offsets.tolist()
        for i, (region, offset, signal) in enumerate(zip(regions(crew), offsets, signals(crew), strict=True)):
            if not masks and offset // batch.stride != signal // batch.stride:
                raise Violation("its mbarrier and its destination lie in different blocks")
            values = region.read()
            for block in _receivers(batch, masks(crew)[i]) if masks else [offset // batch.stride]:
                granules = _granules(batch, block * batch.stride + offset % batch.stride, region)
                cells.put(granules, _POISON)
                if batch.recent:
                    batch.recent.forget(granules)
                barrier = batch.state(MBarriers).at(block * batch.stride + signal % batch.stride)
                barrier.deliver(partial(cells.put, granules, values), region.nbytes, statement)

    return step


def _receivers(batch: Batch, mask: int) -> list[int]:
    if not mask or mask >> len(batch.blocks):
        raise Violation(f"the multicast mask {mask:#b} does not fit a cluster of {len(batch.blocks)}")
    blocks = [block for block in range(len(batch.blocks)) if mask >> block & 1]
    if not batch.live[blocks].all():
        raise Violation("multicast to the shared memory of a block that has exited")
    return blocks


def _store(op: Instruction, regions: Callable[[Crew], list[_Region]]) -> Step:
    op.has("noftz")
    source, statement = spaces.place(op, 1, "shared"), op.statement
    reduction = op.choice(UPDATES) if "reduce" in op.name else None

    def write(region: _Region, kind: str | None, granules: Array) -> None:
        if not region.window:
            return
        elements = region.window.elements
        values = granules.view(elements.dtype).reshape(region.shape)[region.window.within]
        if reduction and kind:
            old, new = (np.ascontiguousarray(array).view(DTYPES[kind]) for array in (elements, values))
            values = update_function(reduction, kind, True)(old, new).view(elements.dtype)
        elements[...] = values

    def step(crew: Crew) -> None:
        batch, stores = crew.batch, crew.batch.state(_Stores)
        offsets = source.locate(crew, GRANULE)[0].offsets.tolist()
        for lane, thread, region, offset in zip(crew.active(), _threads(crew), regions(crew), offsets, strict=True):
            kind = op.kind if op.types else _REDUCED_TYPES.get(region.itemsize)
            if reduction and (not kind or region.round_to_tf32):
                raise Violation("the emulator reduces only into tensors of 32-bit and 64-bit integers")
            granules = _granules(batch, offset, region)
            if batch.recent:
                batch.recent.check(granules, int(crew.warp[lane]))
            early, group = batch.shared.view(UNITS[GRANULE]).take(granules), stores.committed.get(thread, 0)
            stores.pending.append(_Store(statement, thread, group, granules, early, partial(write, region, kind)))

    return step


@instruction("cp.async.bulk.commit_group")
def commit(op: Instruction) -> Step:
    op.needs(Trait.ONE_CLUSTER)

    def step(crew: Crew) -> None:
        committed = crew.batch.state(_Stores).committed
        for thread in _threads(crew):
            committed[thread] = committed.get(thread, 0) + 1

    return step


@instruction("cp.async.bulk.wait_group")
def wait(op: Instruction) -> Step:
    op.needs(Trait.ONE_CLUSTER)
    allowed, only_read = op.constant(0), op.has("read")
    return lambda crew: crew.batch.state(_Stores).wait(set(_threads(crew)), allowed, only_read)
