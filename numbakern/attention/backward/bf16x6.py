"""float32 attention backward by `mma.sync`: the two sweeps of `mma.py`, with the bf16x6 products of tiles/split.py.

    s = resident.qk @ streamed.qk.T,    dp = resident.dov @ streamed.dov.T              [rows, columns]
    p = exp(s * scale - lse),    ds = p * (dp - delta)                                  in float32
    d_qk += ds @ streamed.qk,    and with keys resident, dv += p @ streamed.dov         [rows, head_dim]

Each warp takes 16 resident rows, which stay in shared memory as float32, and splits its A operands in registers. All
warps load a streamed block as float32, and split it into planes in shared memory while the next one waits its turn.

- Every operand is multiplied by 2¹⁶ before it is split, so that three planes hold even a subnormal number exactly.
- Sums leave the tensor cores every 32 or 64 of K, and go to global memory every `_SEGMENT` streamed rows.
- s and dp are not rounded as in the forward pass, so its statistics do not quite fit them. The sweep for dQ fixes that:

      row_sum = Σ p,    residual = Σ p * (dp - delta) / row_sum - d_lse                 1 and 0, but for rounding
      dq = (dq - residual * p @ k) / row_sum                                            one product is enough for p @ k

  It adds `log(row_sum)` and `residual` to the statistics for the sweep over keys, whose s and dp have the same bits.
  A sink counts in both sums, as a key whose dp is 0.
- An infinity, a NaN or an overflow shows in s or in a gradient. That, or a `row_max` beyond `LARGEST_SPLIT_SCORE`,
  flags the sequence's KV head, whose gradients `simt.build_redo` then computes again on ordinary cores.
"""

import math
from dataclasses import replace
from typing import Any

from numba import cuda

from numbakern.attention.backward.params import (
    DELTA,
    LOG_SUM,
    PLANES,
    ROW_MAX,
    Gradient,
    Sides,
    SweepArguments,
    Workspace,
)
from numbakern.attention.backward.plans import K_COLUMNS, Bf16x6Sweep
from numbakern.attention.backward.scheduler import Sweep, SweepWork, redo_flags
from numbakern.attention.mask import Mask
from numbakern.attention.params import LARGEST_SPLIT_SCORE
from numbakern.attention.problem import KernelTraits
from numbakern.attention.scheduler import WorkTile
from numbakern.attention.sinks import Sinks
from numbakern.attention.tiles import COPY_THREADS, interleaved_row
from numbakern.base.dtypes import BFLOAT16, FLOAT32, INT32
from numbakern.compiler.language import Registers, at, device, f32, i32, part, registers, u32, unrolled
from numbakern.compiler.parameters import Tensor1, Tensor2, Tensor3
from numbakern.ptx import exact
from numbakern.ptx.arithmetic import divide, opaque
from numbakern.ptx.warp import lane, uniform, vote_any
from numbakern.tiles.accumulator import (
    Accumulator,
    fragment_column,
    fragment_row,
    quad_lane,
    quad_sum,
    thread_row,
    warp_row,
)
from numbakern.tiles.elements import Elements, fill, scalar
from numbakern.tiles.padded import PaddedTile
from numbakern.tiles.pipeline import CpAsyncPipeline
from numbakern.tiles.shared import SharedMemory
from numbakern.tiles.split import Split

_SEGMENT = 1024
_OPERAND_SCALE, _OPERAND_UNSCALE, _PRODUCT_SCALE = f32(2.0**16), f32(2.0**-16), f32(2.0**-32)
_SINGLE, _PAIR, _FLAG = Elements(FLOAT32), Elements(FLOAT32, 2), Elements(INT32)
_SHARED_PAIR, _FOUR_FLOATS = Elements(FLOAT32, 2, "shared"), Elements(FLOAT32, 4, "shared")
_FOUR_HALVES = Elements(BFLOAT16, 4, "shared")
_SQUARE, _A = Accumulator(16, 16, BFLOAT16), Accumulator(16, K_COLUMNS, BFLOAT16)


