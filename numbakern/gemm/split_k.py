"""The reduction of split-K: `result[b] = epilogue(sum over s of partials[s * batches + b])`, with s in order.

Each thread takes one vector of a row, or for a gated linear unit one from each half of it.
"""

from typing import Any

from numba import cuda

from numbakern.compiler.language import at, part, registers, unrolled
from numbakern.compiler.parameters import I32, Tensor3
from numbakern.gemm.epilogue import Epilogue
from numbakern.gemm.params import REDUCE_THREADS, EpilogueConfig, EpilogueParams
from numbakern.ptx.arithmetic import divide_wide
from numbakern.tiles.elements import Elements, fill


def build_lower(config: EpilogueConfig) -> Any:
    """For a symmetric product, whose partials hold only the vectors that start on or below the diagonal."""
    return build(config, lower=True)


def build(config: EpilogueConfig, lower: bool = False) -> Any:
    width, halves = config.vector_width, 2 if config.glu else 1
    epilogue, vector = Epilogue(config, width), Elements(config.accumulator, width)

    @cuda.jit(launch_bounds=REDUCE_THREADS)
    def split_k_reduce(partials: Tensor3, out: EpilogueParams, batches: I32, splits: I32) -> None:
        rest, index = divide_wide(cuda.blockIdx.x * REDUCE_THREADS + cuda.threadIdx.x, out.n // width)
        batch, row = divide_wide(rest, out.m)
        if batch >= batches:
            return
        if lower:  # noqa: SIM102 (the outer test is folded away)
            if index * width > row:
                return

        # Sum the splits, and apply the epilogue
        acc, partial = registers(halves * width, epilogue.value), registers(width, epilogue.value)
        fill(acc, halves * width, 0)
        address = at(partials, batch, row) + index * vector.nbytes
        for split in range(splits):
            for half in unrolled(halves):
                vector.load(partial, address + split * batches * partials.strides[0] + half * out.n * vector.size)
                for i in unrolled(width):
                    acc[half * width + i] += partial[i]
        epilogue.apply_glu(acc, part(acc, (halves - 1) * width), out, batch, row, index * width)
        epilogue.store(acc, out, batch, row, index * width)

    return split_k_reduce
