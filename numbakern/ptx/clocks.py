"""The GPU's clocks, and words that the host reads and writes while a kernel runs."""

from collections.abc import Callable

from numbakern.compiler.language import instruction

nanoseconds: Callable[[], int] = instruction("mov.u64 $0, %globaltimer;", returns="l")
cycles: Callable[[], int] = instruction("mov.u64 $0, %clock64;", returns="l")
"""Each multiprocessor has its own count."""
multiprocessor: Callable[[], int] = instruction("mov.u32 $0, %smid;", returns="i")

load_volatile: Callable[[int], int] = instruction("ld.volatile.global.u64 $0, [$1];", "l", returns="l")
store_volatile: Callable[[int, int], None] = instruction("st.volatile.global.u64 [$0], $1;", "l l")
