"""The GPU's clocks, and flags that the host reads and writes while a kernel runs."""

from collections.abc import Callable

from numbakern.compiler.language import instruction

globaltimer: Callable[[], int] = instruction("mov.u64 $0, %globaltimer;", returns="l")
"""The time in nanoseconds."""
clock64: Callable[[], int] = instruction("mov.u64 $0, %clock64;", returns="l")
"""The count of cycles, which each multiprocessor keeps for itself."""
smid: Callable[[], int] = instruction("mov.u32 $0, %smid;", returns="i")

load_volatile: Callable[[int], int] = instruction("ld.volatile.global.u64 $0, [$1];", "l", returns="l")
store_volatile: Callable[[int, int], None] = instruction("st.volatile.global.u64 [$0], $1;", "l l")
