"""Hopper's warpgroup instructions. In a kernel that has any, each crew is one warpgroup.

An accumulator in flight is an array of poison that is filled in place when its group is waited for. Moves share
arrays, so a copy that the compiler makes meanwhile gets the result too, as it does once ptxas has merged the two
registers. A move by only some lanes is made again once the result is there. Any arithmetic sees the poison.
"""

from dataclasses import dataclass, field
from functools import lru_cache
from operator import is_, itemgetter
from typing import NamedTuple

import numpy as np

from numbakern.base.integers import round_up
from numbakern.emulator.blocks import GRANULE, SHARED_START, Batch
from numbakern.emulator.crew import Crew
from numbakern.emulator.faults import Violation
from numbakern.emulator.formats import DTYPES, UNITS, WARP, WARPGROUP, Array, poisoned
from numbakern.emulator.instructions.matrices import (
    TILE,
    accumulate,
    accumulator_register,
    factor_matrices,
    factor_values,
)
from numbakern.emulator.limits import REGISTER_GRAIN
from numbakern.emulator.operands import Instruction
from numbakern.emulator.program import Action, Gate, Reader, Trait
from numbakern.emulator.syntax import Statement
from numbakern.emulator.table import instruction
from numbakern.emulator.tensor_maps import swizzled

_ROWS = 64
_WARPS = WARPGROUP // WARP
_DEPTHS = {"f16": 16, "bf16": 16, "tf32": 8, "e4m3": 32, "e5m2": 32, "s8": 32, "u8": 32}
_SWIZZLES = (0, 128, 64, 32)
_FIELD = 0x3FFF
_EVERY_WARP = -2  # matches no writer: all four warps read all of B
_REGISTER_RANGE = range(24, 257, REGISTER_GRAIN)


class _SharedRead(NamedTuple):
    """A factor in shared memory, which must not change until the product is waited for."""

    statement: Statement
    granules: Array
    contents: bytes


@dataclass(eq=False)
class _Chain:
    """Consecutive products of one group into one accumulator."""

    group: int
    kind: str
    saturates: bool
    addend: tuple[Array, ...] | None
    total: Array
    result: Array
    rows: tuple[Array, ...]
    reads: list[_SharedRead] = field(default_factory=list)


class _Pipeline:
    """A warpgroup's products in flight."""

    def __init__(self, crew: Crew) -> None:
        self.chains: list[_Chain] = []
        self.committed = 0
        self.fenced = False
        self.latest: dict[int, _Chain] = {}
        """The last chain into each accumulator, by its first slot."""


def _warpgroup_meets(crew: Crew) -> Array:
    if crew.live_count != WARPGROUP:
        raise Violation(f"it needs all {WARPGROUP} threads of the warpgroup, but {crew.live_count} are left")
    return crew.mask if crew.alone else np.zeros_like(crew.mask)


def _gate(op: Instruction) -> Gate:
    op.has("sync", "aligned")
    op.needs(Trait.WARPGROUPS | Trait.ONE_CLUSTER | Trait.COOPERATES)
    return Gate(_warpgroup_meets)


