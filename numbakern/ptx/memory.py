"""Loads and stores. Global addresses are 64-bit byte addresses, and shared ones are 32-bit.

They move raw bytes between memory and `registers` of any dtype. An access must be aligned to its size, up to 16.
"""

from collections.abc import Callable

from numbakern.compiler.language import Registers, architecture, device, instruction, registers, u32, unrolled

Load = Callable[[Registers, int], None]
Store = Callable[[int, Registers], None]

_UNITS = {1: ("u8", "b"), 2: ("b16", "h"), 4: ("b32", "r"), 8: ("f64", "d")}
_ADDRESSES = {"global": "l", "shared": "r", "shared::cluster": "r"}


def _accesses(nbytes: int, unit: int, operand: int) -> tuple[str, list[tuple[str, str, int]]]:
    """The registers' word for `instruction`, and the type, values and offset of each access of at most 16 bytes."""
    unit = min(unit, nbytes)
    kind, letter = _UNITS[unit]
    width = min(nbytes, 16) // unit
    accesses = []
    for first in range(0, nbytes // unit, width):
        names = ", ".join(f"${operand}.{first + i}" for i in range(width))
        accesses.append(
            (f"v{width}.{kind}", f"{{{names}}}", first * unit) if width > 1 else (kind, names, first * unit)
        )
    return f"{nbytes // unit}{letter}", accesses


def load(space: str, nbytes: int, *, unit: int = 4, hints: str = "") -> Load:
    """`load(registers, address)` from `"global"` or `"shared"`. A `unit` of 8 keeps float64 values whole."""
    word, accesses = _accesses(nbytes, unit, 0)
    text = " ".join(f"ld.{space}{hints}.{kind} {names}, [$1+{offset}];" for kind, names, offset in accesses)
    return instruction(text, f"={word} {_ADDRESSES[space]}")


def store(space: str, nbytes: int, *, unit: int = 4, hints: str = "") -> Store:
    """`store(address, registers)`."""
    word, accesses = _accesses(nbytes, unit, 1)
    text = " ".join(f"st.{space}{hints}.{kind} [$0+{offset}], {names};" for kind, names, offset in accesses)
    return instruction(text, f"{_ADDRESSES[space]} {word}")


READ_ONCE = ".L1::no_allocate"
"""A hint for a load of data that this multiprocessor will not read again."""

PAST_L1 = ".cg"
"""A hint for a load that must not find a stale line in L1."""

prefetch_to_l1: Callable[[int], None] = instruction("prefetch.global.L1 [$0];", "l")
prefetch_to_l2: Callable[[int], None] = instruction("prefetch.global.L2 [$0];", "l")

prefetch_bulk: Callable[[int, int], None] = instruction("cp.async.bulk.prefetch.L2.global [$0], $1;", "l r")
"""`prefetch_bulk(address, nbytes)`, by one thread. Both are multiples of 16. It needs sm_90."""

red_add: Callable[[int, int], None] = instruction("red.global.add.s32 [$0], $1;", "l i")
"""`red_add(address, value)` adds to an int32, atomically."""

atom_add: Callable[[int, int], int] = instruction("atom.global.add.s32 $0, [$1], $2;", "l i", "i")
"""The same, and it returns the value before."""

red_add_wide: Callable[[int, int], None] = instruction("red.global.add.u64 [$0], $1;", "l l")
"""`red_add` for an int64."""

red_inc_shared: Callable[[int], None] = instruction("red.shared.add.u32 [$0], 1;", "r")
"""Add 1 to an int32 in shared memory. From sm_80 on, the lanes that name one address take a single step together."""

atom_add_shared: Callable[[int, int], int] = instruction("atom.shared.add.u32 $0, [$1], $2;", "r r", "r")
"""`atom_add` for a uint32 in shared memory."""

_cp_async = instruction("cp.async.cg.shared.global [$0], [$1], 16, $2;", "r l r")
_commit = instruction("cp.async.commit_group;")
_load_16, _store_16 = load("global", 16), store("shared", 16)


@device
def cp_async(target: int, source: int, valid: bool) -> None:
    """Start copying 16 bytes from global to shared memory, or zeros if not `valid`. sm_75 copies at once."""
    if architecture() >= 80:
        _cp_async(target, source, 16 if valid else 0)
    else:
        words = registers(4, u32)
        for i in unrolled(4):
            words[i] = 0
        if valid:
            _load_16(words, source)
        _store_16(target, words)


def cp_async_element(nbytes: int) -> Callable[[int, int], None]:
    """`copy(target, source)` is as `cp_async`, for 4 or 8 bytes, which pass through L1."""
    start = instruction(f"cp.async.ca.shared.global [$0], [$1], {nbytes};", "r l")
    load_global, store_shared = load("global", nbytes), store("shared", nbytes)

    @device
    def copy(target: int, source: int) -> None:
        if architecture() >= 80:
            start(target, source)
        else:
            words = registers(2, u32)
            load_global(words, source)
            store_shared(target, words)

    return copy


@device
def cp_async_commit() -> None:
    """Close a group of this thread's `cp_async` calls."""
    if architecture() >= 80:
        _commit()


def cp_async_wait(pending: int) -> Callable[[], None]:
    """`wait()` until at most `pending` of this thread's groups are unfinished. Other threads need a barrier too."""
    wait_group = instruction(f"cp.async.wait_group {pending};")

    @device
    def wait() -> None:
        if architecture() >= 80:
            wait_group()

    return wait


def store_if(nbytes: int) -> Callable[[int, Registers, bool], None]:
    """`store(address, registers, condition)` of 2, 4 or 8 bytes of global memory, by a predicate.

    A branch would split a loop into blocks that cannot be interleaved.
    """
    kind, letter = _UNITS[nbytes]
    text = f"{{ .reg .pred wanted; setp.ne.b32 wanted, $2, 0; @wanted st.global.{kind} [$0], $1; }}"
    return instruction(text, f"l 1{letter} r")
