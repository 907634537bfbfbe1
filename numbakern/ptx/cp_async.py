"""`cp.async` of any of its sizes, with no zero fill. `memory.py` has its groups, and the copy that can fill."""

from collections.abc import Callable

from numbakern.compiler.language import architecture, device, instruction, registers, u32
from numbakern.ptx import memory


def cp_async_of(size: int, cached: bool) -> Callable[[int, int], None]:
    """`copy(target, source)` starts copying 4, 8 or 16 aligned bytes to shared memory. sm_75 copies at once.

    Only 16 bytes that are not to be `cached` go past L1.
    """
    level = "cg" if size == 16 and not cached else "ca"
    cp_async = instruction(f"cp.async.{level}.shared.global [$0], [$1], {size};", "r l")
    load, store = memory.load("global", size), memory.store("shared", size)

    @device
    def copy(target: int, source: int) -> None:
        if architecture() >= 80:
            cp_async(target, source)
        else:
            words = registers(size // 4, u32)
            load(words, source)
            store(target, words)

    return copy
