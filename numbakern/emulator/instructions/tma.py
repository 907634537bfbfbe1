"""TMA: `cp.async.bulk` and `cp.reduce.async.bulk`, plain and of tensors.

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
from numbakern.emulator import state_spaces, tensor_maps
from numbakern.emulator.control_flow import Handler
from numbakern.emulator.faults import Violation
from numbakern.emulator.instructions.atomics import UPDATES, update_function
from numbakern.emulator.instructions.conversions import to_tf32
from numbakern.emulator.instructions.mbarriers import MBarriers, barrier_offsets, per_lane
from numbakern.emulator.kernel_info import Trait
from numbakern.emulator.launch import CHUNK, Wave
from numbakern.emulator.opcodes import instruction
from numbakern.emulator.operands import Instruction
from numbakern.emulator.parser import Statement, split_operands
from numbakern.emulator.ptx_types import DTYPES, UNITS, Array, poisoned
from numbakern.emulator.warps import LockstepWarps

_SHARED = ("shared::cluster", "shared::cta", "shared")
_BOX_ALIGNMENT = 128
_MAP_ALIGNMENT = 64
_POISON = poisoned(1, UNITS[CHUNK])
# A reduction takes its type from the tensor map, and the runtime makes maps of unsigned integers.
_REDUCED_TYPES = {4: "u32", 8: "u64"}


class _Region(NamedTuple):
    """The global or remote side of one thread's copy: a box of a tensor, or a plain run of bytes."""

    in_bounds: tensor_maps.InBounds | None
    shape: tuple[int, ...]
    itemsize: int = 1
    swizzle: int = 0
    alignment: int = CHUNK
    round_to_tf32: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    def read(self) -> Array:
        """The region's chunks, with zeros for what lies outside the tensor."""
        box = np.zeros(self.shape, UNITS[self.itemsize])
        if self.in_bounds:
            box[self.in_bounds.within] = self.in_bounds.elements
        if self.round_to_tf32:
            box = to_tf32(box.view(np.float32), "rn")
        return box.reshape(-1).view(UNITS[CHUNK])


@dataclass(eq=False)
class _Store:
    statement: Statement
    thread: tuple[int, int]
    group: int
    chunks: Array
    contents: Array
    """What shared memory held when the copy was issued."""
    write: Callable[[Array], None]
    has_read: bool = False


class _Stores:
    """The bulk stores of a wave that have not reached global memory, and the groups that each thread has committed."""

    def __init__(self, wave: Wave) -> None:
        self.wave = wave
        self.pending: list[_Store] = []
        self.committed: dict[tuple[int, int], int] = {}
        wave.on_block_exit.append(self._finish_block)

    def wait(self, threads: set[tuple[int, int]], allowed: int, only_read: bool) -> None:
        cells = self.wave.shared.view(UNITS[CHUNK])
        for store in list(self.pending):
            if store.thread in threads and store.group < self.committed.get(store.thread, 0) - allowed:
                if not store.has_read and cells.take(store.chunks).tobytes() != store.contents.tobytes():
                    raise Violation(f"shared memory was overwritten while {store.statement} was reading it")
                store.has_read = True
                if not only_read:
                    self._write(store)

    def _write(self, store: _Store) -> None:
        store.write(store.contents)
        self.pending.remove(store)
        self.wave.launch.progress += 1

    def _finish_block(self, block: int) -> None:
        for store in [store for store in self.pending if store.thread[0] == block]:
            if not store.has_read:
                raise Violation(f"a block exits without waiting for {store.statement} to read its shared memory")
            self._write(store)


def _threads(warps: LockstepWarps) -> list[tuple[int, int]]:
    return [(warps.first_block, thread) for thread in warps.thread[warps.lanes].tolist()]


@lru_cache(1024)
def _chunk_indices(offset: int, nbytes: int, swizzle: int) -> Array:
    return tensor_maps.swizzled(np.arange(offset, offset + nbytes, CHUNK), swizzle) // CHUNK


