"""Warp-level instructions: `shfl`, `vote`, `match`, `redux`, `elect`, `activemask` and `bar.warp.sync`."""

from collections.abc import Callable

import numpy as np

from numbakern.emulator.control_flow import Action, Handler, Reader, WaitUntil
from numbakern.emulator.faults import Violation
from numbakern.emulator.opcodes import instruction
from numbakern.emulator.operands import Instruction
from numbakern.emulator.ptx_types import DTYPES, WARP, Array
from numbakern.emulator.warps import LockstepWarps

_FULL_MASK = 0xFFFFFFFF
_LANE_NUMBERS = np.arange(WARP, dtype=np.uint32)
_REDUCTIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def _packed(flags: Array) -> Array:
    """Each run of 32 flags as the bits of a word."""
    return np.packbits(flags, bitorder="little").view(np.uint32)


def ballot(flags: Array) -> Array:
    """For each lane, the flags of its warp as the bits of a word."""
    return _packed(flags).repeat(WARP)


def live_lanes_converged(warps: LockstepWarps) -> Array:
    """The mask of the warps in which every lane that has not exited is active."""
    return warps.active_mask if warps.converged else warps.active_mask & (ballot(warps.live ^ warps.active_mask) == 0)


def _whole_warps_converged(warps: LockstepWarps) -> Array:
    released = live_lanes_converged(warps)
    if warps.live_count < warps.width and np.count_nonzero(short := released & (ballot(warps.live) != _FULL_MASK)):
        raise Violation(
            "the instruction needs all 32 lanes of the warp, but some have exited or never existed", int(short.argmax())
        )
    return released


WARP_SYNC = WaitUntil(_whole_warps_converged)


def _member_mask(op: Instruction) -> tuple[WaitUntil, Reader]:
    """The wait for the lanes that the member mask names, and a reader of that mask."""
    members = op.read(len(op.operands) - 1, "b32")
    if op.operands[-1].lower() in ("-1", "0xffffffff", "4294967295"):
        return WaitUntil(live_lanes_converged), members

    def ready(warps: LockstepWarps) -> Array:
        named = members(warps.registers)
        if np.count_nonzero(outside := warps.active_mask & (named >> warps.lane & 1 == 0)):
            raise Violation("the thread is not in its own member mask", int(outside.argmax()))
        return (
            warps.active_mask
            if warps.converged
            else warps.active_mask & (ballot(warps.live ^ warps.active_mask) & named == 0)
        )

    return WaitUntil(ready), members


def _by_warp(values: Array) -> Array:
    """For each lane, a row of its warp's values."""
    return values.reshape(-1, WARP).repeat(WARP, axis=0)


@instruction("shfl.sync")
def shuffle(op: Instruction) -> list[Action]:
    mode, (sync, members) = op.choice(("up", "down", "bfly", "idx")), _member_mask(op)
    value, distance, bounds = (op.read(position, "b32") for position in (1, 2, 3))
    dst, *valid = (op.dst(part, kind) for part, kind in zip(op.parts(0), ("b32", "pred"), strict=False))
    everyone = sync.ready is live_lanes_converged

    def source_lanes(warps: LockstepWarps) -> tuple[Array, Array]:
        lane, offset, packed = warps.lane, distance(warps.registers) & 31, bounds(warps.registers)
        segment = packed >> 8 & 31
        limit = lane & segment | packed & 31 & ~segment
        if mode == "idx":
            source = lane & segment | offset & ~segment
        else:
            source = lane ^ offset if mode == "bfly" else lane - offset if mode == "up" else lane + offset
        inside = source >= limit if mode == "up" else source <= limit
        return np.where(inside, warps.index - lane + source, warps.index), inside

    def execute(warps: LockstepWarps) -> None:
        # Registers' arrays never change, so the same two arrays mean the same source lanes.
        cached, key = warps.state(_ShuffleSources), (distance(warps.registers), bounds(warps.registers))
        known = cached.get(execute)
        if not known or known[0] is not key[0] or known[1] is not key[1]:
            known = cached[execute] = (*key, *source_lanes(warps))
        source, inside = known[2:]
        result = value(warps.registers).take(source)
        if warps.active_count < warps.width:
            result[~warps.active_mask.take(source)] = _FULL_MASK
        if not everyone:
            result[members(warps.registers) >> source % WARP & 1 == 0] = _FULL_MASK
        dst.write(warps, result)
        for flag in valid:
            flag.write(warps, inside)

    return [sync, execute]


