"""Passing words between running blocks. A word and its flag share one 8-byte access, so they need no fence."""

from collections.abc import Callable

from numbakern.compiler.language import instruction

store_flagged: Callable[[int, int], None] = instruction(
    "{ .reg .b64 both; .reg .b32 flag; mov.b32 flag, 1; mov.b64 both, {$1, flag}; "
    "st.relaxed.gpu.global.b64 [$0], both; }",
    "l r",
)
"""`store_flagged(address, word)`, into 8 bytes that were zero when the kernel began."""

load_flagged: Callable[[int], tuple[int, int]] = instruction(
    "{ .reg .b64 both; ld.relaxed.gpu.global.b64 both, [$2]; mov.b64 {$0, $1}, both; }", "l", "r r"
)
"""`load_flagged(address)`: the word, and 1 if it has been published or else 0."""

store_relaxed: Callable[[int, int], None] = instruction("st.relaxed.gpu.global.b64 [$0], $1;", "l l")
load_relaxed: Callable[[int], int] = instruction("ld.relaxed.gpu.global.b64 $0, [$1];", "l", "l")
"""The same for an int64 that keeps its flag in bits of its own."""