def _chunks(wave: Wave, offset: int, region: _Region) -> Array:
    """The indices in shared memory of a region's chunks, when the region starts at `offset`."""
    within = offset % wave.stride
    if within % region.alignment:
        raise Violation(f"misaligned bulk copy: shared offset {within} is not a multiple of {region.alignment}")
    if within + region.nbytes > wave.shared_bytes:
        raise Violation(
            f"out-of-bounds access to {region.nbytes} bytes of shared memory: "
            f"offset {within} of {wave.shared_bytes} bytes"
        )
    return _chunk_indices(offset, region.nbytes, region.swizzle)


def _plain_regions(op: Instruction, position: int, space: str) -> Callable[[LockstepWarps], list[_Region]]:
    where, sizes = state_spaces.address_operand(op, position, space), per_lane(op, 2, "u32")

    def regions(warps: LockstepWarps) -> list[_Region]:
        found = []
        for lane, nbytes in zip(warps.active_lane_list(), sizes(warps), strict=True):
            if nbytes % CHUNK or not nbytes:
                raise Violation(f"a bulk copy moves a positive multiple of {CHUNK} bytes, not {nbytes}", lane)
            lanes = np.array([lane])
            ((data, offsets, _),) = where.translate(warps, CHUNK, lanes)
            last = where.address(warps.registers)[lanes] + (nbytes - CHUNK)
            if where.translator(warps, lanes, last, CHUNK)[0].data is not data:
                raise Violation(f"out-of-bounds bulk copy of {nbytes} bytes", lane)
            if data is warps.wave.shared and warps.wave.generic_writes:
                warps.wave.generic_writes.check(_chunk_indices(int(offsets[0]), nbytes, 0), int(warps.warp[lane]))
            found.append(_Region(tensor_maps.InBounds(data[offsets[0] :][:nbytes], (slice(None),)), (nbytes,)))
        return found

    return regions


