"""Hopper's mixed-input GEMM for M up to 16, which multiplies unsigned codes of 1, 2 or 4 bits *raw*.

A code is only masked, into a subnormal half, and the zero point and the scale are applied to each group's sum:

    acc[n, m] += x_scale[m] * scale[n, g] * (codes[n, g] @ x[m, g] - zero_point[n, g] * sum(x[m, g]))

A format with a minimum adds `minimum[n, g] * sum(x[m, g])` instead. permute.py has put `x` in the codes' order, scaled
it to make up for the subnormals, and stored `x_scale` and the sums behind it.

It is warp-specialized, with swap-AB. An output tile is 128 or 256 of N by `block_m` (8 or 16), and a stage is 512 of K.
The grid is that of stream_k.py, with the splits of split-K along y.

    producer warpgroup     one thread loads the codes and `x` by TMA, through a pipeline each
    consumer warpgroups    each takes 64 rows. `ldmatrix` gives lane `t` of a quad word `t` of every 16 bytes of its
                           two rows. A *batch* is the groups that one wgmma wait covers

The memory sets the pace, so each consumer has stages of codes to itself, and releases one as soon as it has read it.
"""

from dataclasses import dataclass
from typing import Any

from numba import cuda

from numbakern.base import dtypes
from numbakern.compiler.language import Registers, Static, device, f32, i32, part, registers, reinterpret, u32, unrolled
from numbakern.compiler.parameters import Address, Tensor2, TensorMap
from numbakern.gemm.epilogue import Epilogue, row_scale
from numbakern.gemm.params import EpilogueParams
from numbakern.gemm.quantized.dequant import PAIRS, Float32Redo
from numbakern.gemm.quantized.params import (
    QUAD_K_TILES,
    RAW_BLOCK_K,
    RAW_GAIN,
    TILE_K,
    TILE_N,
    RawTraits,
    StreamKParams,
    swizzle_bytes,
)
from numbakern.gemm.quantized.stream_k import Fixup, WorkRange, first_n, work_range
from numbakern.ptx import bulk, memory, mma, sync, tma, wgmma
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import WARPGROUP, syncwarp, uniform, warpgroup
from numbakern.quantization.decoder import Decoder
from numbakern.quantization.params import QTensor
from numbakern.tiles.accumulator import Accumulator, fragment_column, fragment_row, ldmatrix_a, quad_lane, warp_row
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.lanes import warp_index
from numbakern.tiles.pipeline import TmaPipeline
from numbakern.tiles.shared import SharedMemory
from numbakern.tiles.swizzled import SwizzledTile
from numbakern.tiles.wgmma import wait_all, wait_all_but_one

_PRODUCER_REGISTERS = 32
_SCALES_REQUESTED = 1
"""This named barrier holds back the first codes. Behind those, the first scales would take 7 µs."""
_ldmatrix, _entry = mma.ldmatrix(), Elements(dtypes.FLOAT32, 4, "shared")


