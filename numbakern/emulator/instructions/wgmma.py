"""`wgmma` and `setmaxnreg`. In a kernel that has either, each warpgroup runs in lockstep.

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
from numbakern.emulator.control_flow import Action, Reader, WaitUntil
from numbakern.emulator.faults import Violation
from numbakern.emulator.instructions.mma import (
    TILE,
    accumulate,
    accumulator_register,
    fragments_to_matrices,
    matmul,
    operand_values,
)
from numbakern.emulator.kernel_info import Trait
from numbakern.emulator.launch import CHUNK, SHARED_START, Wave
from numbakern.emulator.launch_limits import REGISTER_GRANULARITY
from numbakern.emulator.opcodes import instruction
from numbakern.emulator.operands import Instruction
from numbakern.emulator.parser import Statement
from numbakern.emulator.ptx_types import DTYPES, UNITS, WARP, WARPGROUP, Array, poisoned
from numbakern.emulator.tensor_maps import swizzled
from numbakern.emulator.warps import LockstepWarps

_M = 64
_WARPS = WARPGROUP // WARP
_K = {"f16": 16, "bf16": 16, "tf32": 8, "e4m3": 32, "e5m2": 32, "s8": 32, "u8": 32}
_SWIZZLES = (0, 128, 64, 32)
_FIELD = 0x3FFF
_EVERY_WARP = -2  # matches no writer: all four warps read all of B
_REGISTER_RANGE = range(24, 257, REGISTER_GRANULARITY)


class _SharedRead(NamedTuple):
    """An operand in shared memory, which must not change until the product is waited for."""

    statement: Statement
    chunks: Array
    contents: bytes


@dataclass(eq=False)
class _MmaChain:
    """Consecutive products of one group into one accumulator."""

    group: int
    kind: str
    saturates: bool
    addend: tuple[Array, ...] | None
    acc: Array
    result: Array
    rows: tuple[Array, ...]
    reads: list[_SharedRead] = field(default_factory=list)


class _WgmmaQueue:
    """A warpgroup's products in flight."""

    def __init__(self, warps: LockstepWarps) -> None:
        self.chains: list[_MmaChain] = []
        self.committed = 0
        self.fenced = False
        self.latest: dict[int, _MmaChain] = {}
        """The last chain into each accumulator, by its first slot."""


def _warpgroup_converged(warps: LockstepWarps) -> Array:
    if warps.live_count != WARPGROUP:
        raise Violation(
            f"the instruction needs all {WARPGROUP} threads of the warpgroup, but {warps.live_count} are left"
        )
    return warps.active_mask if warps.converged else np.zeros_like(warps.active_mask)


def _warpgroup_sync(op: Instruction) -> WaitUntil:
    op.has("sync", "aligned")
    op.needs(Trait.WARPGROUPS | Trait.ONE_CLUSTER | Trait.COOPERATES)
    return WaitUntil(_warpgroup_converged)


