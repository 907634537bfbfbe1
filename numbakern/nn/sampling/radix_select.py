"""Sampling with no sort: top-k and top-p are both a weighted radix select, and the draw is a search of prefix sums.

Either filter wants the largest threshold such that `Σ weight[key >= threshold] >= wanted`. For top-k each token weighs
1 and k is wanted. For top-p the weights are those of `params.py`, and p times their sum is wanted.

| Step | Does |
|---|---|
| -1 | Finds the largest key of each tile of 512 logits. Later steps skip the tiles that are wholly below a threshold |
| 0 to `rounds - 1` | Sums the weights in the threshold's range into 2048 bins. The next step narrows the range to one |
| `rounds` | Sums the weight that each tile keeps |
| `rounds + 1` | Finds the tile in which the running weight passes `uniform`, and then the token |

Each warp takes whole tiles. If a row is split among blocks, each step is a launch, and the blocks add their histograms
in global memory. Otherwise one launch runs all the steps. All sums are of integers, so their order does not matter.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from numbakern.arrays.sort.keys import Keys
from numbakern.base import dtypes
from numbakern.compiler.language import (
    Registers,
    at,
    device,
    f32,
    f64,
    i32,
    i64,
    part,
    registers,
    reinterpret,
    u32,
    u64,
    unrolled,
)
from numbakern.compiler.parameters import I32
from numbakern.nn.sampling.op import SampleConfig
from numbakern.nn.sampling.params import (
    BINS,
    DIGIT_BITS,
    EXP2_POLYNOMIAL,
    LARGEST_FACTOR,
    LAYOUT,
    LEAST_EXPONENT,
    LOG2_E,
    MIN_P,
    RULES,
    TEMPERATURE,
    THREADS,
    TILE,
    TOP_K,
    TOP_P,
    UNIFORM,
    SampleArguments,
)
from numbakern.ptx import exact, memory
from numbakern.ptx.arithmetic import divide_wide, maximum
from numbakern.ptx.bits import clz64
from numbakern.ptx.warp import LANES, lane, redux_add
from numbakern.tiles.elements import Elements, assign, fill
from numbakern.tiles.lanes import warp_index
from numbakern.tiles.reductions import Reduction, add, larger
from numbakern.tiles.shared import SharedMemory
from numbakern.tiles.status import report
from numbakern.tiles.thread_groups import GroupReduce, block_group, exclusive_sum_of

_WARPS, _ITEMS, _THREAD_BINS = THREADS // LANES, TILE // LANES, BINS // THREADS
_SETTINGS, _MOST = len(RULES), tuple(float(rule.most) for rule in RULES)
_DEGREE = len(EXP2_POLYNOMIAL) - 1
_ROUNDER = f32(1.5 * 2**23)
"""Adding it rounds a float32 to an integer, which is then in the sum's low bits."""
_INT32, _INT64, _PAIR = Elements(dtypes.INT32), Elements(dtypes.INT64), Elements(dtypes.INT64, 2)
_FOUR, _FOUR_SHARED = Elements(dtypes.INT64, _THREAD_BINS), Elements(dtypes.INT64, _THREAD_BINS, "shared")
_smem, _exclusive_sum, _warp_sum = SharedMemory(LAYOUT), exclusive_sum_of(dtypes.INT64), Reduction(add, dtypes.INT64)


class Row(NamedTuple):
    """A row's settings. One that takes the `argmax` keeps only its largest key, and has a `uniform` of 0."""

    row: int
    top: int
    """Its largest key."""
    factor: float
    top_k: int
    """0 if it keeps all."""
    top_p: float
    least_weight: int
    uniform: float


class Selection(NamedTuple):
    """The threshold is a key from `low` to `high`. No key under `low` is kept."""

    low: int
    high: int
    wanted: int
    """The weight that is still wanted from that range."""
    excess: int
    """For top-p, the weight that the range has beyond that."""


