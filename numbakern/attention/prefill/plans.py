"""Planning the forward kernels: which problems each takes, its tiles, and its launches."""

import math
import statistics
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from numbakern.attention.classify_plans import Tiling, with_lists
from numbakern.attention.launches import Launch, output, with_output
from numbakern.attention.params import (
    BOX_COLUMNS,
    LARGEST_SPLIT_SCORE,
    NO_TMA,
    PARTIAL_EXTRAS,
    ROW_THREADS,
    Output,
    Redo,
    SplitKVArguments,
    as_heads,
    mappable,
    tma_source,
)
from numbakern.attention.problem import KernelTraits, Operands, Problem, Traits
from numbakern.base import dtypes
from numbakern.base.dtypes import FLOAT32, FLOAT64, UINT8, DType
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div, round_up
from numbakern.base.kernel_ref import KernelRef
from numbakern.base.shared_layout import (
    MBARRIER_BYTES,
    Repeated,
    SharedLayout,
    Union,
    aligned,
    padded_pitch,
    pipeline_barriers,
    swizzled_pitch,
)
from numbakern.base.stable_ids import stable_ids
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.staging import readable
from numbakern.call.view import View
from numbakern.compiler.parameters import Arguments
from numbakern.dispatch.kernel import Kernel

if TYPE_CHECKING:
    import numbakern.attention.prefill.bf16x6_mma
    import numbakern.attention.prefill.bf16x6_wgmma
    import numbakern.attention.prefill.dmma
    import numbakern.attention.prefill.mma
    import numbakern.attention.prefill.simt
    import numbakern.attention.prefill.wgmma


class WarpSpecialized:
    """The config of a block with consumer warpgroups, each of which takes 64 queries, and then the producer's."""

    consumers: int

    @property
    def block_m(self) -> int:
        return 64 * self.consumers

    @property
    def threads(self) -> int:
        return 128 * (self.consumers + 1)


# Half types on Hopper


@stable_ids(q_stages="query_stages", q_in_registers="queries_in_registers")
@dataclass(frozen=True)
class WgmmaConfig(WarpSpecialized):
    block_n: int
    consumers: int = 2
    stages: int = 2
    q_stages: int = 1
    q_in_registers: bool = False
    cluster: int = 1
    """The blocks, with neighbouring queries, that multicast K and V to each other. Their tiles must all be alike."""
    dynamic: bool = False
    """Whether blocks draw tiles from an atomic counter. Otherwise the schedule is static."""
    mask_stages: int = 0
    """Each consumer's buffers for the partial tiles of a mask. With none, it reads those from global memory."""

    def mask_swizzle(self, traits: Traits) -> int:
        """The bytes in a row of a box of the mask."""
        return 64 if traits.mask == dtypes.BOOL and self.block_n == 64 else 128

    def layout(self, traits: Traits) -> SharedLayout:
        qk_row, v_row = (2 * round_up(size, BOX_COLUMNS) for size in (traits.head_dim, traits.head_dim_v))
        mask_row = 0 if traits.mask is None else self.block_n * traits.mask.itemsize
        return SharedLayout(
            q=Repeated(self.q_stages, self.block_m * qk_row),
            k=Repeated(self.stages, self.block_n * qk_row),
            v=Repeated(self.stages, self.block_n * v_row),
            # Each warp's `TmaStore`. One would run over into the next packed sequence, so those go without.
            o=Repeated(4 * self.consumers, 0 if traits.packed else 4096),
            mask=Repeated(self.mask_stages * self.consumers, 64 * mask_row),
            q_barriers=pipeline_barriers(_MOST_STAGES),
            k_barriers=pipeline_barriers(_MOST_STAGES),
            v_barriers=pipeline_barriers(_MOST_STAGES),
            mask_barriers=pipeline_barriers(self.mask_stages * self.consumers),
            ragged_barrier=MBARRIER_BYTES,
            drawn=Repeated(2, 4),  # the tile that one producer warp has drawn for all of them
            # Consumers read a tile's entry until they start the next tile, and the loads run up to two tiles ahead.
            work_tiles=aligned(64, Repeated(4, 48)),
        )