class _ShuffleSources(dict[Handler, tuple[Array, ...]]):
    """The operands with which each shuffle last ran, the lanes that it read, and which were in range."""

    def __init__(self, warps: LockstepWarps) -> None:
        super().__init__()


@instruction("vote.sync")
def vote(op: Instruction) -> list[Action]:
    modes: dict[str, Callable[[Array, Array], Array]] = {
        "ballot": lambda votes, voters: votes,
        "all": np.equal,
        "any": lambda votes, voters: votes != 0,
        "uni": lambda votes, voters: (votes == 0) | (votes == voters),
    }
    mode, (sync, members) = modes[op.choice(modes)], _member_mask(op)
    flag, dst = op.read(1, "pred"), op.dst(0, op.kind)

    def execute(warps: LockstepWarps) -> None:
        voters = ballot(warps.active_mask) & members(warps.registers)
        dst.write(warps, mode(ballot(flag(warps.registers)) & voters, voters))

    return [sync, execute]


@instruction("match")
def match(op: Instruction) -> list[Action]:
    op.has("sync")
    unanimous, (sync, members), value = op.choice(("any", "all")) == "all", _member_mask(op), op.read(1, op.kind)
    dst, *agreed = (op.dst(part, kind) for part, kind in zip(op.parts(0), ("b32", "pred"), strict=False))

    def execute(warps: LockstepWarps) -> None:
        values, present = value(warps.registers), ballot(warps.active_mask) & members(warps.registers)
        same = _packed(_by_warp(values) == values[:, None]) & present
        dst.write(warps, same * (same == present) if unanimous else same)
        for flag in agreed:
            flag.write(warps, same == present)

    return [sync, execute]


@instruction("redux.sync", types=("u32", "s32", "b32"))
def reduce(op: Instruction) -> list[Action]:
    name, (sync, members), dtype = op.choice(_REDUCTIONS), _member_mask(op), DTYPES[op.kind]
    value, dst = op.read(1, op.kind), op.dst(0, op.kind)
    neutral = {"min": np.iinfo(dtype).max, "max": np.iinfo(dtype).min, "and": _FULL_MASK}.get(name, 0)

    def execute(warps: LockstepWarps) -> None:
        present = (ballot(warps.active_mask) & members(warps.registers))[:, None] >> _LANE_NUMBERS & 1
        terms = np.where(present, _by_warp(value(warps.registers)), dtype.type(neutral))
        dst.write(warps, _REDUCTIONS[name].reduce(terms, axis=1, dtype=dtype))

    return [sync, execute]


@instruction("elect.sync")
def elect(op: Instruction) -> list[Action]:
    (sync, members), (leader_name, chosen_name) = _member_mask(op), op.parts(0)
    leader, chosen = op.dst(leader_name, "u32"), op.dst(chosen_name, "pred")

    def execute(warps: LockstepWarps) -> None:
        present = ballot(warps.active_mask) & members(warps.registers)
        lowest = np.bitwise_count(~present & present - 1).astype(np.uint32)
        leader.write(warps, lowest)
        chosen.write(warps, lowest == warps.lane)

    return [sync, execute]


@instruction("activemask")
def active_mask(op: Instruction) -> Handler:
    dst = op.dst(0, "b32")
    return lambda warps: dst.write(warps, ballot(warps.active_mask))


class _WarpBarrier:
    """Lanes may meet at different `bar.warp.sync` instructions, so each lane's wait is recorded."""

    def __init__(self, warps: LockstepWarps) -> None:
        self.waiting = np.zeros(warps.width, np.bool_)
        self.members = np.zeros(warps.width, np.uint32)


@instruction("bar.warp.sync")
def warp_barrier(op: Instruction) -> list[Action]:
    members = op.read(0, "b32")

    def arrive(warps: LockstepWarps) -> None:
        if not warps.converged:
            barrier = warps.state(_WarpBarrier)
            barrier.waiting |= warps.active_mask
            np.copyto(barrier.members, members(warps.registers), where=warps.active_mask)

    def ready(warps: LockstepWarps) -> Array:
        barrier = warps.state(_WarpBarrier)
        if np.count_nonzero(barrier.waiting):
            barrier.waiting &= ballot(warps.live & ~barrier.waiting) & barrier.members != 0
            return warps.active_mask & ~barrier.waiting
        return warps.active_mask

    return [arrive, WaitUntil(ready)]