@lru_cache(4096)
def _layout(descriptor: int, rows: int, transposed: bool) -> tuple[Array, int, int]:
    """The chunks of an operand, as offsets into a block's shared memory, and the least and greatest of them.

    K-major, they are shaped rows x 2. Transposed, they are shaped 16 x (rows / 8).
    """
    start, leading, stride = ((descriptor >> shift & _FIELD) * CHUNK for shift in (0, 16, 32))
    swizzle = _SWIZZLES[descriptor >> 62]
    if descriptor >> 49 & 7:
        raise Violation("the emulator does not know matrix descriptors with a base offset")
    if transposed:
        k, column = np.ogrid[: 2 * TILE, : rows // TILE]
        if swizzle:
            atom, within = np.divmod(column * CHUNK, swizzle)
            offsets = atom * leading + within + k % TILE * swizzle + k // TILE * stride
        else:
            offsets = column * stride + k % TILE * CHUNK + k // TILE * leading
    else:
        row, half = np.ogrid[:rows, :2]
        offsets = row // TILE * stride + row % TILE * (swizzle or CHUNK) + half * (CHUNK if swizzle else leading)
    chunks = (swizzled(start + offsets, swizzle) - SHARED_START) // CHUNK
    return chunks, int(chunks.min()), int(chunks.max())


def _uniform(values: Array, what: str) -> int:
    if values.tobytes() != values[:1].tobytes() * len(values):
        raise Violation(f"{what} differs between the threads of the warpgroup", int((values != values[0]).argmax()))
    return int(values[0])


class _SharedOperand(NamedTuple):
    descriptor: Reader
    kind: str
    rows: int
    transposed: bool
    readers: Array | int
    """The warp that reads each chunk."""

    def fetch(self, warps: LockstepWarps, statement: Statement, reads: list[_SharedRead]) -> Array:
        """Read the operand from shared memory, as a rows x K matrix."""
        wave, descriptor = warps.wave, _uniform(self.descriptor(warps.registers), "a matrix descriptor")
        chunks, least, greatest = _layout(descriptor, self.rows, self.transposed)
        if least < 0 or (greatest + 1) * CHUNK > wave.shared_bytes:
            raise Violation(
                f"out-of-bounds access to shared memory: the descriptor {descriptor:#x} covers offsets "
                f"{least * CHUNK} to {(greatest + 1) * CHUNK} of {wave.shared_bytes} bytes"
            )
        chunks = chunks + warps.first_block * wave.stride // CHUNK
        if wave.generic_writes:
            first_warp = int(warps.warp[0])
            wave.generic_writes.check(
                chunks, self.readers if isinstance(self.readers, int) else self.readers + first_warp
            )
        cells = wave.shared.view(UNITS[CHUNK]).take(chunks)
        reads.append(_SharedRead(statement, chunks, cells.tobytes()))
        values = operand_values(cells.view(np.uint32), self.kind)
        return values.T if self.transposed else values


@instruction("wgmma.mma_async")
def wgmma(op: Instruction) -> list[Action]:
    sync, shape, (result, a_type, b_type) = _warpgroup_sync(op), op.matching(r"m64n(\d+)k(\d+)"), op.types
    if not shape or int(shape[2]) != _K.get(a_type):
        raise Violation("the emulator does not know this shape")
    op.needs(Trait.ASYNC_PROXY_READS)
    n, saturates, statement = int(shape[1]), op.has("satfinite"), op.statement
    from_registers = op.operands[1][0] == "{"
    options = [op.constant(position) for position in range(4, len(op.operands))]
    negates, transposes = options[:2].count(-1) == 1, [0, 0, *options[2:]][-2:]

    dtype = DTYPES[accumulator_register(result)]
    slots = [dst.slot for dst in op.dsts(0, accumulator_register(result))]
    if len(slots) * dtype.itemsize * WARPGROUP != _M * n * DTYPES[result].itemsize:
        raise Violation(f"the accumulator cannot have {len(slots)} registers")
    op.reads += slots
    accumulator, stored = itemgetter(*slots), op.scope.allocator.kernel.dtypes[slots[0]]
    scale_d, b = op.read(3, "pred"), _SharedOperand(op.read(2, "b64"), b_type, n, bool(transposes[1]), _EVERY_WARP)
    if from_registers:
        fragments = op.read_all(1, "b32")
    else:
        owners = np.arange(_M) // (_M // _WARPS)
        readers = owners[::TILE] if transposes[0] else owners[:, None]
        a = _SharedOperand(op.read(1, "b64"), a_type, _M, bool(transposes[0]), readers)

    def execute(warps: LockstepWarps) -> None:
        queue, registers = warps.state(_WgmmaQueue), warps.registers
        current, chain = accumulator(registers), queue.latest.get(slots[0])
        untouched = chain is not None and len(chain.rows) == len(current) and all(map(is_, current, chain.rows))
        if not queue.fenced and (from_registers or not untouched):
            raise Violation("the instruction's registers were written with no wgmma.fence since")
        reads: list[_SharedRead] = []
        if from_registers:
            a_matrix = fragments_to_matrices(fragments(registers), a_type, _M // _WARPS).reshape(_M, -1)
        else:
            a_matrix = a.fetch(warps, statement, reads)
        product = matmul(-a_matrix if negates else a_matrix, b.fetch(warps, statement, reads).T)
        adds = _uniform(scale_d(registers), "scale-d")
        if chain and untouched and adds and chain.group == queue.committed:
            chain.acc += product
        else:
            values = poisoned((len(slots), WARPGROUP), stored)
            addend = current if adds else None
            chain = _MmaChain(queue.committed, result, saturates, addend, product, values, tuple(values))
            queue.chains.append(chain)
            warps.pending_moves = warps.pending_moves or []
            queue.latest[slots[0]] = chain
            for slot, row in zip(slots, chain.rows, strict=True):
                registers[slot] = row
        chain.reads += reads

    return [sync, execute]


def _complete(wave: Wave, chain: _MmaChain) -> None:
    for statement, chunks, contents in chain.reads:
        if wave.shared.view(UNITS[CHUNK]).take(chunks).tobytes() != contents:
            raise Violation(f"shared memory changed while {statement} was reading it")
    dtype = DTYPES[accumulator_register(chain.kind)]
    addend = np.concatenate(chain.addend).view(dtype).reshape(-1, WARPGROUP) if chain.addend else None
    products = chain.acc.reshape(_WARPS, _M // _WARPS, -1)
    chain.result.view(dtype)[...] = accumulate(products, addend, chain.kind, chain.saturates)


def _repeat_moves(warps: LockstepWarps, in_flight: list[_MmaChain]) -> None:
    """Make the pending moves again, and keep those that still depend on a product in flight."""
    awaited, kept = {id(chain.result) for chain in in_flight}, []
    for move in warps.pending_moves or ():
        merged, mask, *sources = move
        merged[...] = np.where(mask, *sources)
        if any(id(source) in awaited or id(source.base) in awaited for source in sources):
            awaited.add(id(merged))
            kept.append(move)
    warps.pending_moves = kept


@instruction("wgmma.fence")
def fence(op: Instruction) -> list[Action]:
    def execute(warps: LockstepWarps) -> None:
        warps.state(_WgmmaQueue).fenced = True

    return [_warpgroup_sync(op), execute]


@instruction("wgmma.commit_group")
def commit(op: Instruction) -> list[Action]:
    def execute(warps: LockstepWarps) -> None:
        warps.state(_WgmmaQueue).committed += 1

    return [_warpgroup_sync(op), execute]


@instruction("wgmma.wait_group")
def wait(op: Instruction) -> list[Action]:
    allowed = op.constant(0)

    def execute(warps: LockstepWarps) -> None:
        queue = warps.state(_WgmmaQueue)
        while queue.chains and queue.chains[0].group < queue.committed - allowed:
            _complete(warps.wave, queue.chains.pop(0))
            _repeat_moves(warps, queue.chains)
            if not queue.chains:
                queue.fenced, warps.pending_moves = False, None

    return [_warpgroup_sync(op), execute]


class _RegisterPool:
    """The registers for each thread that the warpgroups of a wave hold, and that each block has spare."""

    def __init__(self, wave: Wave) -> None:
        self.held: dict[LockstepWarps, int] = {}
        self.spare = [0] * len(wave.blocks)


@instruction("setmaxnreg")
def setmaxnreg(op: Instruction) -> list[Action]:
    """A request for more registers waits until other warpgroups of the block have given up enough."""
    grows, wanted = op.choice(("inc", "dec")) == "inc", op.constant(0)
    if wanted not in _REGISTER_RANGE:
        raise Violation(f"the count must be a multiple of {REGISTER_GRANULARITY} from 24 to 256")

    def granted(warps: LockstepWarps) -> Array:
        resources, pool = warps.launch.binary.resources, warps.wave.state(_RegisterPool)
        if any("setmaxnreg" in warning for warning in resources.warnings):  # ptxas has dropped the instruction
            return warps.active_mask
        held = pool.held.get(warps, round_up(resources.registers, REGISTER_GRANULARITY))
        if wanted != held and grows != (wanted > held):
            raise Violation(f"the warpgroup holds {held} registers for each thread")
        if wanted - held > pool.spare[warps.first_block]:
            return np.zeros_like(warps.active_mask)
        pool.spare[warps.first_block] -= wanted - held
        pool.held[warps] = wanted
        return warps.active_mask

    return [_warpgroup_sync(op), WaitUntil(granted)]
