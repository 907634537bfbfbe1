"""Turn each lane's address into a place in an array, checking bounds and alignment."""

from collections.abc import Callable
from typing import NamedTuple, NoReturn

import numpy as np

from numbakern.emulator.blocks import GRANULE, RANK_SHIFT, SHARED_START
from numbakern.emulator.crew import EVERY, Crew, Lanes
from numbakern.emulator.faults import Violation
from numbakern.emulator.formats import UNITS, Array
from numbakern.emulator.operands import Instruction
from numbakern.emulator.program import Reader, Trait

WINDOW_BITS = 32
WINDOWS = {"shared": 0x7F00_0000 << WINDOW_BITS, "local": 0x7F00_0001 << WINDOW_BITS}
"""Where these spaces lie among generic addresses. Parameters and constants are held in global memory."""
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


class Piece(NamedTuple):
    """The accesses of one instruction that fall in one array."""

    data: Array
    offsets: Array
    """In bytes."""
    which: Lanes
    """Picks them out of all the accesses."""


Locator = Callable[[Crew, Lanes, Array, int], list[Piece]]
"""Takes some lanes, an address for each of them, and the size of the access."""


class Place(NamedTuple):
    """A decoded address operand."""

    address: Reader
    locator: Locator

    def locate(self, crew: Crew, size: int, lanes: Lanes | None = None) -> list[Piece]:
        lanes = crew.lanes if lanes is None else lanes
        return self.locator(crew, lanes, self.address(crew.registers)[lanes], size)


def place(op: Instruction, position: int, space: str | None = None) -> Place:
    """Decode an address operand. Its state space is `space`, or else the one in the opcode."""
    space = space or op.choice(SPACE_NAMES, "generic")
    declared = op.space_of(position)
    if declared and declared != "reg" and (space == "generic" or space.startswith("param")):
        space = declared
    if space.startswith("shared"):
        op.needs(Trait.COOPERATES | (Trait.ONE_CLUSTER if space == "shared::cluster" else Trait.NONE))
        return Place(op.address(position, "u32"), in_cluster if space == "shared::cluster" else in_shared)
    return Place(op.address(position, "u64"), {"generic": in_generic, "local": in_local}.get(space, in_global))


def load(pieces: list[Piece], size: int) -> Array:
    """The value at each address, as one opaque unit of `size` bytes."""
    unit, shift = UNITS[size], size.bit_length() - 1
    if len(pieces) == 1:
        return pieces[0].data.view(unit).take(pieces[0].offsets >> shift)
    values = np.empty(sum(len(piece.offsets) for piece in pieces), unit)
    for data, offsets, which in pieces:
        values[which] = data.view(unit).take(offsets >> shift)
    return values


