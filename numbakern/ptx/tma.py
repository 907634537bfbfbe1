"""The tensor memory accelerator (TMA): one thread copies a box between global and shared memory.

Coordinates run innermost first. What lies outside the tensor loads as zero. It is not stored, except that a store
fills the last 16 bytes of a row whole.
"""

from collections.abc import Callable

from numbakern.compiler.language import instruction


def _coordinates(first: int, rank: int) -> str:
    return "{" + ", ".join(f"${first + axis}" for axis in range(rank)) + "}"


def load(rank: int, *, evict_first: bool = False) -> Callable[..., None]:
    """`load(target, map, barrier, *coordinates)`. The bytes count toward the mbarrier's transaction count.

    With `evict_first`, L2 gives up these lines before any others. On an H200 that is up to a tenth quicker for a
    kernel that only reads, with over 64 KiB in flight for each multiprocessor. It slows one that also writes much.
    """
    kind = f"cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes"
    operands = f"[$0], [$1, {_coordinates(3, rank)}], [$2]"
    policy = ".reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
    text = f"{{ {policy} {kind}.L2::cache_hint {operands}, policy; }}" if evict_first else f"{kind} {operands};"
    return instruction(text, "r l r" + " i" * rank)


def multicast(rank: int) -> Callable[..., None]:
    """`multicast(target, map, barrier, mask, *coordinates)`: `load` into each block of the cluster in `mask`."""
    kind = f"cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
    return instruction(f"{kind} [$0], [$1, {_coordinates(4, rank)}], [$2], $3;", "r l r h" + " i" * rank)


def prefetch(rank: int) -> Callable[..., None]:
    """`prefetch(map, *coordinates)` brings a box as far as L2."""
    return instruction(
        f"cp.async.bulk.prefetch.tensor.{rank}d.L2.global [$0, {_coordinates(1, rank)}];", "l" + " i" * rank
    )


def store(rank: int) -> Callable[..., None]:
    """`store(source, map, *coordinates)`."""
    kind = f"cp.async.bulk.tensor.{rank}d.global.shared::cta.bulk_group"
    return instruction(f"{kind} [$1, {_coordinates(2, rank)}], [$0];", "r l" + " i" * rank)


store_commit: Callable[[], None] = instruction("cp.async.bulk.commit_group;")


def store_wait(pending: int) -> Callable[[], None]:
    """`wait()` waits until at most `pending` of this thread's groups of stores still read shared memory."""
    return instruction(f"cp.async.bulk.wait_group.read {pending};")


store_wait_written: Callable[[], None] = instruction("cp.async.bulk.wait_group 0; fence.proxy.async.global;")
"""It waits until all of this thread's stores are in global memory, so that ordinary stores can follow them there."""

fence_proxy_async: Callable[[], None] = instruction("fence.proxy.async.shared::cta;")
"""It lets TMA and wgmma see this thread's ordinary stores to shared memory. It goes before the barrier."""

prefetch_tensormap: Callable[[int], None] = instruction("prefetch.tensormap [$0];", "l")
