"""Asking L2 for memory before a kernel loads it."""

from numba import cuda

from numbakern.compiler.language import device, i32
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.memory import prefetch_span


@device
def prefetch_share(address: int, nbytes: int) -> None:
    """One thread of each block asks for that block's share of a span that starts on 16 bytes. It needs sm_90."""
    share = i32(divide(nbytes, cuda.gridDim.x)[0] & -16)
    if share > 0:
        prefetch_span(address + cuda.blockIdx.x * share, share)
