"""State spaces: translate each lane's address to an offset in an array, checking bounds and alignment."""

from collections.abc import Callable
from typing import NamedTuple, NoReturn

import numpy as np

from numbakern.emulator.control_flow import Reader
from numbakern.emulator.faults import Violation
from numbakern.emulator.kernel_info import Trait
from numbakern.emulator.launch import CHUNK, RANK_SHIFT, SHARED_START
from numbakern.emulator.operands import Instruction
from numbakern.emulator.ptx_types import UNITS, Array
from numbakern.emulator.warps import ALL_LANES, Lanes, LockstepWarps

WINDOW_BITS = 32
WINDOWS = {"shared": 0x7F00_0000 << WINDOW_BITS, "local": 0x7F00_0001 << WINDOW_BITS}
"""The windows of these state spaces among generic addresses. Parameters and constants are held in global memory."""
SPACE_NAMES = (
    "global",
    "const",
    "param",
    "param::entry",
    "param::func",
    "local",
    "shared",
    "shared::cta",
    "shared::cluster",
)

_OFFSET_BITS = (1 << RANK_SHIFT) - 1


class Access(NamedTuple):
    """The part of an instruction's access that falls in one array."""

    data: Array
    offsets: Array
    """The offset in `data` of each lane's access, in bytes."""
    which: Lanes
    """The index that picks these lanes out of all those that make the access."""


Translator = Callable[[LockstepWarps, Lanes, Array, int], list[Access]]
"""A translator takes some lanes, an address for each of them, and the size of the access."""


class AddressOperand(NamedTuple):
    """A decoded address operand."""

    address: Reader
    translator: Translator

    def translate(self, warps: LockstepWarps, size: int, lanes: Lanes | None = None) -> list[Access]:
        lanes = warps.lanes if lanes is None else lanes
        return self.translator(warps, lanes, self.address(warps.registers)[lanes], size)


def address_operand(op: Instruction, position: int, space: str | None = None) -> AddressOperand:
    """Decode an address operand. Its state space is `space`, or else the one in the opcode."""
    space = space or op.choice(SPACE_NAMES, "generic")
    declared = op.space_of(position)
    if declared and declared != "reg" and (space == "generic" or space.startswith("param")):
        space = declared
    if space.startswith("shared"):
        op.needs(Trait.COOPERATES | (Trait.ONE_CLUSTER if space == "shared::cluster" else Trait.NONE))
        return AddressOperand(op.address(position, "u32"), in_cluster if space == "shared::cluster" else in_shared)
    return AddressOperand(op.address(position, "u64"), {"generic": in_generic, "local": in_local}.get(space, in_global))


def load(accesses: list[Access], size: int) -> Array:
    """The value at each address, as one opaque unit of `size` bytes."""
    unit, shift = UNITS[size], size.bit_length() - 1
    if len(accesses) == 1:
        return accesses[0].data.view(unit).take(accesses[0].offsets >> shift)
    values = np.empty(sum(len(access.offsets) for access in accesses), unit)
    for data, offsets, which in accesses:
        values[which] = data.view(unit).take(offsets >> shift)
    return values


