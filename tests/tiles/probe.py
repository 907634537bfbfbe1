"""A kernel that takes one warp's tiles through every operation of the vocabulary."""

import math

from numba import cuda

from numbakern.base.dtypes import FLOAT16, FLOAT32
from numbakern.base.shared_layout import Repeated, SharedLayout
from numbakern.compiler.language import at, f32, unrolled
from numbakern.compiler.parameters import Tensor1, Tensor2
from numbakern.tiles.accumulator import Accumulator
from numbakern.tiles.elements import Elements
from numbakern.tiles.padded import PaddedTile
from numbakern.tiles.pipeline import CpAsyncPipeline
from numbakern.tiles.shared import SharedMemory

Q, K, V = PaddedTile(FLOAT16, 16, 32), PaddedTile(FLOAT16, 32, 32), PaddedTile(FLOAT16, 32, 16, transposed=True)
LAYOUT = SharedLayout(q=Q.nbytes, stage=Repeated(2, k=K.nbytes, v=V.nbytes))


def build(config):
    S, O = Accumulator(16, 32), Accumulator(16, 16)  # noqa: E741
    smem, pipeline, single = SharedMemory(LAYOUT), CpAsyncPipeline(2), Elements(FLOAT32)

    @cuda.jit(launch_bounds=32)
    def probe(q: Tensor1, k: Tensor1, v: Tensor1, out: Tensor2):
        Q.load(smem.q(), q.address, q.strides[0], 16, 32, 32)
        K.load(smem.k(1), k.address, k.strides[0], 32, 32, 32)
        V.load(smem.v(1), v.address, v.strides[0], 32, 16, 32)
        pipeline.producer_commit()
        pipeline.consumer_wait()

        s, p, o, rows, columns = S.registers(), S.operand(), O.registers(), S.row_vector(), O.column_vector()
        S.zero(s)
        S.mma_shared(s, Q, smem.q(), 0, K, smem.k(1), 0)
        for slot in unrolled(S.thread_rows):
            S.mask(s, slot, 1, 20 + S.slot_row(slot), f32(-math.inf))
            rows[slot] = S.row_max(s, slot)
        S.sub_rows(s, rows)
        for i in unrolled(S.count):
            s[i] = math.exp(s[i])
        for slot in unrolled(S.thread_rows):
            rows[slot] = f32(1) / S.row_sum(s, slot)
        S.to_operand(p, s)
        O.zero(o)
        O.mma(o, p, V, smem.v(1), 0)
        for slot in unrolled(O.thread_columns):
            columns[slot] = O.slot_column(slot) + 1
        O.mul_rows(o, rows)
        O.mul_columns(o, columns)
        O.scale(o, f32(0.5))
        O.tril(o, 2)
        for i in unrolled(O.count):
            single.write(at(out, O.row(i), O.column(i)), o[i])

    return probe
