"""Instructions that the lanes of a warp carry out together."""

from collections.abc import Callable

import numpy as np

from numbakern.emulator.crew import Crew
from numbakern.emulator.faults import Violation
from numbakern.emulator.formats import DTYPES, WARP, Array
from numbakern.emulator.operands import Instruction
from numbakern.emulator.program import Action, Gate, Reader, Step
from numbakern.emulator.table import instruction

_ALL_LANES = 0xFFFFFFFF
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


def live_lanes_meet(crew: Crew) -> Array:
    """Admit the warps in which every lane that has not exited is here."""
    return crew.mask if crew.alone else crew.mask & (ballot(crew.live ^ crew.mask) == 0)


def _whole_warps_meet(crew: Crew) -> Array:
    admitted = live_lanes_meet(crew)
    if crew.live_count < crew.width and np.count_nonzero(short := admitted & (ballot(crew.live) != _ALL_LANES)):
        raise Violation("it needs all 32 lanes of the warp, but some have exited or never existed", int(short.argmax()))
    return admitted


WHOLE_WARPS = Gate(_whole_warps_meet)


def _members(op: Instruction) -> tuple[Gate, Reader]:
    """The gate at which the lanes named by the last operand meet, and that operand."""
    members = op.read(len(op.operands) - 1, "b32")
    if op.operands[-1].lower() in ("-1", "0xffffffff", "4294967295"):
        return Gate(live_lanes_meet), members

    def admit(crew: Crew) -> Array:
        named = members(crew.registers)
        if np.count_nonzero(outside := crew.mask & (named >> crew.lane & 1 == 0)):
            raise Violation("the thread is not in its own member mask", int(outside.argmax()))
        return crew.mask if crew.alone else crew.mask & (ballot(crew.live ^ crew.mask) & named == 0)

    return Gate(admit), members


def _by_warp(values: Array) -> Array:
    """For each lane, a row of its warp's values."""
    return values.reshape(-1, WARP).repeat(WARP, axis=0)


@instruction("shfl.sync")
def shuffle(op: Instruction) -> list[Action]:
    mode, (gate, members) = op.choice(("up", "down", "bfly", "idx")), _members(op)
    value, distance, bounds = (op.read(position, "b32") for position in (1, 2, 3))
    target, *valid = (op.target(part, kind) for part, kind in zip(op.parts(0), ("b32", "pred"), strict=False))
    everyone = gate.admit is live_lanes_meet

    def route(crew: Crew) -> tuple[Array, Array]:
        lane, offset, packed = crew.lane, distance(crew.registers) & 31, bounds(crew.registers)
        segment = packed >> 8 & 31
        limit = lane & segment | packed & 31 & ~segment
        if mode == "idx":
            source = lane & segment | offset & ~segment
        else:
            source = lane ^ offset if mode == "bfly" else lane - offset if mode == "up" else lane + offset
        inside = source >= limit if mode == "up" else source <= limit
        return np.where(inside, crew.index - lane + source, crew.index), inside

    def step(crew: Crew) -> None:
        # Registers' arrays never change, so the same two arrays mean the same route.
        routes, key = crew.state(_Routes), (distance(crew.registers), bounds(crew.registers))
        known = routes.get(step)
        if not known or known[0] is not key[0] or known[1] is not key[1]:
            known = routes[step] = (*key, *route(crew))
        source, inside = known[2:]
        result = value(crew.registers).take(source)
        if crew.count < crew.width:
            result[~crew.mask.take(source)] = _ALL_LANES
        if not everyone:
            result[members(crew.registers) >> source % WARP & 1 == 0] = _ALL_LANES
        target.write(crew, result)
        for flag in valid:
            flag.write(crew, inside)

    return [gate, step]


class _Routes(dict[Step, tuple[Array, ...]]):
    """The operands with which each shuffle last ran, the lanes that it read, and which were in range."""

    def __init__(self, crew: Crew) -> None:
        super().__init__()