@device
def _find_crossing(weight: int, before: int, target: int, found: tuple[int, int, int, int]) -> tuple[int, ...]:
    """The block gets `found` from the one thread whose `weight` takes the running sum past `target`."""
    words = registers(4, i64)
    assign(words, found)
    if (before <= target) & (target < before + weight):
        _FOUR_SHARED.store(_smem.broadcast(), words)
    cuda.syncthreads()
    _FOUR_SHARED.load(words, _smem.broadcast())
    return words[0], words[1], words[2], words[3]


@device
def _add_weight(address: int, weight: int) -> None:
    """Shared memory adds only 32 bits at once. Most weights have no more, and need no second step unless they carry."""
    low = u32(weight)
    high = u32((weight >> 32) + (u32(memory.atom_add_shared(address, low) + low) < low))
    if high:
        memory.atom_add_shared(address + 4, high)


@device
def _read_settings(values: Registers, args: SampleArguments, row: int) -> bool:
    """Returns whether all are in range. Their loads are in flight together."""
    words, sound = registers(2 * _SETTINGS, i32), True
    fill(words, 2 * _SETTINGS, 0)
    for i in unrolled(_SETTINGS):
        if args.settings[i].rows.address:
            address = at(args.settings[i].rows, row)
            _INT32.fetch(part(words, 2 * i), address)
            _INT32.fetch(part(words, 2 * i + 1), address + 4 * (args.settings[i].kind & 1))
    for i in unrolled(_SETTINGS):
        setting, bits = args.settings[i], i64(words[2 * i + 1]) << 32 | i64(u32(words[2 * i]))
        real = reinterpret(bits, f64) if setting.kind & 1 else f64(reinterpret(words[2 * i], f32))
        given = real if setting.kind < 2 else f64(bits if setting.kind & 1 else i64(words[2 * i]))
        values[i] = given if setting.rows.address else setting.number
        if sound & (not ((values[i] >= 0) & (values[i] <= _MOST[i]))):
            sound = False
            if cuda.threadIdx.x == 0:
                report(setting.fault, row, 0)
    return sound


