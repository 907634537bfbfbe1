"""TMA copies of contiguous bytes, and the semaphores that order blocks which add into the same memory.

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

reduce_add: Callable[[int, int, int], None] = instruction(
    "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [$0], [$1], $2;", "l r r"
)
"""`reduce_add(target, source, nbytes)`: a `store` that adds each float32 atomically."""

red_add_v4: Callable[[int, Registers], None] = instruction("red.global.add.v4.f32 [$0], $1;", "l 4f")
"""`red_add_v4(target, values)`: the same for four float32 in registers, without TMA."""

semaphore_wait: Callable[[int, int], None] = instruction(
    "{ .reg .pred early; .reg .s32 seen; AGAIN: ld.acquire.gpu.global.s32 seen, [$0]; setp.lt.s32 early, seen, $1; "
    "@early bra AGAIN; fence.proxy.async.global; }",
    "l i",
)
"""`semaphore_wait(semaphore, count)` until an int32 has reached `count`. Later copies follow the release."""

semaphore_release: Callable[[int, int], None] = instruction(
    "cp.async.bulk.wait_group 0; fence.proxy.async.global; red.release.gpu.global.max.s32 [$0], $1;", "l i"
)
"""`semaphore_release(semaphore, count)`: once this thread's committed stores are complete, raise it to `count`."""

semaphore_increment: Callable[[int], None] = instruction(
    "fence.proxy.async.global; red.release.gpu.global.add.s32 [$0], 1;", "l"
)
"""`semaphore_increment(semaphore)`: once the ordinary stores that come before it are complete, add 1."""
