"""Per-group quantization in one pass (`kernel="local"`): a group stays in registers while its scale is found.

    scale, zero = rule(statistics of the group)       for int8, scale = absmax / 127
    code = clamp(round(x / scale) + zero)

`threads_per_group` neighbouring threads share a group, and each holds `vectors` of its vectors. They reduce the
statistics by shuffles, and through shared memory if they are several warps. Small groups are taken `groups_per_thread`
at a time, to keep enough loads in flight.
"""

from typing import Any

from numba import cuda

from numbakern.compiler.language import device, f32, i32, part, registers, u32, unrolled
from numbakern.compiler.parameters import F32, I32, Address, FastDivmod, Tensor, Tensor1
from numbakern.ptx.arithmetic import divide, fast_divmod
from numbakern.quantization.check_range import range_checker
from numbakern.quantization.encoder import DenseLoader, Encoder
from numbakern.quantization.params import QTensor
from numbakern.quantization.plans import OnePassTraits, RangeCheck, RowCounts
from numbakern.quantization.row_counts import RowMask
from numbakern.quantization.scales import ScaleRule
from numbakern.quantization.storage import GroupMap


def build(traits: OnePassTraits) -> Any:
    config, flat, multirow = traits.config, traits.flat, traits.codes.multirow
    vec_size, vectors, group_size = config.vec_size, config.vectors, config.group_capacity
    threads_per_group, groups_per_thread = config.threads_per_group, config.groups_per_thread
    group_stride = config.threads // threads_per_group
    loader, group_map = DenseLoader(traits.dtype, vec_size, traits.vectorized), GroupMap(multirow)
    rule, encoder = ScaleRule(traits.codes.format, threads_per_group, loader.elements), Encoder(traits.codes)
    mask = RowMask(traits.counted)
    checks_range, check_range = traits.check_range, range_checker(traits.dtype, config.threads, mask)

    @device
    def bounds_of(q: QTensor, group: int) -> tuple[int, int, int, int]:
        return (group, i32(0), i32(1), i32(group_size)) if flat else group_map.bounds(q, group)

    @device
    def locate(bounds: tuple[int, int, int, int], vector: int, row_vectors: FastDivmod) -> tuple[int, int, int]:
        """The row and the column of one of a group's vectors, and the group's elements from there to its edge."""
        row, column, height, width = bounds
        if flat:
            return row, i32(vector * vec_size), i32(vec_size)
        r, v = fast_divmod(vector, row_vectors) if multirow else (i32(0), i32(vector))
        return i32(row + r), i32(column + v * vec_size), i32(width - v * vec_size) if r < height else i32(0)

    @cuda.jit(launch_bounds=(config.threads, config.blocks_per_sm))
    def quantize_one_pass(
        x: Tensor1,
        q: QTensor,
        groups: I32,
        row_vectors: FastDivmod,
        threshold: F32,
        too_large: Address,
        check: RangeCheck,
        counts: RowCounts,
    ) -> None:
        group_in_block, thread_in_group = divide(cuda.threadIdx.x, threads_per_group)
        first_group = i32(cuda.blockIdx.x * (group_stride * groups_per_thread) + group_in_block)
        words = registers(groups_per_thread * vectors * loader.words, u32)
        global_scales = registers(groups_per_thread, f32)
        values, stats = registers(vec_size, f32), registers(2, rule.value)
        dense = Tensor(x.address, (group_size * loader.elements.size,)) if flat else x
        columns = i32(group_size) if flat else q.columns

        # Issue every load. Threads past the end repeat the last group, and write nothing
        for g in unrolled(groups_per_thread):
            bounds = bounds_of(q, min(i32(first_group + g * group_stride), i32(groups - 1)))
            for v in unrolled(vectors):
                row, column, valid = locate(bounds, thread_in_group + v * threads_per_group, row_vectors)
                valid = mask.valid(counts, row, valid)
                loader.fetch(part(words, (g * vectors + v) * loader.words), dense, row, column, valid)
            global_scales[g] = rule.fetch_global_scale(q, bounds[0])

        for g in unrolled(groups_per_thread):
            group = i32(first_group + g * group_stride)
            bounds = bounds_of(q, min(group, i32(groups - 1)))
            group_words = part(words, g * vectors * loader.words)

            # Reduce the group's statistics, and store its scale
            rule.init(stats)
            rule.update(stats, group_words, vectors)
            rule.all_reduce(stats)
            leader = thread_in_group == 0 and group < groups
            size = mask.group_size(counts, bounds[0], bounds[2], bounds[3])
            scale, zero = rule.finalize(stats, size, global_scales[g], q, group, leader, too_large)

            # Round, pack and store the codes. Most groups need no clamp
            above, below = rule.extremes(stats)
            in_range = encoder.in_range(above, below, scale, zero)
            for v in unrolled(vectors):
                loader.elements.unpack(values, part(group_words, v * loader.words))
                encoder.round(encoder, values, vec_size, scale, zero, threshold)
                if not in_range:
                    encoder.clamp(values, vec_size)
                row, column, valid = locate(bounds, thread_in_group + v * threads_per_group, row_vectors)
                if valid > 0 and group < groups:
                    encoder.store(values, q.codes, columns, row, column)

        # The first blocks check the range of the whole array while the others work, which saves a launch
        if checks_range and cuda.blockIdx.x < check.blocks:
            check_range(x, check, too_large, counts)

    return quantize_one_pass