def build(kernel: KernelTraits[Bf16x6Sweep]) -> Any:
    traits, config = kernel.traits, kernel.config
    head_dims, columns, threads = (traits.head_dim, traits.head_dim_v), config.columns, config.threads
    keys_resident, planes, segment_iters = config.wanted != "q", config.planes, _SEGMENT // columns
    capped, b_words = traits.capped, planes * max(columns, K_COLUMNS) // 4

    smem, pipeline, split = SharedMemory(config.layout(traits)), CpAsyncPipeline(2), Split(planes)
    resident_qk, resident_dov = (PaddedTile(FLOAT32, config.rows, size, transposed=True) for size in head_dims)
    loaded_qk, loaded_dov = (PaddedTile(FLOAT32, columns, size) for size in head_dims)
    plane_qk, plane_dov = (PaddedTile(BFLOAT16, columns, size) for size in head_dims)
    transposed_qk, transposed_dov = (replace(tile, transposed=True) for tile in (plane_qk, plane_dov))
    S, DQK, DV = (Accumulator(16, size, BFLOAT16) for size in (columns, *head_dims))
    sweep, mask = Sweep(traits, keys_resident, config.rows, columns, threads, traits.masked, True), Mask(traits)
    sink = Sinks(FLOAT32, traits.sinks)

    @cuda.jit(launch_bounds=(threads, 1))
    def attention_bwd_bf16x6(args: SweepArguments, redo: Tensor2, d_lse: Tensor3, sinks: Tensor1) -> None:
        # Find the work tile, unless the sweep for dQ has given up on it, and start loading
        sides, d_qk, dv, workspace, params, seqlen_info, schedule = args
        seqlens = sweep.oriented(seqlen_info)
        work = sweep.work(sides, seqlens, schedule, cuda.blockIdx.x)
        tile = work.tile
        if tile.first_row >= tile.rows or (keys_resident and _FLAG.read(redo_flags(redo, sides, seqlens, tile)) != 0):
            return
        sweep.load_resident(resident_qk, smem.resident_qk(), sides, tile, False, 0)
        sweep.load_resident(resident_dov, smem.resident_dov(), sides, tile, True, 0)
        load_streamed(sides, workspace, work, 0)

        # Find what this thread's two rows see, and their statistics if they are queries
        statistics, poison = registers(2 * PLANES, f32), f32(0)
        rows = sweep.thread_rows(statistics, workspace, seqlens, tile, thread_row())
        if not keys_resident:
            for row in unrolled(2):
                if f32(LARGEST_SPLIT_SCORE) < abs(statistics[row * PLANES + ROW_MAX]) < f32(math.inf):
                    poison = f32(math.nan)
        s, dp, acc_d_qk, acc_dv = S.registers(), S.registers(), DQK.registers(), DV.registers()
        acc_pk, sums, factors, k_iter = DQK.registers(), registers(4, f32), S.row_vector(), i32(0)
        DQK.zero(acc_pk)
        fill(sums, 4, 0)
        fill(factors, 2, 1)

        while True:
            DQK.zero(acc_d_qk)
            DV.zero(acc_dv)
            end, segment_sums = min(i32(k_iter + segment_iters), work.iters), registers(4, f32)
            fill(segment_sums, 4, 0)
            while k_iter < end:
                # Split the streamed block, and start loading the next
                pipeline.consumer_wait()
                split_streamed(loaded_qk, smem.loaded_qk(), plane_qk, smem.planes_qk())
                split_streamed(loaded_dov, smem.loaded_dov(), plane_dov, smem.planes_dov())
                cuda.syncthreads()
                load_streamed(sides, workspace, work, k_iter + 1)
                block = sweep.coordinates(sides, work, k_iter)

                # s and dp
                multiply_rows(s, resident_qk, smem.resident_qk(), plane_qk, smem.planes_qk())
                multiply_rows(dp, resident_dov, smem.resident_dov(), plane_dov, smem.planes_dov())
                for i in unrolled(S.count):
                    poison += s[i] * f32(0)

                # p and ds, in their registers
                centred, d_softcap = S.registers(), S.registers()
                if capped and not keys_resident:
                    for i in unrolled(S.count):
                        centred[i] = dp[i] - statistics[S.row_slot(i) * PLANES + DELTA]
                        d_softcap[i] = mask.cap(mask.scaled(s[i], params), params)[1]
                sweep.p_and_ds(s, dp, params, tile, rows, block, smem.statistics(k_iter & 1))

                # The gradients
                if keys_resident:
                    add_gradient(acc_dv, s, transposed_dov, smem.planes_dov())
                else:
                    add_corrections(segment_sums, acc_pk, s, dp, centred, d_softcap)
                add_gradient(acc_d_qk, dp, transposed_qk, smem.planes_qk())
                k_iter = i32(k_iter + 1)

            # Add the segment to the gradients. The tile is found again, which frees the mainloop's registers of it
            stored = sweep.work(sides, seqlens, schedule, uniform(cuda.blockIdx.x)).tile
            first_segment, last_segment = k_iter <= segment_iters, k_iter == work.iters
            if keys_resident:
                poison += store(DV, acc_dv, dv, stored, factors, first_segment, last_segment)
            else:
                for i in unrolled(4):
                    sums[i] += quad_sum(segment_sums[i])
                if last_segment:
                    if sink.given:
                        add_sink(sums, statistics, sinks, stored.head)
                    correct(acc_d_qk, factors, acc_pk, sums, statistics, workspace, d_lse, stored)
            poison += store(DQK, acc_d_qk, d_qk, stored, factors, first_segment, last_segment)
            if last_segment:
                break

        # Epilogue: flag what must be redone
        pipeline.producer_tail()
        if vote_any(poison != f32(0)) & (lane() == 0):
            _FLAG.write(redo_flags(redo, sides, seqlens, stored) + keys_resident * _FLAG.size, 1)

    @device
    def load_streamed(sides: Sides, workspace: Workspace, work: SweepWork, k_iter: int) -> None:
        if k_iter < work.iters:
            coords = sweep.coordinates(sides, work, k_iter)
            sweep.load_streamed(loaded_qk, smem.loaded_qk(), sides, work.tile, False, 0, coords)
            sweep.load_streamed(loaded_dov, smem.loaded_dov(), sides, work.tile, True, 0, coords)
            sweep.load_statistics(smem.statistics(k_iter & 1), workspace, work.tile, coords)
        pipeline.producer_commit()

    @device
    def to_planes(words: Registers, values: Registers, count: int) -> None:
        for i in unrolled(count):
            values[i] = exact.multiply(values[i], _OPERAND_SCALE)
        split.to_planes(words, values, count)

    @device
    def split_streamed(loaded: PaddedTile, source: int, plane: PaddedTile, target: int) -> None:
        values, words = registers(4, f32), registers(2 * planes, u32)
        group, thread = divide(cuda.threadIdx.x, COPY_THREADS)
        row = i32(interleaved_row(group))
        source, target = loaded.address(source, row, 4 * thread), plane.address(target, row, 4 * thread)
        for i in unrolled(columns * COPY_THREADS // threads):
            for j in unrolled(loaded.columns // K_COLUMNS):
                _FOUR_FLOATS.load(values, loaded.address(source, i * (threads // COPY_THREADS), j * K_COLUMNS))
                to_planes(words, values, 4)
                address = plane.address(target, i * (threads // COPY_THREADS), j * K_COLUMNS)
                for index in unrolled(planes):
                    _FOUR_HALVES.put(address + index * plane.nbytes, part(words, 2 * index))

    @device
    def multiply_rows(acc: Registers, resident: PaddedTile, a_address: int, plane: PaddedTile, b: int) -> None:
        """`acc = resident @ streamed.T`, for the warp's rows."""
        values, a = _A.registers(), registers(planes * _A.operand_words, u32)
        first = resident.address(a_address, warp_row() + fragment_row(), fragment_column())
        S.zero(acc)
        k = i32(0)
        while k < resident.columns:
            for i in unrolled(_A.count // 2):
                _SHARED_PAIR.load(part(values, 2 * i), resident.address(first, 8 * (i & 1), k + 8 * (i >> 1)))
            to_planes(a, values, _A.count)
            add_product(acc, columns, a, K_COLUMNS, plane, plane.address(b, 0, k))
            k = uniform(k + K_COLUMNS)  # which keeps the loop rolled

    @device
    def add_gradient(acc: Registers, values: Registers, plane: PaddedTile, b: int) -> None:
        """`acc += values @ streamed`."""
        a = registers(planes * S.operand_words, u32)
        to_planes(a, values, S.count)
        add_product(acc, plane.columns, a, columns, plane, b)

    @device
    def add_product(acc: Registers, n: int, a: Registers, k: int, plane: PaddedTile, b: int) -> None:
        """`acc += a @ b`, of 16 by `n` by `k`, with the large products last.

        The small ones come in the same order whichever side is A, so the two sweeps round s and dp alike.
        """
        partial, fragments = _SQUARE.registers(), registers(b_words, u32)
        for square in unrolled(n // 16):
            _SQUARE.zero(partial)
            for k_step in unrolled(k // 16):
                b_planes = part(fragments, 4 * planes * k_step)
                for index in unrolled(planes):
                    plane.load_b(part(b_planes, 4 * index), b + index * plane.nbytes, 16 * square, k_step)
                for product in unrolled(split.products - 1):
                    i, j = split.a_plane(product), split.b_plane(product)
                    i, j = (j, i) if keys_resident else (i, j)
                    _SQUARE.mma_fragments(partial, part(a, i * (k // 4) + 4 * k_step), part(b_planes, 4 * j))
            for k_step in unrolled(k // 16):
                _SQUARE.mma_fragments(partial, part(a, 4 * k_step), part(fragments, 4 * planes * k_step))
            for i in unrolled(_SQUARE.count):
                acc[8 * square + i] = exact.fma(partial[i], _PRODUCT_SCALE, acc[8 * square + i])

    @device
    def add_corrections(
        sums: Registers, acc_pk: Registers, p: Registers, ds: Registers, centred: Registers, d_softcap: Registers
    ) -> None:
        """Add to this lane's Σ p and Σ p * (dp - delta), a row vector each, and to p @ k, which goes through a cap."""
        a, partial = S.operand(), registers(4, f32)
        fill(partial, 4, 0)
        for i in unrolled(S.count):
            partial[S.row_slot(i)] += p[i]
            partial[2 + S.row_slot(i)] += p[i] * centred[i] if capped else ds[i]
        for i in unrolled(4):
            sums[i] += partial[i]
        if capped:
            S.mul(p, d_softcap)
        S.to_operand(a, p)
        DQK.mma(acc_pk, a, transposed_qk, smem.planes_qk(), 0)

    @device
    def add_sink(sums: Registers, statistics: Registers, sinks: Tensor1, head: int) -> None:
        for slot in unrolled(2):
            own = part(statistics, slot * PLANES)
            p = sink.probability(sinks, head, own[ROW_MAX], f32(1), own[LOG_SUM])
            if sums[slot] > f32(0):  # otherwise the row, which may be padding, has nothing to correct
                sums[slot], sums[2 + slot] = sums[slot] + p, sums[2 + slot] - p * own[DELTA]

    @device
    def correct(
        acc_dq: Registers,
        factors: Registers,
        acc_pk: Registers,
        sums: Registers,
        statistics: Registers,
        workspace: Workspace,
        d_lse: Tensor3,
        tile: WorkTile,
    ) -> None:
        """Take the residual out of dQ, find the `factors` that normalize it, and correct the statistics."""
        residuals = S.row_vector()
        for slot in unrolled(2):
            query, row_sum, residuals[slot] = i32(tile.first_row + warp_row() + S.slot_row(slot)), sums[slot], 0
            if row_sum > f32(0):
                factors[slot] = exact.inverse(row_sum)
                residuals[slot] = sums[2 + slot] * factors[slot]
                if d_lse.address:
                    residuals[slot] -= _SINGLE.read(at(d_lse, tile.batch, tile.head, tile.q_start + query))
                if quad_lane() < 2:
                    log_sum = statistics[slot * PLANES + LOG_SUM] + math.log(row_sum)
                    delta = statistics[slot * PLANES + DELTA] + residuals[slot]
                    plane = DELTA if quad_lane() else LOG_SUM
                    address = sweep.statistic_address(workspace, tile, tile.head, query, plane)
                    _SINGLE.write(address, delta if quad_lane() else log_sum)
        for i in unrolled(DQK.count):
            acc_dq[i] -= residuals[DQK.row_slot(i)] * (acc_pk[i] * _OPERAND_UNSCALE)

    @device
    def store(
        shape: Accumulator, acc: Registers, to: Gradient, tile: WorkTile, factors: Registers, first: bool, last: bool
    ) -> float:
        """Add to the thread's entries of a gradient. Returns NaN if any is not finite, and otherwise 0."""
        thread = i32(opaque(cuda.threadIdx.x))  # so that no address is worked out ahead of the mainloop
        columns_left = i32(to.head_dim - 2 * (thread & 3))
        before, poison, scale = registers(2, f32), f32(0), scalar(to.scale, f32) if last else f32(1)
        for slot in unrolled(2):
            row = i32(tile.first_row + 16 * (thread >> 5) + (thread >> 2 & 7) + 8 * slot)
            factor = factors[slot] if last else f32(1)
            address = at(to.array, tile.batch, tile.head, tile.q_start + row) + _PAIR.nbytes * (thread & 3)
            for i in unrolled(shape.columns // 8):
                pair, inside = part(acc, 4 * i + 2 * slot), (row < tile.rows) & (i32(8 * i) < columns_left)
                fill(before, 2, 0)
                if inside & (not first):
                    _PAIR.load(before, address + 8 * i * _PAIR.size)
                for j in unrolled(2):
                    pair[j] = (pair[j] + before[j]) * factor * scale if row < tile.q_length else f32(0)
                    poison += pair[j] * f32(0)
            for i in unrolled(shape.columns // 8):
                if (row < tile.rows) & (i32(8 * i) < columns_left):
                    _PAIR.store(address + 8 * i * _PAIR.size, part(acc, 4 * i + 2 * slot))
        return poison

    return attention_bwd_bf16x6