@instruction("vote.sync")
def vote(op: Instruction) -> list[Action]:
    verdicts: dict[str, Callable[[Array, Array], Array]] = {
        "ballot": lambda votes, voters: votes,
        "all": np.equal,
        "any": lambda votes, voters: votes != 0,
        "uni": lambda votes, voters: (votes == 0) | (votes == voters),
    }
    verdict, (gate, members) = verdicts[op.choice(verdicts)], _members(op)
    flag, target = op.read(1, "pred"), op.target(0, op.kind)

    def step(crew: Crew) -> None:
        voters = ballot(crew.mask) & members(crew.registers)
        target.write(crew, verdict(ballot(flag(crew.registers)) & voters, voters))

    return [gate, step]


@instruction("match")
def match(op: Instruction) -> list[Action]:
    op.has("sync")
    unanimous, (gate, members), value = op.choice(("any", "all")) == "all", _members(op), op.read(1, op.kind)
    target, *agreed = (op.target(part, kind) for part, kind in zip(op.parts(0), ("b32", "pred"), strict=False))

    def step(crew: Crew) -> None:
        values, present = value(crew.registers), ballot(crew.mask) & members(crew.registers)
        same = _packed(_by_warp(values) == values[:, None]) & present
        target.write(crew, same * (same == present) if unanimous else same)
        for flag in agreed:
            flag.write(crew, same == present)

    return [gate, step]


@instruction("redux.sync", types=("u32", "s32", "b32"))
def reduce(op: Instruction) -> list[Action]:
    name, (gate, members), dtype = op.choice(_REDUCTIONS), _members(op), DTYPES[op.kind]
    value, target = op.read(1, op.kind), op.target(0, op.kind)
    neutral = {"min": np.iinfo(dtype).max, "max": np.iinfo(dtype).min, "and": _ALL_LANES}.get(name, 0)

    def step(crew: Crew) -> None:
        present = (ballot(crew.mask) & members(crew.registers))[:, None] >> _LANE_NUMBERS & 1
        terms = np.where(present, _by_warp(value(crew.registers)), dtype.type(neutral))
        target.write(crew, _REDUCTIONS[name].reduce(terms, axis=1, dtype=dtype))

    return [gate, step]


@instruction("elect.sync")
def elect(op: Instruction) -> list[Action]:
    (gate, members), (leader_name, chosen_name) = _members(op), op.parts(0)
    leader, chosen = op.target(leader_name, "u32"), op.target(chosen_name, "pred")

    def step(crew: Crew) -> None:
        present = ballot(crew.mask) & members(crew.registers)
        lowest = np.bitwise_count(~present & present - 1).astype(np.uint32)
        leader.write(crew, lowest)
        chosen.write(crew, lowest == crew.lane)

    return [gate, step]


@instruction("activemask")
def active_mask(op: Instruction) -> Step:
    target = op.target(0, "b32")
    return lambda crew: target.write(crew, ballot(crew.mask))


class _WarpBarrier:
    """Lanes may meet at different `bar.warp.sync` instructions, so each lane's wait is recorded."""

    def __init__(self, crew: Crew) -> None:
        self.waiting = np.zeros(crew.width, np.bool_)
        self.members = np.zeros(crew.width, np.uint32)


@instruction("bar.warp.sync")
def warp_barrier(op: Instruction) -> list[Action]:
    members = op.read(0, "b32")

    def arrive(crew: Crew) -> None:
        if not crew.alone:
            barrier = crew.state(_WarpBarrier)
            barrier.waiting |= crew.mask
            np.copyto(barrier.members, members(crew.registers), where=crew.mask)

    def admit(crew: Crew) -> Array:
        barrier = crew.state(_WarpBarrier)
        if np.count_nonzero(barrier.waiting):
            barrier.waiting &= ballot(crew.live & ~barrier.waiting) & barrier.members != 0
            return crew.mask & ~barrier.waiting
        return crew.mask

    return [arrive, Gate(admit)]