@lru_cache(4096)
def _layout(descriptor: int, rows: int, transposed: bool) -> tuple[Array, int, int]:
    """The granules of a factor, as offsets into a block's shared memory, and the least and greatest of them.

    K-major, they are shaped rows x 2. Transposed, they are shaped 16 x (rows / 8).
    """
    start, leading, stride = ((descriptor >> shift & _FIELD) * GRANULE for shift in (0, 16, 32))
    span = _SWIZZLES[descriptor >> 62]
    if descriptor >> 49 & 7:
        raise Violation("the emulator does not know matrix descriptors with a base offset")
    if transposed:
        k, column = np.ogrid[: 2 * TILE, : rows // TILE]
        if span:
            atom, within = np.divmod(column * GRANULE, span)
            offsets = atom * leading + within + k % TILE * span + k // TILE * stride
        else:
            offsets = column * stride + k % TILE * GRANULE + k // TILE * leading
    else:
        row, half = np.ogrid[:rows, :2]
        offsets = row // TILE * stride + row % TILE * (span or GRANULE) + half * (GRANULE if span else leading)
    granules = (swizzled(start + offsets, span) - SHARED_START) // GRANULE
    return granules, int(granules.min()), int(granules.max())


def _uniform(values: Array, what: str) -> int:
    if values.tobytes() != values[:1].tobytes() * len(values):
        raise Violation(f"{what} differs between the threads of the warpgroup", int((values != values[0]).argmax()))
    return int(values[0])


class _SharedFactor(NamedTuple):
    descriptor: Reader
    kind: str
    rows: int
    transposed: bool
    readers: Array | int
    """The warp that reads each granule."""

    def fetch(self, crew: Crew, statement: Statement, reads: list[_SharedRead]) -> Array:
        """The rows x K matrix."""
        batch, descriptor = crew.batch, _uniform(self.descriptor(crew.registers), "a matrix descriptor")
        granules, least, greatest = _layout(descriptor, self.rows, self.transposed)
        if least < 0 or (greatest + 1) * GRANULE > batch.shared_bytes:
            raise Violation(
                f"out-of-bounds access to shared memory: the descriptor {descriptor:#x} covers offsets "
                f"{least * GRANULE} to {(greatest + 1) * GRANULE} of {batch.shared_bytes} bytes"
            )
        granules = granules + crew.home * batch.stride // GRANULE
        if batch.recent:
            first_warp = int(crew.warp[0])
            batch.recent.check(granules, self.readers if isinstance(self.readers, int) else self.readers + first_warp)
        cells = batch.shared.view(UNITS[GRANULE]).take(granules)
        reads.append(_SharedRead(statement, granules, cells.tobytes()))
        values = factor_values(cells.view(np.uint32), self.kind)
        return values.T if self.transposed else values


@instruction("wgmma.mma_async")
def multiply_accumulate(op: Instruction) -> list[Action]:
    gate, shape, (result, left, right) = _gate(op), op.matching(r"m64n(\d+)k(\d+)"), op.types
    if not shape or int(shape[2]) != _DEPTHS.get(left):
        raise Violation("the emulator does not know this shape")
    op.needs(Trait.ASYNC_READS)
    columns, saturates, statement = int(shape[1]), op.has("satfinite"), op.statement
    from_registers = op.operands[1][0] == "{"
    options = [op.constant(position) for position in range(4, len(op.operands))]
    negates, transposes = options[:2].count(-1) == 1, [0, 0, *options[2:]][-2:]

    dtype = DTYPES[accumulator_register(result)]
    slots = [target.slot for target in op.targets(0, accumulator_register(result))]
    if len(slots) * dtype.itemsize * WARPGROUP != _ROWS * columns * DTYPES[result].itemsize:
        raise Violation(f"its accumulator cannot have {len(slots)} registers")
    op.reads += slots
    accumulator, stored = itemgetter(*slots), op.scope.slots.program.dtypes[slots[0]]
    keeps, b = op.read(3, "pred"), _SharedFactor(op.read(2, "b64"), right, columns, bool(transposes[1]), _EVERY_WARP)
    if from_registers:
        fragments = op.read_all(1, "b32")
    else:
        owners = np.arange(_ROWS) // (_ROWS // _WARPS)
        readers = owners[::TILE] if transposes[0] else owners[:, None]
        a = _SharedFactor(op.read(1, "b64"), left, _ROWS, bool(transposes[0]), readers)

    def step(crew: Crew) -> None:
        pipeline, registers = crew.state(_Pipeline), crew.registers
        current, chain = accumulator(registers), pipeline.latest.get(slots[0])
        untouched = chain is not None and len(chain.rows) == len(current) and all(map(is_, current, chain.rows))
        if not pipeline.fenced and (from_registers or not untouched):
            raise Violation("its registers were written with no wgmma.fence since")
        reads: list[_SharedRead] = []
        if from_registers:
            first = factor_matrices(fragments(registers), left, _ROWS // _WARPS).reshape(_ROWS, -1)
        else:
            first = a.fetch(crew, statement, reads)
        product = (-first if negates else first) @ b.fetch(crew, statement, reads).T
        adds = _uniform(keeps(registers), "scale-d")
        if chain and untouched and adds and chain.group == pipeline.committed:
            chain.total += product
        else:
            values = poisoned((len(slots), WARPGROUP), stored)
            addend = current if adds else None
            chain = _Chain(pipeline.committed, result, saturates, addend, product, values, tuple(values))
            pipeline.chains.append(chain)
            crew.late_moves = crew.late_moves or []
            pipeline.latest[slots[0]] = chain
            for slot, row in zip(slots, chain.rows, strict=True):
                registers[slot] = row
        chain.reads += reads

    return [gate, step]


def _land(batch: Batch, chain: _Chain) -> None:
    for statement, granules, contents in chain.reads:
        if batch.shared.view(UNITS[GRANULE]).take(granules).tobytes() != contents:
            raise Violation(f"shared memory changed while {statement} was reading it")
    dtype = DTYPES[accumulator_register(chain.kind)]
    addend = np.concatenate(chain.addend).view(dtype).reshape(-1, WARPGROUP) if chain.addend else None
    products = chain.total.reshape(_WARPS, _ROWS // _WARPS, -1)
    chain.result.view(dtype)[...] = accumulate(products, addend, chain.kind, chain.saturates)


def _repeat_moves(crew: Crew, in_flight: list[_Chain]) -> None:
    """Make the crew's late moves again, and keep those that still depend on a product in flight."""
    awaited, kept = {id(chain.result) for chain in in_flight}, []
    for move in crew.late_moves or ():
        merged, mask, *sources = move
        merged[...] = np.where(mask, *sources)
        if any(id(source) in awaited or id(source.base) in awaited for source in sources):
            awaited.add(id(merged))
            kept.append(move)
    crew.late_moves = kept


@instruction("wgmma.fence")
def fence(op: Instruction) -> list[Action]:
    def step(crew: Crew) -> None:
        crew.state(_Pipeline).fenced = True

    return [_gate(op), step]


@instruction("wgmma.commit_group")
def commit(op: Instruction) -> list[Action]:
    def step(crew: Crew) -> None:
        crew.state(_Pipeline).committed += 1

    return [_gate(op), step]


@instruction("wgmma.wait_group")
def wait(op: Instruction) -> list[Action]:
    allowed = op.constant(0)

    def step(crew: Crew) -> None:
        pipeline = crew.state(_Pipeline)
        while pipeline.chains and pipeline.chains[0].group < pipeline.committed - allowed:
            _land(crew.batch, pipeline.chains.pop(0))
            _repeat_moves(crew, pipeline.chains)
            if not pipeline.chains:
                pipeline.fenced, crew.late_moves = False, None

    return [_gate(op), step]


class _RegisterPool:
    """The registers for each thread that the warpgroups of a batch hold, and that each block has spare."""

    def __init__(self, batch: Batch) -> None:
        self.held: dict[Crew, int] = {}
        self.spare = [0] * len(batch.blocks)


@instruction("setmaxnreg")
def set_register_count(op: Instruction) -> list[Action]:
    """A request for more registers waits until other warpgroups of the block have given up enough."""
    grows, wanted = op.choice(("inc", "dec")) == "inc", op.constant(0)
    if wanted not in _REGISTER_RANGE:
        raise Violation(f"the count must be a multiple of {REGISTER_GRAIN} from 24 to 256")

    def granted(crew: Crew) -> Array:
        resources, pool = crew.launch.binary.resources, crew.batch.state(_RegisterPool)
        if any("setmaxnreg" in warning for warning in resources.warnings):  # ptxas has dropped the instruction
            return crew.mask
        held = pool.held.get(crew, round_up(resources.registers, REGISTER_GRAIN))
        if wanted != held and grows != (wanted > held):
            raise Violation(f"the warpgroup holds {held} registers for each thread")
        if wanted - held > pool.spare[crew.home]:
            return np.zeros_like(crew.mask)
        pool.spare[crew.home] -= wanted - held
        pool.held[crew] = wanted
        return crew.mask

    return [_gate(op), Gate(granted)]
