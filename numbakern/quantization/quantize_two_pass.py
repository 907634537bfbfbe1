"""Quantization in two passes over `x` (`kernel="staged"`), for groups of any size. It takes three launches:

    statistics    partials[group, split] = statistics of one slice of the group       a split reduction
    scales        scale[group], zero[group] = rule(the group's partials, merged in a fixed order)
    encode        code = clamp(round(x / scale) + zero)                               elementwise

A fixed scale needs only the last. nvfp4's global scale comes from the first two, with a whole matrix as the group.
"""

from typing import Any

from numba import cuda

from numbakern.compiler.language import f32, i32, i64, part, registers, u32, unrolled
from numbakern.compiler.parameters import F32, I32, Address, FastDivmod, Tensor1
from numbakern.ptx import memory
from numbakern.ptx.arithmetic import divide, divide_wide, fast_divmod
from numbakern.quantization.decoder import Decoder
from numbakern.quantization.encoder import DenseLoader, Encoder
from numbakern.quantization.params import QTensor
from numbakern.quantization.plans import (
    STATS_BYTES,
    STATS_VECTORS,
    THREADS,
    ElementwiseTraits,
    RowCounts,
    ScalesTraits,
    StatisticsTraits,
)
from numbakern.quantization.row_counts import RowMask
from numbakern.quantization.scales import ScaleRule
from numbakern.quantization.storage import GroupMap, ThreadMap

_group_map = GroupMap(multirow=True)
_load_stats, _store_stats = memory.load("global", STATS_BYTES), memory.store("global", STATS_BYTES)


def build_statistics(traits: StatisticsTraits) -> Any:
    """A thread, a warp or a block reduces one split of one group."""
    vec_size, threads_per_split = traits.vec_size, traits.threads_per_split
    loader = DenseLoader(traits.dtype, vec_size, traits.vectorized)
    rule, mask = ScaleRule(traits.format, threads_per_split, loader.elements), RowMask(traits.counted)

    @cuda.jit(launch_bounds=(THREADS, 1))
    def quantize_statistics(
        x: Tensor1,
        q: QTensor,
        partials: Address,
        tasks: I32,
        splits: FastDivmod,
        iters: I32,
        row_vectors: FastDivmod,
        counts: RowCounts,
    ) -> None:
        # Blocks go from the end to the start, so that the next pass finds its first rows in the L2 cache
        task_in_block, thread = divide(cuda.threadIdx.x, threads_per_split)
        task = i32((cuda.gridDim.x - 1 - cuda.blockIdx.x) * (THREADS // threads_per_split) + task_in_block)
        group, split = fast_divmod(min(task, i32(tasks - 1)), splits)
        row, column, height, width = _group_map.bounds(q, group)
        r0, v0 = divide_wide(i64(split) * iters * (STATS_VECTORS * threads_per_split), row_vectors.divisor)
        words, stats = registers(STATS_VECTORS * loader.words, u32), registers(2, rule.value)
        rule.init(stats)

        # Each thread reduces its own vectors
        for it in range(iters):
            for i in unrolled(STATS_VECTORS):
                r, v = fast_divmod(i32(v0 + (it * STATS_VECTORS + i) * threads_per_split + thread), row_vectors)
                r = i32(r0 + r)
                valid = mask.valid(counts, row + r, i32(width - v * vec_size) if r < height else i32(0))
                loader.fetch(part(words, i * loader.words), x, i32(row + r), i32(column + v * vec_size), valid)
            rule.update(stats, words, STATS_VECTORS)

        # Reduce across threads
        rule.all_reduce(stats)
        if thread == 0 and task < tasks:
            _store_stats(partials + i64(task) * STATS_BYTES, stats)

    return quantize_statistics


def build_scales(traits: ScalesTraits) -> Any:
    """A thread or a block merges one group's partials, and writes its scale."""
    threads_per_group, threads = traits.threads_per_group, traits.threads
    rule, mask = ScaleRule(traits.format, threads_per_group), RowMask(traits.counted)

    @cuda.jit(launch_bounds=(threads, 1))
    def quantize_scales(
        q: QTensor, partials: Address, groups: I32, splits: I32, too_large: Address, counts: RowCounts
    ) -> None:
        group_in_block, thread = divide(cuda.threadIdx.x, threads_per_group)
        task = i32(cuda.blockIdx.x * (threads // threads_per_group) + group_in_block)
        group = min(task, i32(groups - 1))
        stats, partial = registers(2, rule.value), registers(2, rule.value)

        # Merge the partials
        rule.init(stats)
        split = thread
        while split < splits:
            _load_stats(partial, partials + (i64(group) * splits + split) * STATS_BYTES)
            rule.merge(stats, partial)
            split = i32(split + threads_per_group)
        rule.all_reduce(stats)

        # Store the scale and the zero
        row, _, height, width = _group_map.bounds(q, group)
        global_scale, size = rule.fetch_global_scale(q, row), mask.group_size(counts, row, height, width)
        rule.finalize(stats, size, global_scale, q, group, thread == 0 and task < groups, too_large)

    return quantize_scales


def build_encode(traits: ElementwiseTraits) -> Any:
    """A thread takes a few vectors, a block's width apart."""
    decoder, encoder, vectors = Decoder(traits.codes), Encoder(traits.codes), traits.vectors
    loader = DenseLoader(traits.dtype, decoder.vec_size, traits.vectorized)
    thread_map, mask = ThreadMap(decoder.vec_size, vectors, THREADS), RowMask(traits.counted)

    @cuda.jit(launch_bounds=(THREADS, 1))
    def quantize_encode(
        dense: Tensor1, q: QTensor, rows: I32, row_vectors: FastDivmod, threshold: F32, counts: RowCounts
    ) -> None:
        words, scales = registers(vectors * loader.words, u32), registers(vectors * decoder.words, u32)
        values, start = registers(decoder.vec_size, f32), thread_map.start(row_vectors)

        # Issue every load of values and scales
        for v in unrolled(vectors):
            row, column = thread_map.locate(start, v, row_vectors)
            row = min(row, i32(rows - 1))
            valid = mask.valid(counts, row, i32(q.columns - column))
            loader.fetch(part(words, v * loader.words), dense, row, column, valid)
            decoder.fetch_scales(part(scales, v * decoder.words), q, row, column)

        # Round, pack and store the codes
        for v in unrolled(vectors):
            loader.elements.unpack(values, part(words, v * loader.words))
            scale_words = part(scales, v * decoder.words)
            for s in unrolled(decoder.num_scales):
                scale, zero = decoder.affine(scale_words, s)[0], decoder.zero_point(scale_words, s)
                group_values = part(values, s * decoder.scale_vec_size)
                encoder.round(encoder, group_values, decoder.scale_vec_size, scale, zero, threshold)
            encoder.clamp(values, decoder.vec_size)
            row, column = thread_map.locate(start, v, row_vectors)
            if row < rows:
                encoder.store(values, q.codes, q.columns, row, column)

    return quantize_encode
