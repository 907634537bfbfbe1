"""TMA copies of plain runs of bytes, and what lets blocks take turns at adding into the same memory.

Addresses and sizes are multiples of 16. Stores are committed and waited for as in `tma`.
"""

from collections.abc import Callable

from numbakern.compiler.language import Registers, instruction

load: Callable[[int, int, int, int], None] = instruction(
    "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$0], [$1], $2, [$3];", "r l r r"
)
"""`load(target, source, nbytes, barrier)`."""

store: Callable[[int, int, int], None] = instruction(
    "cp.async.bulk.global.shared::cta.bulk_group [$0], [$1], $2;", "l r r"
)
"""`store(target, source, nbytes)`."""

add: Callable[[int, int, int], None] = instruction(
    "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [$0], [$1], $2;", "l r r"
)
"""As `store`, but each float32 is added atomically."""

add_vector: Callable[[int, Registers], None] = instruction("red.global.add.v4.f32 [$0], $1;", "l 4f")
"""`add_vector(target, values)`: the same for four float32 in registers, without TMA."""

wait_for_turn: Callable[[int, int], None] = instruction(
    "{ .reg .pred early; .reg .s32 seen; AGAIN: ld.acquire.gpu.global.s32 seen, [$0]; setp.lt.s32 early, seen, $1; "
    "@early bra AGAIN; fence.proxy.async.global; }",
    "l i",
)
"""`wait_for_turn(counter, turn)` until an int32 has reached `turn`. Later copies follow those of earlier turns."""

pass_turn: Callable[[int, int], None] = instruction(
    "cp.async.bulk.wait_group 0; fence.proxy.async.global; red.release.gpu.global.max.s32 [$0], $1;", "l i"
)
"""`pass_turn(counter, turn)`: once this thread's committed stores have landed, raise the counter to `turn`."""

count_turn: Callable[[int], None] = instruction(
    "fence.proxy.async.global; red.release.gpu.global.add.s32 [$0], 1;", "l"
)
"""`count_turn(counter)`: once the ordinary stores that come before it have landed, add 1."""
