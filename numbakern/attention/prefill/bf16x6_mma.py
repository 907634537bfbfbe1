"""float32 attention forward by `mma.sync`, for the A100: FlashAttention-2's loop on bf16x6 products.

For one work tile, and for each block j of its split of the keys, with the planes and products of tiles/split.py:

    s = mask(q0 @ k0[j].T + (the small products))   [block_m, block_n]
    p = exp(s - row_max)                            the online softmax, in float32. p is then split in registers
    acc_o = acc_o * rescale + p @ v[j]              [block_m, head_dim_v]   the sum is rounded, outside the tensor cores

Tiles are pack-GQA, and each warp takes 16 rows. All warps load: they fetch a block of V into registers while they
multiply by K, and the next block of K while they multiply by V. So one buffer of planes for each is enough. bf16x6.py
has the guards.
"""

from typing import Any

from numba import cuda

from numbakern.attention.mask import Mask
from numbakern.attention.paged_kv import check_lengths
from numbakern.attention.params import Redo, SplitKVArguments
from numbakern.attention.prefill.bf16x6 import ExactSoftmax, GuardedEpilogue, PlaneTile
from numbakern.attention.prefill.plans import ROW_COLUMNS, Bf16x6MmaConfig
from numbakern.attention.problem import KernelTraits
from numbakern.attention.scheduler import SplitScheduler, gqa_queries
from numbakern.attention.softmax import ROW_STATS, gqa_row
from numbakern.attention.tiles import KVCache
from numbakern.base.dtypes import BFLOAT16
from numbakern.base.integers import round_up
from numbakern.compiler.language import Registers, device, f32, i32, part, registers, u32, unrolled
from numbakern.ptx import mma
from numbakern.tiles.accumulator import Accumulator, ldmatrix_a, ldmatrix_b, thread_row, warp_row
from numbakern.tiles.padded import PaddedTile
from numbakern.tiles.shared import SharedMemory
from numbakern.tiles.split import Split

_SQUARE = Accumulator(16, 16, BFLOAT16)
_ldmatrix, _ldmatrix_trans = mma.ldmatrix(), mma.ldmatrix(transposed=True)


