"""L2 prefetch of a range of memory that the whole grid is about to load."""

from numba import cuda

from numbakern.compiler.language import device, i32
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.memory import prefetch_bulk


@device
def prefetch_block_slice(address: int, nbytes: int) -> None:
    """One thread of each block asks for that block's slice of a range that starts on 16 bytes. It needs sm_90."""
    size = i32(divide(nbytes, cuda.gridDim.x)[0] & -16)
    if size > 0:
        prefetch_bulk(address + cuda.blockIdx.x * size, size)