def store(warps: LockstepWarps, lanes: Lanes, accesses: list[Access], values: Array) -> None:
    """Write one unit for each of `lanes`."""
    shift = values.itemsize.bit_length() - 1
    for access in accesses:
        access.data.view(values.dtype).put(access.offsets >> shift, values[access.which])
        if access.data is warps.wave.shared:
            if warps.wave.generic_writes:
                warps.wave.generic_writes.note(access.offsets // CHUNK, warps.warp[lanes][access.which])
        elif access.data is not warps.local:
            warps.launch.progress += 1


def in_global(warps: LockstepWarps, lanes: Lanes, addresses: Array, size: int) -> list[Access]:
    check_alignment(warps, lanes, addresses, size, "global")
    accesses: list[Access] = []
    which: Lanes = ALL_LANES
    while True:
        lowest = int(addresses.argmin())
        try:
            start, nbytes, data = warps.launch.memory.find(int(addresses[lowest]), size)
        except Violation as violation:
            raise Violation(str(violation), int(warps.index[lanes][which][lowest])) from None
        offsets = addresses - np.uint64(start)
        if offsets[offsets.argmax()] <= nbytes - size:
            return [*accesses, Access(data, offsets.view(np.int64), which)]
        inside = offsets <= nbytes - size
        positions = np.arange(len(addresses)) if isinstance(which, slice) else which
        accesses.append(Access(data, offsets[inside].view(np.int64), positions[inside]))
        addresses, which = addresses[~inside], positions[~inside]


def in_shared(warps: LockstepWarps, lanes: Lanes, addresses: Array, size: int) -> list[Access]:
    offsets = addresses - warps.shared_origin[lanes]
    _check_bounds(warps, lanes, offsets, size, warps.wave.shared_bytes, "shared")
    return [Access(warps.wave.shared, offsets.astype(np.int64) + warps.shared_base[lanes], ALL_LANES)]


def in_cluster(warps: LockstepWarps, lanes: Lanes, addresses: Array, size: int) -> list[Access]:
    wave, cluster = warps.wave, warps.launch.geometry.cluster
    if cluster == 1:
        return in_shared(warps, lanes, addresses, size)
    ranks, offsets = (addresses >> RANK_SHIFT).astype(np.int64), (addresses & _OFFSET_BITS) - SHARED_START
    if ranks[worst := ranks.argmax()] >= cluster:
        _raise_for_lane(
            warps, lanes, worst, f"access to the shared memory of block {ranks[worst]} in a cluster of {cluster}"
        )
    _check_bounds(warps, lanes, offsets, size, wave.shared_bytes, "shared")
    if not wave.live[ranks[worst := wave.live[ranks].argmin()]]:
        _raise_for_lane(
            warps, lanes, worst, f"access to the shared memory of block {ranks[worst]} of the cluster, which has exited"
        )
    return [Access(wave.shared, offsets + ranks * wave.stride, ALL_LANES)]


def in_local(warps: LockstepWarps, lanes: Lanes, addresses: Array, size: int) -> list[Access]:
    _check_bounds(warps, lanes, addresses, size, warps.launch.kernel.frame_bytes, "local")
    return [Access(warps.local, addresses.astype(np.int64) + warps.local_base[lanes], ALL_LANES)]


def in_generic(warps: LockstepWarps, lanes: Lanes, addresses: Array, size: int) -> list[Access]:
    if addresses[addresses.argmax()] < WINDOWS["shared"]:
        return in_global(warps, lanes, addresses, size)
    shared, local = (in_window(addresses, space) for space in ("shared", "local"))
    accesses = []
    for translator, chosen, dtype in (
        (in_cluster, shared, "u4"),
        (in_local, local, "u4"),
        (in_global, ~(shared | local), "u8"),
    ):
        if (positions := chosen.nonzero()[0]).size:
            found = translator(warps, warps.index[lanes][positions], addresses[positions].astype(dtype), size)
            accesses += [access._replace(which=positions[access.which]) for access in found]
    return accesses


def in_window(addresses: Array, space: str) -> Array:
    """Which generic addresses lie in shared, or in local, memory."""
    return addresses >> WINDOW_BITS == WINDOWS[space] >> WINDOW_BITS


def _check_bounds(warps: LockstepWarps, lanes: Lanes, offsets: Array, size: int, limit: int, space: str) -> None:
    worst = offsets.argmax()
    if int(offsets[worst]) + size > limit:
        offset = offsets.view(f"i{offsets.itemsize}")[worst]
        problem = f"out-of-bounds access to {size} bytes of {space} memory: offset {offset} of {limit} bytes"
        _raise_for_lane(warps, lanes, worst, problem)
    check_alignment(warps, lanes, offsets, size, space)


def check_alignment(warps: LockstepWarps, lanes: Lanes, addresses: Array, size: int, space: str) -> None:
    if int(np.bitwise_or.reduce(addresses)) & size - 1:
        worst = (addresses % size != 0).argmax()
        _raise_for_lane(
            warps, lanes, worst, f"misaligned access to {size} bytes of {space} memory at {addresses[worst]:#x}"
        )


def _raise_for_lane(warps: LockstepWarps, lanes: Lanes, position: int | np.integer, problem: str) -> NoReturn:
    raise Violation(problem, int(warps.index[lanes][position]))