@dataclass(frozen=True)
class _ScaleTable(Static):
    """A warp's scales, staged in its own shared memory. Each lane of a quad fetches one vector's, for all four.

    An entry is for one group of a quad's two rows. For each it has the scale, and the minimum or else the zero point.
    """

    smem: SharedMemory
    decoder: Decoder
    nbytes: int
    groups: int
    """A K tile has so many groups."""

    @property
    def words(self) -> int:
        return 2 * self.decoder.words

    @property
    def k_tiles(self) -> int:
        """The K tiles that the table covers."""
        return 4 * self.decoder.vec_size // TILE_K

    @property
    def stage_bytes(self) -> int:
        return self.nbytes * QUAD_K_TILES // self.k_tiles

    @device
    def fetch(self, words: Registers, w: QTensor, out: EpilogueParams, n: int, k_tile: int) -> None:
        """Past an edge, the last scales stand in, and `x` is zero."""
        vec_size = self.decoder.vec_size
        k = min(i32(k_tile * TILE_K + quad_lane() * vec_size), i32(w.columns - 1 & -vec_size))
        for slot in unrolled(2):
            row = min(i32(n + 8 * slot), i32(out.n - 1))
            self.decoder.fetch_packed_scales(part(words, slot * self.decoder.words), w, row, k)

    @device
    def write(self, words: Registers) -> int:
        """Fill the table from what was fetched, and return the address of this quad's entries."""
        entry, table = registers(4, f32), self.smem.scale_table(warp_index())
        table = i32(table + fragment_row() * _entry.nbytes)
        for slot in unrolled(2):
            self.decoder.unpack_scales(part(words, slot * self.decoder.words))
        syncwarp()
        for group in unrolled(self.decoder.num_scales):
            for slot in unrolled(2):
                row = part(words, slot * self.decoder.words)
                scale, minimum = self.decoder.affine(row, group)
                zero_point = self.decoder.zero_point(row, group) * self._inverse_gain
                entry[2 * slot], entry[2 * slot + 1] = scale, minimum if self.decoder.has_minimum else zero_point
            _entry.store(table + self._offset(quad_lane(), group), entry)
        syncwarp()
        return table

    @device
    def read(self, entry: Registers, table: int, k_inner: int, group: int) -> None:
        """`table` moves on by `stage_bytes` for each stage. `group` counts from the stage's K tile `k_inner`."""
        vector, index = divide(k_inner * self.groups + group, self.decoder.num_scales)
        _entry.load(entry, table + self._offset(vector, index))

    @device
    def _offset(self, vector: int, group: int) -> int:
        return i32(vector * (self.nbytes // 4) + group * 8 * _entry.nbytes)

    @property
    def _inverse_gain(self) -> float:
        return f32(1 / self.decoder.format.gain)


def build(traits: RawTraits) -> Any:
    config, dtype, bits = traits.config, traits.x.dtype, traits.x.bits
    groups, x_bytes = traits.x.groups, traits.x.nbytes
    consumers, buffers, block_m, block_n = config.consumers, config.register_buffers, config.block_m, config.block_n
    threads, blockwise, x_is_scaled = config.threads, traits.blockwise, bool(traits.epilogue.scaling)
    epilogue, acc_tile = Epilogue(traits.epilogue, 1), Accumulator(16, block_m, dtype)
    count, columns = acc_tile.count, acc_tile.thread_columns

    # A batch is as many groups of a K tile as there are registers for the partials of. With many groups in a stage, its
    # loop stays rolled: the assembler would put off adding up their partials until it had to spill registers.
    batch_groups, unroll = min(groups, 128 // consumers // block_m), QUAD_K_TILES if groups == 1 else 1
    group_pairs, word_pairs, batches = PAIRS // groups, PAIRS // bits, unroll * groups // batch_groups
    a_words, code_words = 2 * batch_groups * group_pairs, 2 * unroll * bits
    partial_count, factor_count = batch_groups * count, batch_groups * (4 + columns)

    layout, row_bytes = traits.smem, config.row_bytes(bits)
    smem = SharedMemory(layout)
    codes_pipeline = TmaPipeline(layout["codes"].copies or 0, layout["codes_barriers"], 4)
    x_pipeline = TmaPipeline(layout["x"].copies or 0, layout["x_barriers"], 4 * consumers)
    codes_tile = SwizzledTile(dtypes.UINT8, TILE_N, row_bytes, swizzle=swizzle_bytes(row_bytes), evict_first=True)
    x_stage, x_tile = SwizzledTile(dtype, block_m, RAW_BLOCK_K), SwizzledTile(dtype, block_m, TILE_K)
    scale_table, first_scales = (
        _ScaleTable(smem, Decoder(traits.codes, hints), traits.table_bytes, groups) for hints in ("", memory.PAST_L1)
    )
    has_minimum, gain = scale_table.decoder.has_minimum, f32(RAW_GAIN[dtype] * traits.codes.format.gain)
    x_stat, fixup = Elements(dtypes.FLOAT32, columns, "shared"), Fixup(x_pipeline, smem.x, consumers * WARPGROUP, count)
    mma_async = wgmma.mma_async(dtype, block_m, a_in_registers=True)
    fence_a, fence_partial = wgmma.fence_operand(a_words, dtype), wgmma.fence_operand(partial_count)
    setmaxnreg_dec = sync.setmaxnreg_dec(_PRODUCER_REGISTERS)
    setmaxnreg_inc = sync.setmaxnreg_inc(config.consumer_registers(_PRODUCER_REGISTERS))

    @device
    def thread_n(out: EpilogueParams, tile: int) -> int:
        """The first of this thread's two rows of the weight."""
        return i32(first_n(out.n, tile, block_n) + warp_row() + fragment_row())

    @device
    def producer(x: int, codes: int, work: StreamKParams, out: EpilogueParams, mine: WorkRange) -> None:
        tile, k_iter = mine.tile_begin, i32(0)
        while tile < mine.tile_end:
            n0, k_tile = first_n(out.n, tile, block_n), mine.k_begin
            while k_tile < i32(mine.k_begin + mine.k_tiles):
                for wg in unrolled(consumers):
                    stage, full_barrier = codes_pipeline.producer_acquire(k_iter * consumers + wg, codes_tile.nbytes)
                    first_byte = k_tile * (TILE_K * bits // 8)
                    codes_tile.load(smem.codes(stage), codes, full_barrier, n0 + wg * TILE_N, first_byte, ())
                if k_iter == 0:  # the weight is older than the launch that permutes `x`
                    sync.griddepcontrol_wait()
                stage, full_barrier = x_pipeline.producer_acquire(k_iter, x_bytes)
                bulk.load(smem.x(stage), x + divide(k_tile, QUAD_K_TILES)[0] * x_bytes, x_bytes, full_barrier)
                k_iter, k_tile = i32(k_iter + 1), i32(k_tile + QUAD_K_TILES)
            tile = i32(tile + 1)
        fixup.load_partials(work, mine.tile_begin, k_iter)

    @device
    def read_x_stat(column_vector: Registers, x: int, index: int) -> None:
        """Number 0 is `x_scale`, and number `1 + g` the sum of group `g`."""
        x_stat.load(column_vector, x + x_stage.nbytes + i32((4 * index + quad_lane()) * x_stat.nbytes))

    @device
    def issue_batch(partial: Registers, a: Registers, words: Registers, x: int, batch: int) -> None:
        """Mask each code where it lies in its half's low byte, and issue the wgmmas, into a partial for each group."""
        for i in unrolled(a_words):
            pair = (batch * a_words + i) >> 1
            shift = pair % word_pairs * bits
            a[i] = words[pair // word_pairs * 2 + (i & 1)] >> (shift & 8) & 0x10001 * ((1 << bits) - 1) << (shift & 7)
        fence_a(a)
        wgmma.fence()
        for i in unrolled(a_words // 4):
            b = x_stage.k_major_descriptor(x, 0, batch * (a_words // 4) + i)
            mma_async(part(partial, 2 * i // group_pairs * count), part(a, 4 * i), b, 2 * i % group_pairs > 0)
        wgmma.commit_group()

    @device
    def promote(stage_acc: Registers, partial: Registers, a: Registers, factors: Registers) -> None:
        """After the wait for a batch, add its groups up. `factors` has their table entries, then their sums of `x`."""
        fence_a(a)
        fence_partial(partial)
        for i in unrolled(partial_count):
            group, j = i // count, i % count
            affine = part(factors, 4 * group + 2 * acc_tile.row_slot(j))
            x_sum = factors[4 * batch_groups + group * columns + acc_tile.column_slot(j)]
            if has_minimum:
                stage_acc[j] = stage_acc[j] + partial[i] * affine[0] + x_sum * affine[1]
            else:
                stage_acc[j] += (partial[i] - x_sum * affine[1]) * affine[0]

    @device
    def mma_k_tiles(stage_acc: Registers, words: Registers, x: int, table: int, k_inner: int) -> None:
        """Multiply `unroll` K tiles. With two buffers, a batch is masked while the one before it is multiplied."""
        a, partial = registers(buffers * a_words, u32), registers(buffers * partial_count, f32)
        factors = registers(buffers * factor_count, f32)
        for batch in unrolled(batches + buffers - 1):
            new, old = batch % buffers, (batch + 1) % buffers
            if batch < batches:
                b = i32(x + k_inner * x_tile.nbytes)
                issue_batch(part(partial, new * partial_count), part(a, new * a_words), words, b, batch)
                for i in unrolled(batch_groups):
                    scale_table.read(
                        part(factors, new * factor_count + 4 * i), table, k_inner, batch * batch_groups + i
                    )
                    x_sums = part(factors, new * factor_count + 4 * batch_groups + i * columns)
                    read_x_stat(x_sums, x, 1 + k_inner * groups + batch * batch_groups + i)
            if batch >= buffers - 1:
                if buffers > 1 and batch < batches:
                    wait_all_but_one()
                else:
                    wait_all()
                old_partial, old_factors = part(partial, old * partial_count), part(factors, old * factor_count)
                promote(stage_acc, old_partial, part(a, old * a_words), old_factors)

    @device
    def mma_stage(acc: Registers, k_iter: int, wg: int, codes_offset: int, table: int) -> None:
        """`codes_offset` is where this lane's row of `ldmatrix` starts. A load gives two words of both rows."""
        words, stage_acc, x_scale = registers(code_words, u32), acc_tile.registers(), acc_tile.column_vector()
        codes_iter, k_inner, loaded = i32(k_iter * consumers + wg), i32(0), u32(0)
        codes = smem.codes(codes_pipeline.consumer_wait(codes_iter))
        x = smem.x(x_pipeline.consumer_wait(k_iter))
        fill(stage_acc, count, -0.0)
        while k_inner < QUAD_K_TILES:
            # Read the codes, and release their stage after the last
            for i in unrolled(code_words // 4):
                box, column = divide(k_inner * (TILE_K * bits // 8) + 32 * i, codes_tile.swizzle)
                _ldmatrix(part(words, 4 * i), (i32(codes + codes_offset) ^ column) + box * codes_tile.box_bytes)
                loaded = u32(loaded ^ words[4 * i]) if i else words[0]
            if k_inner == QUAD_K_TILES - unroll:
                codes_pipeline.consumer_release_after(codes_iter, loaded)

            # Multiply. `uniform` keeps the loop rolled
            mma_k_tiles(stage_acc, words, x, table, k_inner)
            k_inner = uniform(k_inner + unroll) if unroll < QUAD_K_TILES else i32(unroll)

        # Undo the scaling of this stage of x
        read_x_stat(x_scale, x, 0)
        x_pipeline.consumer_release_after(k_iter, reinterpret(stage_acc[0] * x_scale[0], u32))
        for i in unrolled(count):
            acc[i] += stage_acc[i] * x_scale[acc_tile.column_slot(i)]

    @device
    def locate(place: tuple[EpilogueParams, int], i: int) -> tuple[int, int, bool]:
        out, m, n = place[0], acc_tile.column(i), i32(place[1] + 8 * acc_tile.row_slot(i))
        return m, n, (m < out.m) & (n < out.n)

    redo = Float32Redo(traits.redo, dtype, count=count, locate=locate)

    @device
    def store_tile(acc: Registers, out: EpilogueParams, n0: int) -> None:
        for storing in unrolled(2):
            for i in unrolled(count):
                m = acc_tile.column_offset(acc_tile.column_slot(i)) + fragment_column()
                n = n0 + 8 * acc_tile.row_slot(i)
                if storing:
                    epilogue.store(part(acc, i), out, cuda.blockIdx.y, m, n)
                else:
                    acc[i] *= row_scale(out.a_scales, m, out.m) if x_is_scaled else f32(1)
                    epilogue.apply(part(acc, i), out, cuda.blockIdx.y, m, n)

    @device
    def consumer(w: QTensor, out: EpilogueParams, work: StreamKParams, mine: WorkRange, plain_x: Tensor2) -> None:
        acc, scales = acc_tile.registers(), registers(scale_table.words, u32)
        tile, k_iter, k_end = mine.tile_begin, i32(0), i32(mine.k_begin + mine.k_tiles)
        wg = warpgroup()
        row, column = ldmatrix_a()
        codes_offset = codes_tile.address(0, i32((warp_row() & TILE_N - 1) + row), i32(2 * column))
        first_scales.fetch(scales, w, out, thread_n(out, tile), mine.k_begin)
        sync.bar_arrive(_SCALES_REQUESTED, threads)
        sync.griddepcontrol_wait()

        # Main loop. Scales are fetched a table ahead: at the end of an output tile, those of the next
        while True:
            k_tile = mine.k_begin
            acc_tile.zero(acc)
            while k_tile < k_end:
                table = scale_table.write(scales)
                k_stop = min(i32(k_tile + scale_table.k_tiles), k_end) if blockwise else k_end
                next_tile = tile if k_stop < k_end else min(i32(tile + 1), i32(mine.tile_end - 1))
                scale_table.fetch(scales, w, out, thread_n(out, next_tile), k_stop if k_stop < k_end else mine.k_begin)
                while k_tile < k_stop:
                    mma_stage(acc, k_iter, wg, codes_offset, table)
                    k_iter, k_tile = i32(k_iter + 1), i32(k_tile + QUAD_K_TILES)
                    table = i32(table + blockwise * scale_table.stage_bytes)
            fixup.store_partials(work, tile, acc)
            tile = i32(tile + 1)
            if tile == mine.tile_end:
                break

        # Stream-K's fixup, and the epilogue
        if fixup.finish(work, acc, k_iter):
            acc_tile.scale(acc, gain)
            if redo.needed:
                k_begin = 0 if work.sk_blocks > 0 else mine.k_begin * TILE_K
                redo.recompute_all(
                    acc, plain_x, w, (out, thread_n(out, tile - 1)), k_begin, min(k_end * TILE_K, w.columns)
                )
            store_tile(acc, out, thread_n(out, tile - 1))

    @cuda.jit(launch_bounds=(threads, 1))
    def raw_wgmma(
        x: Address, codes: TensorMap, w: QTensor, out: EpilogueParams, work: StreamKParams, plain_x: Tensor2
    ) -> None:
        # Initialise the barriers
        elected = cuda.threadIdx.x == consumers * WARPGROUP
        if elected:
            tma.prefetch_tensormap(codes)
            codes_pipeline.init()
            x_pipeline.init()
        cuda.syncthreads()

        # Specialize the warpgroups. Each finds its own work: a value that lives across `setmaxnreg` tends to be spilled
        if warpgroup() == consumers:
            setmaxnreg_dec()
            sync.bar_sync(_SCALES_REQUESTED, threads)
            if elected:
                producer(x, codes, work, out, work_range(work))
        else:
            setmaxnreg_inc()
            consumer(w, out, work, work_range(work), plain_x)

    return raw_wgmma
