"""Barriers in shared memory. A phase ends when all its arrivals, and all the bytes that it expects, have come."""

from collections.abc import Callable

from numbakern.base.shared_layout import MBARRIER_BYTES
from numbakern.compiler.language import Registers, instruction

BYTES = MBARRIER_BYTES

init: Callable[[int, int], None] = instruction("mbarrier.init.shared::cta.b64 [$0], $1;", "r r")
"""`init(barrier, arrivals)` sets the count of arrivals that ends each phase."""

fence_init: Callable[[], None] = instruction("fence.mbarrier_init.release.cluster;")
"""After `init` and before the block or cluster synchronises: lets TMA and other blocks see the barriers."""

arrive: Callable[[int], None] = instruction("mbarrier.arrive.shared::cta.b64 _, [$0];", "r")

arrive_if: Callable[[int, bool], None] = instruction(
    "{ .reg .pred wanted; setp.ne.b32 wanted, $1, 0; @wanted mbarrier.arrive.shared::cta.b64 _, [$0]; }", "r r"
)
"""`arrive_if(barrier, condition)` takes a predicate, where a branch would stall a loop of `mma.sync`."""

arrive_after_cp_async: Callable[[int], None] = instruction("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", "r")
"""It arrives once all of this thread's `cp.async` so far have landed. The thread does not wait."""

arrive_expect_tx: Callable[[int, int], None] = instruction(
    "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", "r r"
)
"""`arrive_expect_tx(barrier, nbytes)` arrives, and makes the phase wait for that many more bytes."""

arrive_cluster: Callable[[int, int], None] = instruction(
    "{ .reg .u32 there; mapa.shared::cluster.u32 there, $0, $1; mbarrier.arrive.shared::cluster.b64 _, [there]; }",
    "r r",
)
"""`arrive_cluster(barrier, rank)` arrives at the same barrier in another block of the cluster."""

st_async: Callable[[int, Registers, int, int], None] = instruction(
    "{ .reg .u32 to, signal; mapa.shared::cluster.u32 to, $0, $3; mapa.shared::cluster.u32 signal, $2, $3; "
    "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [to], {$1.0, $1.1, $1.2, $1.3}, [signal]; }",
    "r 4r r r",
)
"""`st_async(address, registers, barrier, rank)` stores 16 bytes to distributed shared memory, and signals `barrier`."""

wait: Callable[[int, int], None] = instruction(
    "{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1; @!done bra AGAIN; }", "r r"
)
"""`wait(barrier, parity)` for the phase of that parity to end. On a fresh barrier, parity 1 passes at once."""

poll: Callable[[int, int], None] = instruction(
    "{ .reg .pred done; AGAIN: mbarrier.test_wait.parity.shared::cta.b64 done, [$0], $1; @!done bra AGAIN; }", "r r"
)
"""`wait` for compute capability 8, where a thread cannot be suspended at an mbarrier."""
