"""The second half of a product that splits K: add the shares in order, and finish the sums."""

from typing import Any

from numba import cuda

from numbakern.compiler.language import registers, unrolled
from numbakern.compiler.parameters import I32
from numbakern.gemm.epilogue import Destination, Epilogue, Matrices
from numbakern.gemm.outputs import REDUCE_THREADS, Finish
from numbakern.ptx.arithmetic import divide_wide
from numbakern.tiles.elements import Elements, fill


def build(finish: Finish) -> Any:
    run = finish.run
    epilogue, partials = Epilogue(finish, run), Elements(finish.accumulator, run)

    @cuda.jit(launch_bounds=REDUCE_THREADS)
    def gemm_reduce(shares: Matrices, to: Destination, batches: I32, splits: I32) -> None:
        rest, place = divide_wide(cuda.blockIdx.x * REDUCE_THREADS + cuda.threadIdx.x, to.columns // run)
        batch, row = divide_wide(rest, to.rows)
        if batch >= batches:
            return
        total, share = registers(run, epilogue.value), registers(run, epilogue.value)
        fill(total, run, 0)
        address = shares.address + batch * shares.batch_stride + row * shares.row_stride + place * partials.nbytes
        for split in range(splits):
            partials.load(share, address + split * batches * shares.batch_stride)
            for i in unrolled(run):
                total[i] += share[i]
        epilogue.apply(total, to, batch, row, place * run)
        epilogue.store(total, to, batch, row, place * run)

    return gemm_reduce