def _tensor_regions(op: Instruction, position: int, storing: bool) -> Callable[[LockstepWarps], list[_Region]]:
    op.has("tile")
    rank = int(op.choice(("1d", "2d", "3d", "4d", "5d"))[0])
    pointer, vector = op.parts(position)
    maps, axes = (
        per_lane(op, pointer, "u64"),
        [per_lane(op, text, "s32") for text in split_operands(vector.strip("{}"))],
    )

    def region(warps: LockstepWarps, map_address: int, coordinates: list[int]) -> _Region:
        if map_address % _MAP_ALIGNMENT:
            raise Violation(f"misaligned tensor map: {map_address:#x} is not a multiple of {_MAP_ALIGNMENT}")
        address, layout = tensor_maps.decode(warps.launch.memory.view(map_address, tensor_maps.NBYTES).tobytes())
        if not len(layout.shape) == len(coordinates) == rank:
            raise Violation(f"the tensor map has {len(layout.shape)} axes")
        if coordinates[0] * layout.itemsize % CHUNK:
            raise Violation(f"misaligned box: its start {coordinates} is not a multiple of {CHUNK} bytes into a row")
        if storing and min(coordinates) < 0:
            raise Violation(f"a box that is stored cannot start at the negative coordinates {coordinates}")
        if layout.swizzle not in (0, layout.box[0] * layout.itemsize):
            raise Violation("the emulator does not know the layout of a box whose rows are shorter than its swizzle")
        if storing:  # the card fills the last chunk of a row whole
            whole = round_up(layout.shape[0], CHUNK // layout.itemsize)
            layout = layout._replace(shape=(whole, *layout.shape[1:]))
        in_bounds = tensor_maps.in_bounds(warps.launch.memory, address, layout, coordinates)
        return _Region(
            in_bounds, layout.box[::-1], layout.itemsize, layout.swizzle, _BOX_ALIGNMENT, layout.round_to_tf32
        )

    return lambda warps: [
        region(warps, address, coordinates)
        for address, *coordinates in zip(maps(warps), *(axis(warps) for axis in axes), strict=True)
    ]


@instruction("cp.async.bulk", "cp.reduce.async.bulk")
def bulk_copy(op: Instruction) -> Handler:
    op.needs(Trait.COOPERATES | Trait.ONE_CLUSTER)
    op.has("L2::cache_hint", "global", *_SHARED)
    destination, source = (word for word in op.qualifiers if word in ("global", *_SHARED))
    storing, tensor = destination == "global", op.has("tensor")
    if source != "global":
        op.needs(Trait.ASYNC_PROXY_READS)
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


def _load(
    op: Instruction, regions: Callable[[LockstepWarps], list[_Region]], space: str, barrier_position: int
) -> Handler:
    destination, mbarriers = state_spaces.address_operand(op, 0, space), barrier_offsets(op, barrier_position, space)
    masks = per_lane(op, barrier_position + 1, "u16") if op.has("multicast::cluster") else None
    statement = op.statement

    def execute(warps: LockstepWarps) -> None:
        wave, cells = warps.wave, warps.wave.shared.view(UNITS[CHUNK])
        offsets = destination.translate(warps, CHUNK)[0].offsets.tolist()
        for i, (region, offset, mbarrier) in enumerate(zip(regions(warps), offsets, mbarriers(warps), strict=True)):
            if not masks and offset // wave.stride != mbarrier // wave.stride:
                raise Violation("the mbarrier and the destination lie in different blocks")
            values = region.read()
            for block in _receivers(wave, masks(warps)[i]) if masks else [offset // wave.stride]:
                chunks = _chunks(wave, block * wave.stride + offset % wave.stride, region)
                cells.put(chunks, _POISON)
                if wave.generic_writes:
                    wave.generic_writes.forget(chunks)
                barrier = wave.state(MBarriers).at(block * wave.stride + mbarrier % wave.stride)
                barrier.track(partial(cells.put, chunks, values), region.nbytes, statement)

    return execute


def _receivers(wave: Wave, mask: int) -> list[int]:
    if not mask or mask >> len(wave.blocks):
        raise Violation(f"the multicast mask {mask:#b} does not fit a cluster of {len(wave.blocks)}")
    blocks = [block for block in range(len(wave.blocks)) if mask >> block & 1]
    if not wave.live[blocks].all():
        raise Violation("multicast to the shared memory of a block that has exited")
    return blocks


def _store(op: Instruction, regions: Callable[[LockstepWarps], list[_Region]]) -> Handler:
    op.has("noftz")
    source, statement = state_spaces.address_operand(op, 1, "shared"), op.statement
    reduction = op.choice(UPDATES) if "reduce" in op.name else None

    def write(region: _Region, kind: str | None, chunks: Array) -> None:
        if not region.in_bounds:
            return
        elements = region.in_bounds.elements
        values = chunks.view(elements.dtype).reshape(region.shape)[region.in_bounds.within]
        if reduction and kind:
            old, new = (np.ascontiguousarray(array).view(DTYPES[kind]) for array in (elements, values))
            values = update_function(reduction, kind, True)(old, new).view(elements.dtype)
        elements[...] = values

    def execute(warps: LockstepWarps) -> None:
        wave, stores = warps.wave, warps.wave.state(_Stores)
        offsets = source.translate(warps, CHUNK)[0].offsets.tolist()
        for lane, thread, region, offset in zip(
            warps.active_lane_list(), _threads(warps), regions(warps), offsets, strict=True
        ):
            kind = op.kind if op.types else _REDUCED_TYPES.get(region.itemsize)
            if reduction and (not kind or region.round_to_tf32):
                raise Violation("the emulator reduces only into tensors of 32-bit and 64-bit integers")
            chunks = _chunks(wave, offset, region)
            if wave.generic_writes:
                wave.generic_writes.check(chunks, int(warps.warp[lane]))
            contents, group = wave.shared.view(UNITS[CHUNK]).take(chunks), stores.committed.get(thread, 0)
            stores.pending.append(_Store(statement, thread, group, chunks, contents, partial(write, region, kind)))

    return execute


@instruction("cp.async.bulk.commit_group")
def commit(op: Instruction) -> Handler:
    op.needs(Trait.ONE_CLUSTER)

    def execute(warps: LockstepWarps) -> None:
        committed = warps.wave.state(_Stores).committed
        for thread in _threads(warps):
            committed[thread] = committed.get(thread, 0) + 1

    return execute


@instruction("cp.async.bulk.wait_group")
def wait(op: Instruction) -> Handler:
    op.needs(Trait.ONE_CLUSTER)
    allowed, only_read = op.constant(0), op.has("read")
    return lambda warps: warps.wave.state(_Stores).wait(set(_threads(warps)), allowed, only_read)