def build(config: SampleConfig) -> Any:
    dtype, vec_size, keys = config.dtype, config.vec_size, Keys(config.dtype)
    x_vec, logit, tile_max = Elements(keys.raw.dtype, vec_size), Elements(dtype), Elements(keys.shared.dtype)
    key, value, wide = keys.key, logit.value, dtype == dtypes.FLOAT64
    unsigned, unit_bits = u64 if wide else u32, keys.width - 8 * dtype.itemsize  # keys are multiples of 2^unit_bits
    infinity = key(int(np.array(np.inf, dtype).view(keys.raw.dtype)) << unit_bits)
    warp_max, block_max = Reduction(larger, tile_max.dtype), GroupReduce(larger, tile_max.dtype)
    multiply = exact.multiply_float64 if wide else exact.multiply

    @cuda.jit(launch_bounds=(THREADS, 1 if wide else 2))
    def sample(args: SampleArguments, first_step: I32, last_step: I32) -> None:
        if first_step < 0:
            find_tile_maxima(args)
            if last_step < 0:
                return
            cuda.syncthreads()

        # What the launch before this one left is loaded first, so that all the loads are in flight together
        step, bins, words = max(first_step, i32(0)), registers(_THREAD_BINS, i64), registers(4, i64)
        fill(bins, _THREAD_BINS, 0)
        fill(words, 4, 0)
        if step > 0:
            _FOUR.load(words, at(args.scratch.selections, cuda.blockIdx.x, step - 1))
            if step <= args.rounds:
                _FOUR.load(bins, at(args.scratch.histograms, cuda.blockIdx.x, step - 1) + own_bins())
        row, low = read_row(args)
        selection = Selection(key(words[0]) if step > 0 else low, key(words[1]), words[2], words[3])

        # The rounds of radix select, and the sums of what they leave
        while step <= min(last_step, args.rounds):
            if step > 0 and selects(args, row, step - 1, selection):
                selection = narrow(args, row, step - 1, selection, bins)
            if (step < args.rounds) & ((step == 0) | (step == args.top_k_rounds)):
                selection = Selection(selection.low, row.top, row.top_k, i64(0))
            if (args.splits > 1) & (cuda.blockIdx.y + cuda.threadIdx.x == 0):
                assign(words, (i64(selection.low), i64(selection.high), selection.wanted, selection.excess))
                _FOUR.store(at(args.scratch.selections, row.row, step), words)
            if step == args.rounds:
                sum_tiles(args, row, selection.low)
            elif selects(args, row, step, selection):
                histogram(bins, args, row, step, selection)
            step = i32(step + 1)

        if last_step > args.rounds:
            cuda.syncthreads()
            draw(args, row, selection)

    # Keys and weights

    @device
    def own_bins() -> int:
        return i32(cuda.threadIdx.x * _FOUR.nbytes)

    @device
    def first_tile() -> int:
        return i32(warp_index() * cuda.gridDim.y + cuda.blockIdx.y)

    @device
    def load_tile(items: Registers, args: SampleArguments, tile: int) -> None:
        """Padding gets a key below that of -inf."""
        raw, first = registers(_ITEMS, x_vec.value), i32(tile * TILE + lane() * vec_size)
        for i in unrolled(_ITEMS // vec_size):
            column = min(i32(first + i * LANES * vec_size), i32(args.vocabulary - vec_size))
            x_vec.load(part(raw, i * vec_size), at(args.logits, cuda.blockIdx.x, column))
        for i in unrolled(_ITEMS):
            valid = i32(first + i // vec_size * LANES * vec_size) < args.vocabulary
            items[i] = keys.of(raw[i], args.order) if valid else keys.lowest

    @device
    def tile_reaches(args: SampleArguments, tile: int, low: int) -> bool:
        return tile_max.read(at(args.scratch.tile_max, cuda.blockIdx.x) + tile * tile_max.size) >= low

    @device
    def logit_of(item: int) -> Any:
        words, values = registers(1, key), registers(1, value)
        words[0] = unsigned(-item | keys.lowest if item < 0 else item) >> unsigned(unit_bits)
        logit.unpack(values, words)
        return values[0]

    @device
    def weight_of(args: SampleArguments, row: Row, item: int) -> int:
        """Each operation is that of `reference._weights`."""
        t = f32(0) if item == row.top else f32(multiply(logit_of(item) - logit_of(row.top), row.factor))
        t = maximum(t, LEAST_EXPONENT)
        rounded = exact.add(t, _ROUNDER)
        fraction, power = exact.add(t, exact.add(_ROUNDER, -rounded)), EXP2_POLYNOMIAL[0]
        for i in unrolled(_DEGREE):
            power = exact.add(exact.multiply(power, fraction), EXP2_POLYNOMIAL[i + 1])
        exponent = i32(reinterpret(args.top_weight, i32) + (reinterpret(rounded, i32) << 23))
        return i64(exact.multiply(power, reinterpret(exponent, f32)))

    @device
    def weight_after_min_p(args: SampleArguments, row: Row, item: int) -> int:
        weight = weight_of(args, row, item)
        return weight if weight >= row.least_weight else i64(0)

    # The steps

    @device
    def find_tile_maxima(args: SampleArguments) -> None:
        """It also clears the row's histograms in global memory."""
        tile, items, zeros = first_tile(), registers(_ITEMS, key), registers(_THREAD_BINS, i64)
        while tile * TILE < args.vocabulary:
            load_tile(items, args, tile)
            for i in unrolled(_ITEMS):
                items[0] = max(items[0], items[i])
            top = warp_max.in_warp(items[0])
            if lane() == 0:
                tile_max.write(at(args.scratch.tile_max, cuda.blockIdx.x) + tile * tile_max.size, top)
            tile = i32(tile + _WARPS * args.splits)
        step = i32(cuda.blockIdx.y)
        fill(zeros, _THREAD_BINS, 0)
        while (step < args.rounds) & (args.splits > 1):
            _FOUR.store(at(args.scratch.histograms, cuda.blockIdx.x, step) + own_bins(), zeros)
            step = i32(step + args.splits)

    @device
    def read_row(args: SampleArguments) -> tuple[Row, int]:
        """The row, and the lowest key that it may keep. After an error it takes the `argmax`."""
        row, tile, top = i32(cuda.blockIdx.x), i32(cuda.threadIdx.x), keys.lowest
        while tile * TILE < args.vocabulary:
            top = max(top, tile_max.read(at(args.scratch.tile_max, row) + tile * tile_max.size))
            tile = i32(tile + THREADS)
        values = registers(_SETTINGS, f64)
        drawn = _read_settings(values, args, row) & (values[TEMPERATURE] > 0)
        top = block_max.all_reduce(block_group(THREADS), top, keys.lowest, 1)
        if drawn & ((top > infinity) | (top == -infinity)):
            drawn = False
            if cuda.threadIdx.x == 0:
                report(args.no_distribution, row, 0)
        if not drawn:
            return Row(row, top, value(1), i64(0), f64(1), i64(0), f64(0)), top
        factor = value(min(LOG2_E / values[TEMPERATURE], LARGEST_FACTOR))
        top_k = i64(values[TOP_K]) if values[TOP_K] < args.vocabulary else i64(0)
        least_weight = i64(math.ceil(values[MIN_P] * args.top_weight))
        return Row(row, top, factor, top_k, values[TOP_P], least_weight, values[UNIFORM]), key(-infinity)

    @device
    def selects(args: SampleArguments, row: Row, step: int, selection: Selection) -> bool:
        """Whether this round has work to do. The first of top-p always has, since it finds the sum."""
        if step < args.top_k_rounds:
            return (row.top_k > 0) & (selection.low < selection.high)
        return (row.top_p < 1) & ((selection.low < selection.high) | (step == args.top_k_rounds))

    @device
    def shift_of(selection: Selection) -> int:
        """A key's bin is `high - key >> shift`, so the largest keys come first."""
        span = i64(unsigned(selection.high - selection.low))
        return max(i32(64 - DIGIT_BITS - clz64(span)), i32(unit_bits))

    @device
    def histogram(bins: Registers, args: SampleArguments, row: Row, step: int, selection: Selection) -> None:
        """The thread gets its `bins` of the block's histogram, and adds them to the row's."""
        tile, items, shift = first_tile(), registers(_ITEMS, key), unsigned(shift_of(selection))
        fill(bins, _THREAD_BINS, 0)
        _FOUR_SHARED.store(_smem.histogram() + own_bins(), bins)
        cuda.syncthreads()
        while tile * TILE < args.vocabulary:
            if tile_reaches(args, tile, selection.low):
                load_tile(items, args, tile)
                for i in unrolled(_ITEMS):
                    if (items[i] >= selection.low) & (items[i] <= selection.high):
                        address = _smem.histogram() + 8 * i32(unsigned(selection.high - items[i]) >> shift)
                        if step < args.top_k_rounds:
                            memory.red_inc_shared(address)
                        else:
                            weight = weight_of(args, row, items[i])
                            if weight:
                                _add_weight(address, weight)
            tile = i32(tile + _WARPS * args.splits)
        cuda.syncthreads()
        _FOUR_SHARED.load(bins, _smem.histogram() + own_bins())
        for i in unrolled(_THREAD_BINS):
            if (args.splits > 1) & (bins[i] != 0):
                memory.red_add_wide(at(args.scratch.histograms, row.row, step) + own_bins() + 8 * i, bins[i])

    @device
    def narrow(args: SampleArguments, row: Row, step: int, selection: Selection, bins: Registers) -> Selection:
        """The range becomes the bin in which the running weight reaches what is wanted."""
        weight, wanted = bins[0] + bins[1] + bins[2] + bins[3], selection.wanted
        before, total = _exclusive_sum(block_group(THREADS), weight, 0)
        if step == args.top_k_rounds:
            wanted = max(min(i64(math.ceil(row.top_p * total)), total), 1)
        found, running = (i64(0), i64(0), i64(0), i64(0)), before
        for i in unrolled(_THREAD_BINS):
            if running < wanted:
                found = i64(cuda.threadIdx.x * _THREAD_BINS + i), wanted - running, running + bins[i] - wanted, i64(0)
            running += bins[i]
        index, wanted, excess, _ = _find_crossing(weight, before, wanted - 1, found)
        shift = shift_of(selection)
        high = key(selection.high - (index << shift))
        span = min(unsigned((1 << shift) - (1 << unit_bits)), unsigned(high - selection.low))
        return Selection(key(high - key(span)), high, wanted, excess if step >= args.top_k_rounds else i64(0))

    @device
    def sum_tiles(args: SampleArguments, row: Row, threshold: int) -> None:
        tile, items, sums = first_tile(), registers(_ITEMS, key), registers(2, i64)
        while tile * TILE < args.vocabulary:
            fill(sums, 2, 0)
            if tile_reaches(args, tile, threshold):
                load_tile(items, args, tile)
                ties = i32(0)
                for i in unrolled(_ITEMS):
                    ties = i32(ties + (items[i] == threshold))
                    if items[i] > threshold:
                        sums[0] += weight_after_min_p(args, row, items[i])
                sums[0], sums[1] = _warp_sum.in_warp(sums[0]), redux_add(ties)
            if lane() == 0:
                _PAIR.store(at(args.scratch.tile_sums, row.row) + tile * _PAIR.nbytes, sums)
            tile = i32(tile + _WARPS * args.splits)

    @device
    def draw(args: SampleArguments, row: Row, selection: Selection) -> None:
        """Each thread weighs a part of a range of tokens, which then narrows to one of those parts.

        Of the tokens at the threshold, top-p drops as many of the first as it can spare.
        """
        tie_weight, sums = weight_after_min_p(args, row, selection.low), registers(2, i64)
        dropped = divide_wide(selection.excess, max(tie_weight, 1))[0]
        begin, end, target = i64(0), i64(args.vocabulary), i64(-1)
        while end - begin > 1:
            width = i64(1) if end - begin <= THREADS else TILE * ((end - begin - 1) // (THREADS * TILE) + 1)
            first = begin + cuda.threadIdx.x * width
            last, weight, ties = min(first + width, end), i64(0), i64(0)
            if width > 1:
                for tile in range(first // TILE, (last + TILE - 1) // TILE if first < end else 0):
                    _PAIR.load(sums, at(args.scratch.tile_sums, row.row) + tile * _PAIR.nbytes)
                    weight, ties = weight + sums[0], ties + sums[1]
            elif first < end:
                item = keys.of(keys.raw.read(at(args.logits, row.row, first)), args.order)
                weight = weight_after_min_p(args, row, item) if item > selection.low else i64(0)
                ties = i64(item == selection.low)
            dropped = max(dropped - _exclusive_sum(block_group(THREADS), ties, 0)[0], 0)
            weight += max(ties - dropped, 0) * tie_weight
            before, total = _exclusive_sum(block_group(THREADS), weight, 1)
            if target < 0:
                target = min(i64(row.uniform * total), total - 1)
            begin, end, target, dropped = _find_crossing(
                weight, before, target, (first, last, target - before, dropped)
            )
        if cuda.threadIdx.x == 0:
            _INT64.write(args.tokens + 8 * row.row, begin)

    return sample