def store(crew: Crew, lanes: Lanes, pieces: list[Piece], values: Array) -> None:
    """Write one unit for each of `lanes`."""
    shift = values.itemsize.bit_length() - 1
    for piece in pieces:
        piece.data.view(values.dtype).put(piece.offsets >> shift, values[piece.which])
        if piece.data is crew.batch.shared:
            if crew.batch.recent:
                crew.batch.recent.note(piece.offsets // GRANULE, crew.warp[lanes][piece.which])
        elif piece.data is not crew.local:
            crew.launch.progress += 1


def in_global(crew: Crew, lanes: Lanes, addresses: Array, size: int) -> list[Piece]:
    check_alignment(crew, lanes, addresses, size, "global")
    pieces: list[Piece] = []
    which: Lanes = EVERY
    while True:
        lowest = int(addresses.argmin())
        try:
            start, nbytes, data = crew.launch.memory.find(int(addresses[lowest]), size)
        except Violation as violation:
            raise Violation(str(violation), int(crew.index[lanes][which][lowest])) from None
        offsets = addresses - np.uint64(start)
        if offsets[offsets.argmax()] <= nbytes - size:
            return [*pieces, Piece(data, offsets.view(np.int64), which)]
        inside = offsets <= nbytes - size
        positions = np.arange(len(addresses)) if isinstance(which, slice) else which
        pieces.append(Piece(data, offsets[inside].view(np.int64), positions[inside]))
        addresses, which = addresses[~inside], positions[~inside]


def in_shared(crew: Crew, lanes: Lanes, addresses: Array, size: int) -> list[Piece]:
    offsets = addresses - crew.shared_origin[lanes]
    _check_bounds(crew, lanes, offsets, size, crew.batch.shared_bytes, "shared")
    return [Piece(crew.batch.shared, offsets.astype(np.int64) + crew.shared_base[lanes], EVERY)]


def in_cluster(crew: Crew, lanes: Lanes, addresses: Array, size: int) -> list[Piece]:
    batch, cluster = crew.batch, crew.launch.geometry.cluster
    if cluster == 1:
        return in_shared(crew, lanes, addresses, size)
    ranks, offsets = (addresses >> RANK_SHIFT).astype(np.int64), (addresses & _OFFSET_BITS) - SHARED_START
    if ranks[worst := ranks.argmax()] >= cluster:
        _blame(crew, lanes, worst, f"access to the shared memory of block {ranks[worst]} in a cluster of {cluster}")
    _check_bounds(crew, lanes, offsets, size, batch.shared_bytes, "shared")
    if not batch.live[ranks[worst := batch.live[ranks].argmin()]]:
        _blame(
            crew, lanes, worst, f"access to the shared memory of block {ranks[worst]} of the cluster, which has exited"
        )
    return [Piece(batch.shared, offsets + ranks * batch.stride, EVERY)]


def in_local(crew: Crew, lanes: Lanes, addresses: Array, size: int) -> list[Piece]:
    _check_bounds(crew, lanes, addresses, size, crew.launch.program.frame_bytes, "local")
    return [Piece(crew.local, addresses.astype(np.int64) + crew.local_base[lanes], EVERY)]


def in_generic(crew: Crew, lanes: Lanes, addresses: Array, size: int) -> list[Piece]:
    if addresses[addresses.argmax()] < WINDOWS["shared"]:
        return in_global(crew, lanes, addresses, size)
    shared, local = (in_window(addresses, space) for space in ("shared", "local"))
    pieces = []
    for locator, chosen, dtype in (
        (in_cluster, shared, "u4"),
        (in_local, local, "u4"),
        (in_global, ~(shared | local), "u8"),
    ):
        if (positions := chosen.nonzero()[0]).size:
            found = locator(crew, crew.index[lanes][positions], addresses[positions].astype(dtype), size)
            pieces += [piece._replace(which=positions[piece.which]) for piece in found]
    return pieces


def in_window(addresses: Array, space: str) -> Array:
    """Which generic addresses lie in shared, or in local, memory."""
    return addresses >> WINDOW_BITS == WINDOWS[space] >> WINDOW_BITS


def _check_bounds(crew: Crew, lanes: Lanes, offsets: Array, size: int, limit: int, space: str) -> None:
    worst = offsets.argmax()
    if int(offsets[worst]) + size > limit:
        offset = offsets.view(f"i{offsets.itemsize}")[worst]
        problem = f"out-of-bounds access to {size} bytes of {space} memory: offset {offset} of {limit} bytes"
        _blame(crew, lanes, worst, problem)
    check_alignment(crew, lanes, offsets, size, space)


def check_alignment(crew: Crew, lanes: Lanes, addresses: Array, size: int, space: str) -> None:
    if int(np.bitwise_or.reduce(addresses)) & size - 1:
        worst = (addresses % size != 0).argmax()
        _blame(crew, lanes, worst, f"misaligned access to {size} bytes of {space} memory at {addresses[worst]:#x}")


def _blame(crew: Crew, lanes: Lanes, position: int | np.integer, problem: str) -> NoReturn:
    raise Violation(problem, int(crew.index[lanes][position]))