_MOST_STAGES = 6
_LEAST_KEYS_TO_SPLIT = 2048
_SAMPLED_TILES = 32

# For the greatest head size that each suits: tiles, and their relative speeds on an H200.
_WGMMA_TILES = {
    64: {
        WgmmaConfig(128, stages=3, q_in_registers=True): 1.0,
        WgmmaConfig(128, stages=3, q_in_registers=True, cluster=2): 1.03,
        WgmmaConfig(128, consumers=3, stages=3, q_stages=2): 1.17,
        WgmmaConfig(128, consumers=3, stages=3, q_stages=2, cluster=2): 1.195,
    },
    128: {WgmmaConfig(128, q_in_registers=True): 1.0},
    192: {WgmmaConfig(96): 1.0},
    256: {WgmmaConfig(64): 1.0},
}
_PRESCALED_TILES = {WgmmaConfig(64): 1.0}
"""Caps, `score_mod`, and masks that are read from global memory need registers of their own."""


class Wgmma(Kernel[Problem, WgmmaConfig]):
    name = "wgmma"
    builder = KernelRef("attention_wgmma", lambda: numbakern.attention.prefill.wgmma.build)

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        return problem.declines_tma(hardware)

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        tiles = problem.batch * problem.heads * ceil_div(problem.typical_queries, 128)
        if 4 * tiles <= hardware.multiprocessors and problem.typical_keys >= _LEAST_KEYS_TO_SPLIT:
            return "it cannot split the keys, and so few queries would leave most of the card idle"
        return None

    def choose(self, problem: Problem, hardware: Hardware) -> WgmmaConfig:
        speeds = self._speeds(problem, hardware)
        return min(speeds, key=lambda config: _scores_computed(problem, hardware, config) / speeds[config])

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterable[WgmmaConfig]:
        return list(self._speeds(problem, hardware))

    def _speeds(self, problem: Problem, hardware: Hardware) -> dict[WgmmaConfig, float]:
        traits, speeds = problem.traits, {}
        for tile, speed in _wgmma_tiles(problem, hardware).items():
            if tile.consumers > 2 and (traits.packed or traits.paged or traits.masked or traits.fp8 is not None):
                continue  # the producer warp would be short of registers
            if tile.cluster > (hardware.max_cluster if traits.fp8 is None else 1):
                continue
            several_waves = problem.schedule(hardware, tile.block_m, 1).tiles > hardware.multiprocessors
            if tile.cluster == 1 or (several_waves and not (problem.uneven or traits.windowed)):
                # With one block of keys at most, tiles take too alike a time to repay the launch that clears a counter.
                dynamic = problem.uneven and several_waves and problem.seqlen_k > tile.block_n
                speeds[replace(tile, dynamic=dynamic)] = speed
        return speeds

    def launch(self, program: Program, problem: Problem, config: WgmmaConfig, operands: Operands) -> None:
        with_output(program, problem, operands, self.prepare(program, problem, config, operands))

    def prepare(
        self, program: Program, problem: Problem, config: WgmmaConfig, operands: Operands, decode_rows: int = 0
    ) -> Launch:
        """Record all that must come before the kernel, and return the function that records the kernel."""
        traits, dtype = problem.traits, problem.traits.dtype
        page_rows = problem.page_rows(config.block_n) if traits.fp8 is None else 0
        kernel = KernelTraits(traits, replace(config, dynamic=False), page_rows=page_rows, decode_rows=decode_rows)
        staged, box_rows = readable if gathers(kernel) else mappable, page_rows or config.block_n // config.cluster
        q, mask = mappable(program, operands.q, dtype), NO_TMA
        k, v = (staged(program, view, traits.kv_dtype) for view in (operands.k, operands.v))
        inputs = problem.inputs(program, operands, q, k, v)
        if operands.mask and config.mask_stages:
            rows = 64 if operands.mask.distinct().shape[2] > 1 else 1
            mask = tma_source(operands.mask, rows, swizzle=config.mask_swizzle(traits))
        schedule = problem.schedule(program.hardware, config.block_m * config.cluster, 1)
        seqlens, tiling = problem.seqlen_info(program, operands), Tiling(config.block_m, config.block_n)
        counter = program.scratch((1,), dtypes.INT32) if config.dynamic else None
        seqlens = with_lists(program, problem, operands, seqlens, tiling, counter.address if counter else 0)
        if counter and not traits.masked:
            copies.fill(program, counter)

        def launch(o: View, out: Output) -> None:
            program.launch(
                self.builder,
                kernel,
                Arguments(
                    q=tma_source(q, config.block_m),
                    k=NO_TMA if gathers(kernel) else tma_source(k, box_rows),
                    v=NO_TMA if gathers(kernel) else tma_source(v, box_rows),
                    mask_source=mask,
                    o_map=o.tensor_map((1, 1, 16, BOX_COLUMNS)),
                    out=out,
                    params=operands.score_params(),
                    seqlens=seqlens,
                    schedule=schedule,
                    inputs=inputs,
                    tile_counter=counter.address if counter else 0,
                    faults=problem.faults(program),
                ),
                grid=config.cluster * min(schedule.tiles, program.hardware.multiprocessors // config.cluster),
                cluster=config.cluster,
                block=config.threads,
                shared=config.layout(traits).nbytes,
            )

        return launch


def gathers(kernel: KernelTraits[WgmmaConfig]) -> bool:
    """Whether K and V are loaded by `cp.async`, as TMA can neither widen fp8 nor load small pages."""
    return kernel.traits.fp8 is not None or (kernel.traits.paged and not kernel.page_rows)


def _wgmma_tiles(problem: Problem, hardware: Hardware) -> dict[WgmmaConfig, float]:
    traits = problem.traits
    tiles = next(tiles for size, tiles in _WGMMA_TILES.items() if traits.largest_head <= size)
    if problem.mask_mappable:
        first = next(iter(tiles))
        wide = first.block_n == 128 and not traits.capped and traits.score_mod is None
        for tile in (*[first] * wide, *_PRESCALED_TILES):
            for staged in (replace(tile, mask_stages=count) for count in (2, 1)):
                if staged.layout(traits).nbytes <= hardware.shared_per_block:
                    return {staged: 1.0}
    return _PRESCALED_TILES if traits.prescaled or traits.masked else tiles


def _scores_computed(problem: Problem, hardware: Hardware, config: WgmmaConfig) -> float:
    """The scores of the busiest multiprocessor, masked ones too. Storing a tile counts as half a block of keys."""
    queries, keys, block_m = problem.typical_queries, problem.typical_keys, config.block_m
    tiles = config.cluster * ceil_div(queries, block_m * config.cluster)
    waves = problem.batch * problem.heads * tiles / hardware.multiprocessors
    ends = range(block_m, queries + block_m, block_m * ceil_div(tiles, _SAMPLED_TILES))
    most = min(keys, problem.window_left + block_m + problem.window_right)
    visible = [min(max(keys - queries + end + problem.window_right, 1), most) for end in ends]
    n_blocks = statistics.fmean(ceil_div(count, config.block_n) for count in visible) + 0.5
    return (waves if config.dynamic else math.ceil(waves)) * block_m * n_blocks * config.block_n


# The kernels with pack-GQA tiles and split-KV


@stable_ids(warps_m="row_warps", warps_n="key_warps")
@dataclass(frozen=True)
class MmaConfig:
    warps_m: int
    """The warps that each take `warp_rows` rows."""
    warps_n: int
    """The warps that each take a part of every block of keys, for the same rows."""
    block_n: int
    stages: int
    splits: int = 1
    cluster: int = 1
    """The blocks that split a tile's keys and combine their results in the same launch. `splits` is then 1."""
    warp_rows: int = 16
    """With 32, each read of K and V from shared memory serves twice the MMAs. `warps_n` and `cluster` are then 1."""

    @property
    def block_m(self) -> int:
        return self.warp_rows * self.warps_m

    @property
    def threads(self) -> int:
        return 32 * self.warps_m * self.warps_n

    def layout(self, traits: Traits) -> SharedLayout:
        qk_row, v_row = swizzled_pitch(traits.head_dim, 2), swizzled_pitch(traits.head_dim_v, 2)
        stage = Repeated(self.stages, k=self.block_n * qk_row, v=self.block_n * v_row)
        mainloop = SharedLayout(q=self.block_m * qk_row, stage=stage)
        exchange = exchange_bytes(traits, self.block_m, self.warps_n)
        if self.cluster > 1:
            exchange = self.warps_n * self.block_m * (traits.head_dim_v + PARTIAL_EXTRAS) * 4
        return Union(mainloop=mainloop, exchange=exchange)


def exchange_bytes(traits: Traits, rows: int, warps_n: int) -> int:
    """The shared memory of `softmax.WarpCombine`."""
    return (warps_n - 1) * rows * (traits.head_dim_v + 8) * 4


@stable_ids(row_groups="teams", thread_rows="own_rows")
@dataclass(frozen=True)
class SimtConfig:
    row_groups: int
    """The groups of `ROW_THREADS` threads, each of which takes `thread_rows` rows."""
    thread_rows: int
    block_n: int
    splits: int = 1

    @property
    def block_m(self) -> int:
        return self.row_groups * self.thread_rows

    @property
    def threads(self) -> int:
        return ROW_THREADS * self.row_groups

    def layout(self, traits: Traits) -> SharedLayout:
        size, chunk = traits.dtype.itemsize, traits.chunk_columns
        return SharedLayout(
            q=self.block_m * padded_pitch(round_up(traits.head_dim, chunk), size),
            p=self.block_m * padded_pitch(self.block_n, traits.accumulator.itemsize),
            kv=Repeated(2, self.block_n * padded_pitch(chunk, size)),
        )


Config = TypeVar("Config", bound=Any)
"""It has `block_m`, `threads`, `splits` and `layout`."""

_LEAST_KEYS_IN_SPLIT = 256
_MOST_WAVES = 4
_LEAST_WAVE = 0.75
"""The time of a wave that is nearly empty, as a fraction of a full one's."""
_STRAGGLING = 0.1
"""The waves that are lost to the longest sequence, where lengths differ."""
_ACC_BYTES = 256
"""The most registers, in bytes, that a thread of the SIMT kernel gives to `acc_o`."""


class SplitKV(Kernel[Problem, Config], Generic[Config]):
    """A kernel with pack-GQA tiles, in which a block takes one split of a tile's keys."""

    builder: ClassVar[KernelRef[Any]]

    @abstractmethod
    def tiles(self, problem: Problem) -> Iterator[Config]:
        """The best tile first, and then smaller ones for cards with less shared memory."""

    def registers(self, tile: Config) -> int:
        """About what a thread takes."""
        return 168

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[Config]:
        for tile in self.tiles(problem):
            shared = tile.layout(problem.traits).nbytes
            if shared <= hardware.shared_per_block:
                blocks_per_sm = max(hardware.blocks_per_sm(tile.threads, shared, self.registers(tile)), 1)
                yield replace(tile, splits=_splits(problem, tile.block_m, blocks_per_sm * hardware.multiprocessors))

    def launch(self, program: Program, problem: Problem, config: Config, operands: Operands) -> None:
        inputs, params = problem.inputs(program, operands), operands.score_params()
        tiling = Tiling(config.block_m, config.block_n, heads=problem.group, pack_gqa=problem.group)
        seqlens = with_lists(program, problem, operands, problem.seqlen_info(program, operands), tiling)
        schedule, faults = problem.schedule(program.hardware, config.block_m, problem.group), problem.faults(program)

        def launch(_: View, out: Output) -> None:
            final = out if config.splits == 1 else output(operands.o, inputs.head_dim_v, 1, 0, operands)
            args = SplitKVArguments(
                inputs=inputs, out=out, params=params, seqlens=seqlens, schedule=schedule, faults=faults, final=final
            )
            self.launch_splits(program, problem, config, operands, args)

        with_output(program, problem, operands, launch, config.splits)

    def launch_splits(
        self, program: Program, problem: Problem, config: Config, operands: Operands, args: SplitKVArguments
    ) -> None:
        """Record all that comes before the combine."""
        _launch_tiles(program, self.builder, problem, config, args)


def _launch_tiles(
    program: Program, builder: KernelRef[Any], problem: Problem, config: Any, args: SplitKVArguments, **rest: Redo
) -> None:
    cluster = config.cluster if isinstance(config, MmaConfig) else 1
    program.launch(
        builder,
        KernelTraits(problem.traits, replace(config, splits=1), split_kv=config.splits > 1),
        Arguments(args=args, **rest),
        grid=args.schedule.tiles * config.splits * cluster,
        cluster=cluster,
        block=config.threads,
        shared=config.layout(problem.traits).nbytes,
    )


def _splits(problem: Problem, block_m: int, wave: int) -> int:
    """The splits that keep a `wave` of blocks busy, without a last wave that is nearly empty."""
    tiles = problem.batch * problem.kv_heads * ceil_div(problem.typical_queries * problem.group, block_m)
    most = max(min(problem.typical_keys // _LEAST_KEYS_IN_SPLIT, ceil_div(_MOST_WAVES * wave, tiles)), 1)

    def cost(splits: int) -> float:
        """The time, in keys. Each block pays to start and to finish, and the combine costs a launch."""
        full, rest = divmod(tiles * splits, wave)
        last = _LEAST_WAVE + (1 - _LEAST_WAVE) * rest / wave if rest else 0
        waves = full + last + _STRAGGLING * (problem.ragged and problem.batch > 1)
        return waves * (problem.typical_keys / splits + _LEAST_KEYS_IN_SPLIT / 2) + _LEAST_KEYS_IN_SPLIT * (splits > 1)

    return min(range(1, most + 1), key=cost)


def fills_multiprocessor(tile: Any, traits: Traits, hardware: Hardware) -> bool:
    """Whether shared memory has room for enough warps of an `mma.sync` tile to keep the tensor cores busy.

    Fast ones need two warps each, so that one multiplies while the other is in its softmax.
    """
    warps = 8 if hardware.rates.half >= 1024 else 4
    return bool(hardware.blocks_per_sm(tile.threads, tile.layout(traits).nbytes) * tile.threads >= 32 * warps)


class Mma(SplitKV[MmaConfig]):
    name = "mma"
    builder = KernelRef("attention_mma", lambda: numbakern.attention.prefill.mma.build)

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        return problem.declines_tensor_cores(hardware)

    def registers(self, tile: MmaConfig) -> int:
        return 255 if tile.warp_rows > 16 else super().registers(tile)

    def choose(self, problem: Problem, hardware: Hardware) -> MmaConfig:
        configs = self.candidates(problem, hardware)
        return max(configs, key=lambda tile: tile.block_n > 16 and fills_multiprocessor(tile, problem.traits, hardware))

    def tiles(self, problem: Problem) -> Iterator[MmaConfig]:
        traits = problem.traits
        plain = not (traits.masked or traits.prescaled or traits.paged or traits.fp8)  # the others need more registers
        if plain and traits.largest_head <= 128 and problem.typical_queries * problem.group > 64:
            yield from (MmaConfig(warps, 1, 64, 1, warp_rows=32) for warps in (4, 8))
        if traits.head_dim_v <= 128:
            yield MmaConfig(4, 1, 64, 2)
            yield MmaConfig(8, 1, 64, 2)
        yield MmaConfig(4, 1, 32, 2)
        yield MmaConfig(2, 1, 16, 2)


class Tiled(SplitKV[SimtConfig]):
    name = "tiled"
    builder = KernelRef("attention_tiled", lambda: numbakern.attention.prefill.simt.build)

    def tiles(self, problem: Problem) -> Iterator[SimtConfig]:
        traits, rows = problem.traits, problem.typical_queries * problem.group
        row_bytes = traits.head_dim_v // ROW_THREADS * traits.accumulator.itemsize
        for row_groups, thread_rows in ((16, 4), (16, 2), (8, 2)):
            if thread_rows * row_bytes <= _ACC_BYTES and rows > row_groups * thread_rows // 2:
                yield SimtConfig(row_groups, thread_rows, 64)
        for block_n in (64, 32, 16):
            yield SimtConfig(8, 1, block_n)


# float32 and float64 on tensor cores

ROW_COLUMNS = 32
"""The threads that load a row take this many columns at once."""
_LARGEST_HEAD = 128
_LEAST_ROWS, _LEAST_KEYS, _LEAST_FLOAT64_ROWS = 64, 96, 33
_KEYS_FOR_LONG_BLOCKS = 512
_SPEEDS = {2: 1.0, 3: 1.15}
"""For each count of consumers, the relative speed on an H200."""

_REDO = KernelRef("attention_tiled_redo", lambda: numbakern.attention.prefill.simt.build_redo)


@dataclass(frozen=True)
class WarpsConfig:
    """Each warp takes 16 rows."""

    warps: int
    block_n: int
    splits: int = 1

    @property
    def block_m(self) -> int:
        return 16 * self.warps

    @property
    def threads(self) -> int:
        return 32 * self.warps


def _declines_dtype(problem: Problem, hardware: Hardware, dtype: DType) -> str | None:
    if hardware.capability < (8, 0):
        return "it needs compute capability 8.0"
    if problem.traits.dtype != dtype:
        return f"it takes {dtype}"
    if problem.traits.fp8 is not None:
        return "it takes no cache of fp8"
    return f"it takes head sizes up to {_LARGEST_HEAD}" if problem.traits.largest_head > _LARGEST_HEAD else None


@dataclass(frozen=True)
class Bf16x6WgmmaConfig(WarpSpecialized):
    block_n: int
    planes: int = 3
    consumers: int = 2
    stages: int = 1
    q_planes_in_registers: int = 1
    """The planes of Q that are read from shared memory once for each block of keys, and not once for each product."""
    splits: int = 1

    def layout(self, traits: Traits) -> SharedLayout:
        sizes = traits.head_dim, traits.head_dim_v
        qk_row, v_row = (2 * self.planes * round_up(size, BOX_COLUMNS) for size in sizes)
        return SharedLayout(
            q=Repeated(self.consumers, 64 * qk_row),
            k=Repeated(self.stages, self.block_n * qk_row),
            v=Repeated(self.stages, self.block_n * v_row),
            k_barriers=pipeline_barriers(self.stages),
            v_barriers=pipeline_barriers(self.stages),
        )


@dataclass(frozen=True)
class Bf16x6MmaConfig(WarpsConfig):
    planes: int = 3

    def layout(self, traits: Traits) -> SharedLayout:
        sizes = traits.head_dim, traits.head_dim_v
        qk_row, v_row = (self.planes * padded_pitch(round_up(size, ROW_COLUMNS), 2) for size in sizes)
        return SharedLayout(q=self.block_m * qk_row, k=self.block_n * qk_row, v=self.block_n * v_row)


def _block_n(problem: Problem) -> int:
    """Tensor cores truncate, so a sum of 64 keys in them has as much error as a plain loop's of about 200."""
    keys = min(problem.typical_keys, problem.window_left + problem.window_right + 1)
    return 64 if keys >= _KEYS_FOR_LONG_BLOCKS or problem.planes < 3 else 32


class Bf16x6(SplitKV[Config]):
    """The kernel flags the rows that it cannot vouch for, and a launch of the plain one then redoes their tiles."""

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        if not hardware.splits_float32:
            return "this card's tensor cores are too slow for six products to pay"
        if problem.typical_queries * problem.group < _LEAST_ROWS or problem.typical_keys < _LEAST_KEYS:
            return "so few queries or keys would leave most of a tile empty"
        return None

    def launch_splits(
        self, program: Program, problem: Problem, config: Config, operands: Operands, args: SplitKVArguments
    ) -> None:
        flags = program.scratch((*operands.o.shape[:3], config.splits), UINT8)
        redo = Redo(flags=as_heads(flags), largest_score=LARGEST_SPLIT_SCORE if operands.statistics else math.inf)
        plain = replace(Tiled().choose(problem, program.hardware), splits=config.splits)
        _launch_tiles(program, self.builder, problem, config, args, redo=redo)
        args = args._replace(schedule=problem.schedule(program.hardware, plain.block_m, problem.group))
        _launch_tiles(program, _REDO, problem, plain, args, redo=redo)


class Bf16x6Wgmma(Bf16x6[Bf16x6WgmmaConfig]):
    name = "bf16x6_wgmma"
    builder = KernelRef("attention_bf16x6_wgmma", lambda: numbakern.attention.prefill.bf16x6_wgmma.build)

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        return _declines_dtype(problem, hardware, FLOAT32) if hardware.hopper else "it needs compute capability 9.0"

    def tiles(self, problem: Problem) -> Iterator[Bf16x6WgmmaConfig]:
        traits, block_n = problem.traits, _block_n(problem)
        small = traits.largest_head <= BOX_COLUMNS
        stages = 2 if small or block_n * problem.planes <= 128 else 1
        tile = Bf16x6WgmmaConfig(block_n, problem.planes, stages=stages, q_planes_in_registers=64 // block_n)
        yield tile
        needs_registers = traits.packed or traits.paged or traits.capped or traits.score_mod
        if small and block_n == 64 and not (needs_registers or traits.mask is not None):
            yield replace(tile, consumers=3)

    def choose(self, problem: Problem, hardware: Hardware) -> Bf16x6WgmmaConfig:
        def time(config: Bf16x6WgmmaConfig) -> float:
            blocks = problem.schedule(hardware, config.block_m, problem.group).tiles * config.splits
            waves = ceil_div(blocks, hardware.multiprocessors)
            return waves * config.block_m / config.splits / _SPEEDS[config.consumers]

        return min(self.candidates(problem, hardware), key=time)


class Bf16x6Mma(Bf16x6[Bf16x6MmaConfig]):
    name = "bf16x6_mma"
    builder = KernelRef("attention_bf16x6_mma", lambda: numbakern.attention.prefill.bf16x6_mma.build)

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        return _declines_dtype(problem, hardware, FLOAT32)

    def tiles(self, problem: Problem) -> Iterator[Bf16x6MmaConfig]:
        yield Bf16x6MmaConfig(8, _block_n(problem) if problem.traits.largest_head <= 64 else 32, planes=problem.planes)
        yield Bf16x6MmaConfig(4, 16, planes=problem.planes)


@dataclass(frozen=True)
class DmmaConfig(WarpsConfig):
    def layout(self, traits: Traits) -> SharedLayout:
        qk_row, v_row = (padded_pitch(size, FLOAT64.itemsize) for size in (traits.head_dim, traits.head_dim_v))
        return SharedLayout(q=self.block_m * qk_row, k=self.block_n * qk_row, v=self.block_n * v_row)


class Dmma(SplitKV[DmmaConfig]):
    name = "dmma"
    builder = KernelRef("attention_dmma", lambda: numbakern.attention.prefill.dmma.build)

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        return _declines_dtype(problem, hardware, FLOAT64)

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        if not hardware.float64_tensor_cores:
            return "this card's tensor cores are no faster in float64 than its ordinary cores"
        if problem.typical_queries * problem.group < _LEAST_FLOAT64_ROWS:
            return "so few queries would leave most of a tile empty"
        return None

    def tiles(self, problem: Problem) -> Iterator[DmmaConfig]:
        if problem.traits.head_dim_v <= 64 and not problem.traits.capped and problem.traits.mask is None:
            yield DmmaConfig(8, 64)
        yield from (DmmaConfig(8, 32), DmmaConfig(4, 32), DmmaConfig(2, 16))
