"""The timer's own kernels: the blocking kernel, which holds a stream, and the L2 flush."""

from typing import Any

from numba import cuda

from numbakern.compiler.language import registers, u32
from numbakern.compiler.parameters import I64, Address
from numbakern.ptx.clocks import clock64, globaltimer, load_volatile, smid, store_volatile
from numbakern.ptx.memory import load


def build_blocking_kernel(config: None) -> Any:
    @cuda.jit(launch_bounds=1)
    def hold_stream(released: Address, stamp: Address, place: Address, limit: I64) -> None:
        """Spin until the host sets `released`, or for `limit` nanoseconds. Then write a `cuda_timer.TIMESTAMP`.

        Each multiprocessor counts its own cycles, so in a grid of several blocks only the one on `place` writes.
        """
        if cuda.gridDim.x > 1 and load_volatile(place) != smid():
            return
        deadline = globaltimer() + limit
        expired = 0
        while limit > 0 and load_volatile(released) == 0:
            if globaltimer() > deadline:
                expired = 1
                break
        time, count = globaltimer(), clock64()
        store_volatile(stamp, time)
        store_volatile(stamp + 8, count)
        store_volatile(stamp + 16, smid())
        store_volatile(stamp + 24, expired)

    return hold_stream


def build_l2_flush(threads: int) -> Any:
    load_vector = load("global", 16)

    @cuda.jit(launch_bounds=threads)
    def sweep_l2(zeros: Address) -> None:
        """Read 16 bytes a thread. Writing would leave dirty lines, and the timed kernel would pay to evict them."""
        words = registers(4, u32)
        load_vector(words, zeros + 16 * (cuda.blockIdx.x * threads + cuda.threadIdx.x))
        if words[0] | words[1] | words[2] | words[3]:  # never, but it keeps the load
            store_volatile(zeros, 0)

    return sweep_l2
