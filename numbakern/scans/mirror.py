"""The boundaries of packed sequences, counted from the end of the time axis."""

from typing import Any

from numba import cuda

from numbakern.base import dtypes
from numbakern.compiler.parameters import Address
from numbakern.scans.reversal import THREADS
from numbakern.scans.sequences import Packing
from numbakern.scans.spans import boundary
from numbakern.tiles.elements import Elements

_INDICES = Elements(dtypes.INT32)


def build(_: None) -> Any:
    @cuda.jit(launch_bounds=THREADS)
    def mirror_boundaries(mirrored: Address, packing: Packing) -> None:
        index = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
        if index <= packing.sequences:
            from_end = packing.length - boundary(packing, packing.sequences - index)
            _INDICES.write(mirrored + index * _INDICES.size, from_end)

    return mirror_boundaries