def build(kernel: KernelTraits[Bf16x6MmaConfig]) -> Any:
    traits, config = kernel.traits, kernel.config
    block_n, threads, planes, qk_steps = config.block_n, config.threads, config.planes, traits.head_dim // 16
    qk_columns, v_columns = round_up(traits.head_dim, ROW_COLUMNS), round_up(traits.head_dim_v, ROW_COLUMNS)

    smem, split = SharedMemory(config.layout(traits)), Split(planes)
    q_tile, k_tile = PaddedTile(BFLOAT16, config.block_m, qk_columns), PaddedTile(BFLOAT16, block_n, qk_columns)
    v_tile = PaddedTile(BFLOAT16, block_n, v_columns, transposed=True)
    Q, K, V = (PlaneTile(tile, split, threads, traits.paged) for tile in (q_tile, k_tile, v_tile))
    S, O = Accumulator(16, block_n, BFLOAT16), Accumulator(16, traits.head_dim_v, BFLOAT16)  # noqa: E741
    scheduler = SplitScheduler.of(kernel)
    blocks, cache = scheduler.blocks, KVCache(traits.paged)
    mask, softmax = Mask(traits, block_n), ExactSoftmax(S, O)
    epilogue = GuardedEpilogue(traits, kernel.split_kv)

    @cuda.jit(launch_bounds=(threads, 1))
    def attention_bf16x6_mma(args: SplitKVArguments, redo: Redo) -> None:
        # Find the work tile, and this split's keys
        inputs, out, params, seqlens, _, faults, _ = args
        check_lengths(seqlens, faults, cuda.threadIdx.x, threads)
        tile, split_index, start, n_blocks = scheduler.work(args)
        if tile.first_row >= tile.rows:
            return

        # Prologue: split the queries, and fetch the first block of K
        q, k, v, missing = registers(Q.count, f32), registers(K.count, f32), registers(V.count, f32), registers(1, i32)
        missing[0] = -1
        Q.fetch_q(q, inputs, seqlens, tile, 0)
        K.fetch_kv(k, inputs, tile, blocks.key_at(start, 0, n_blocks), missing, False)
        Q.store(smem.q(), q)

        row = thread_row()
        queries = gqa_queries(seqlens, tile, row)
        s, p, acc_o = S.registers(), registers(planes * S.operand_words, u32), O.registers()
        row_stats, rescale = registers(ROW_STATS, f32), O.row_vector()
        O.zero(acc_o)
        softmax.reset(row_stats)
        for n_block in range(n_blocks):
            # s = q @ k.T, and the online softmax
            block = blocks.block(start, n_block, n_blocks)
            K.store(smem.k(), k)
            V.fetch_kv(v, inputs, tile, blocks.key(block), missing, True)
            cuda.syncthreads()
            multiply_qk(s)
            mask.apply(s, params, tile.batch, queries, block)
            softmax.update(row_stats, rescale, s)
            split.to_planes(p, s, S.count)

            # acc_o = acc_o * rescale + p @ v
            V.store(smem.v(), v)
            K.fetch_kv(k, inputs, tile, blocks.key_at(start, n_block + 1, n_blocks), missing, False)
            cuda.syncthreads()
            for n in unrolled(O.columns // 16):
                # This always holds, but as a branch it keeps ptxas from interleaving so many sums that they spill.
                if n < 4 or inputs.head_dim_v > 64:
                    add_pv(part(acc_o, 8 * n), rescale, p, 16 * n)

        # Epilogue
        cache.report(inputs, seqlens, faults, tile, missing)
        softmax.finalize(row_stats, acc_o)
        rows = gqa_row(seqlens, tile, row), gqa_row(seqlens, tile, row + 8)
        epilogue.finish(acc_o, row_stats, out, redo, rows, split_index)

    @device
    def multiply_qk(s: Registers) -> None:
        q, k, small = registers(4 * planes, u32), registers(4 * planes, u32), S.registers()
        q_lane = q_tile.address(smem.q(), warp_row() + ldmatrix_a()[0], ldmatrix_a()[1])
        k_lane = k_tile.address(smem.k(), *ldmatrix_b())
        S.zero(s)
        S.zero(small)
        for k_step in unrolled(qk_steps):
            for plane in unrolled(planes):
                _ldmatrix(part(q, 4 * plane), q_lane + q_tile.address(plane * q_tile.nbytes, 0, 16 * k_step))
            for n in unrolled(block_n // 16):
                for plane in unrolled(planes):
                    _ldmatrix(part(k, 4 * plane), k_lane + k_tile.address(plane * k_tile.nbytes, 16 * n, 16 * k_step))
                multiply(part(s, 8 * n), part(small, 8 * n), q, 4, k)
        S.add(s, small)

    @device
    def add_pv(acc_o: Registers, rescale: Registers, p: Registers, n0: int) -> None:
        """For 16 columns of the result, from `n0` on."""
        v, large, small = registers(4 * planes, u32), _SQUARE.registers(), _SQUARE.registers()
        v_lane = v_tile.address(smem.v(), *ldmatrix_a())
        _SQUARE.zero(large)
        _SQUARE.zero(small)
        for k_step in unrolled(block_n // 16):
            for plane in unrolled(planes):
                _ldmatrix_trans(part(v, 4 * plane), v_lane + v_tile.address(plane * v_tile.nbytes, 16 * k_step, n0))
            multiply(large, small, part(p, 4 * k_step), S.operand_words, v)
        for i in unrolled(_SQUARE.count):
            acc_o[i] = acc_o[i] * rescale[_SQUARE.row_slot(i)] + (large[i] + small[i])

    @device
    def multiply(large: Registers, small: Registers, a: Registers, a_stride: int, b: Registers) -> None:
        """16×16×16. The small products are summed apart, so that adding the large ones does not truncate them."""
        for product in unrolled(split.products - 1):
            a_words, b_words = part(a, split.a_plane(product) * a_stride), part(b, 4 * split.b_plane(product))
            _SQUARE.mma_fragments(small, a_words, b_words)
        _SQUARE.mma_fragments(large, a, b)

    return attention_bf16x6_mma
