"""The kernels' configs, traits, shared-memory layouts and parameter structs. Nothing here imports Numba."""

from dataclasses import dataclass
from typing import NamedTuple

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.hardware import H100, KIB
from numbakern.base.integers import round_up
from numbakern.base.shared_layout import Repeated, SharedLayout, Union, pipeline_barriers
from numbakern.base.stable_ids import stable_ids
from numbakern.compiler.parameters import F32, I32, Address, TensorMap
from numbakern.gemm.grouped.params import ENTRY_BYTES, Grouping
from numbakern.gemm.params import EpilogueConfig
from numbakern.quantization.formats import Format
from numbakern.quantization.params import CodeTraits

TILE_K = 128
THREAD_K = 32
"""The neighbouring elements of one weight row that a thread has in a K tile. A quad covers the tile."""
QUAD_K_TILES = 4
"""The four lanes of a quad share their weight rows, so each fetches the scales of one of four K tiles for all."""
VEC_SIZE = 8
"""The neighbouring elements that a thread decodes at once, where no tensor core takes them."""
LEAST_NORMAL = 2.0**-14
"""It is float16's least normal number."""


def may_underflow(format: Format) -> bool:
    """Whether float16 can lose more of a small value than of others. It holds small multiples of a float16 exactly."""
    return format.scale != dtypes.FLOAT16 and not format.block_scales


def swizzle_bytes(row_bytes: int) -> int:
    """The width in which TMA loads codes, and swizzles them."""
    return min(row_bytes, 128)


@dataclass(frozen=True)
class DequantTraits:
    """What a `dequant.Dequantizer` is compiled for."""

    dtype: DType
    codes: CodeTraits
    scale_acc: bool
    """Whether scales are applied to the accumulator, and not to each element."""
    redo: CodeTraits | None = None
    """Where `dequant.Float32Redo` is needed, it reads the weight by these."""

    @property
    def bits(self) -> int:
        return self.codes.format.bits

    @property
    def in_pairs(self) -> bool:
        """Whether codes become halves two at a time, with no float32 between. A word's codes must share a scale."""
        format = self.codes.format
        whole_words = self.codes.scale_vec_size * format.low_bits >= 32
        return format.bits > 1 and whole_words and format.code not in (dtypes.FP8_E4M3, dtypes.FP8_E5M2)

    @property
    def pair_distance(self) -> int:
        """How far apart the two elements that share a register are."""
        format = self.codes.format
        if format.high_bits:
            return 4
        return 16 // format.bits if self.in_pairs and format.bits < 8 and not format.codebook else 1


# permute.py

PERMUTE_THREADS = 128


@dataclass(frozen=True)
class PermuteTraits:
    x_dtype: DType
    dtype: DType
    pair_distance: int
    grouping: Grouping | None


class Semaphores(NamedTuple):
    """Stream-K's semaphores, one for each Stream-K block. The permutation clears them, which saves a launch."""

    address: Address = 0
    blocks: I32 = 0


class WeightPrefetch(NamedTuple):
    """The boxes of codes that the GEMM will load first. The memory would otherwise stand idle until it begins."""

    codes: TensorMap
    tiles_n: I32 = 0
    block_n: I32 = 0
    first_byte: I32 = 0


# dense_copy.py

COPY_THREADS = 128
COPY_SMEM = SharedLayout(votes=4 * COPY_THREADS // 32)


# dequant_gemv.py

GEMV_WARP_N, GEMV_WARPS = 4, 4


@stable_ids(block_m="rows")
@dataclass(frozen=True)
class GemvConfig:
    block_m: int


@dataclass(frozen=True)
class GemvTraits:
    config: GemvConfig
    dtype: DType
    codes: CodeTraits
    epilogue: EpilogueConfig
    grouping: Grouping | None


# dequant_mma.py

MMA_WARP_N, MMA_STAGES = 32, 3
MMA_PARTIALS_PITCH = MMA_WARP_N + 4


@stable_ids(block_m="rows", warps_n="row_warps", warps_k="k_warps")
@dataclass(frozen=True)
class MmaConfig:
    block_m: int
    """A block takes 8, 16, 32 or 64 rows of `x`."""
    warps_n: int = 1
    """These warps take different rows of the weight, and share their stages of `x`."""
    warps_k: int = 1
    """These warps take slices of K for the same rows."""

    @property
    def max_warps(self) -> int:
        """The warps that a multiprocessor has the registers for."""
        return {8: 16, 16: 12, 32: 8, 64: 8}[self.block_m]

    @property
    def smem(self) -> SharedLayout:
        partials = self.warps_k * self.warps_n * self.block_m * MMA_PARTIALS_PITCH * 4
        return Union(x=Repeated(self.warps_k * MMA_STAGES, self.block_m * TILE_K * 2), partials=partials)


@dataclass(frozen=True)
class MmaTraits:
    config: MmaConfig
    dequant: DequantTraits
    epilogue: EpilogueConfig
    grouping: Grouping | None


# small_m.py

X_BOX_COLUMNS = 64
"""Halves of `x` are folded into rows of so many, which lets lanes read their elements from different banks."""
LIMB_TILE_BYTES = 4 * TILE_K + 64
"""One K tile of one row of `x`, as int8 limbs, takes so much shared memory."""
LIMB_WARP_K = 32 * THREAD_K
"""A warp splits so many elements of `x` into limbs at once."""
SMALL_M_MAX_STAGES = 16


@stable_ids(warp_tiles="tiles", warps_n="warps", k_slices="teams", stage_k_tiles="steps", block_m="rows")
@dataclass(frozen=True)
class SmallMConfig:
    warp_tiles: int
    """Each consumer warp takes so many tiles of 16 rows of the weight."""
    warps_n: int
    """Each slice of K has so many consumer warps, and one producer warp."""
    k_slices: int
    stage_k_tiles: int
    stages: int
    """Each slice of K has an equal part of the stages to itself."""
    block_m: int = 8

    @property
    def block_n(self) -> int:
        return 16 * self.warp_tiles * self.warps_n

    @property
    def threads(self) -> int:
        return 32 * (self.warps_n + 1) * self.k_slices

    @property
    def partials_pitch(self) -> int:
        return self.block_n + 4

    def row_bytes(self, bits: int) -> int:
        """The bytes of one row of the weight in a stage."""
        return self.stage_k_tiles * TILE_K * bits // 8

    def smem(self, format: Format, x_bytes: int, limb_bytes: int = 0) -> SharedLayout:
        """`x` is either in the stages, or at the end as limbs, whose size the kernel need not be compiled for."""
        low, high = (round_up(self.block_n * self.row_bytes(bits), KIB) for bits in (format.low_bits, format.high_bits))
        stages = Repeated(self.stages, codes=low, high_codes=high, x=x_bytes)
        return SharedLayout(
            reused=Union(stage=stages, partials=self.k_slices * self.block_m * self.partials_pitch * 4),
            barriers=pipeline_barriers(SMALL_M_MAX_STAGES),
            squares=8 * 30,
            norm_factor=16,
            limbs=limb_bytes,
        )


@dataclass(frozen=True)
class SmallMTraits:
    config: SmallMConfig
    dequant: DequantTraits
    blockwise: bool
    """Whether a row's scale changes along K."""
    x_stage_bytes: int
    epilogue: EpilogueConfig
    tile_scales: CodeTraits | None = None
    """If a lane can fetch all the scales of a K tile at once, it reads them by these."""
    norm: DType | None = None
    """If `x` goes through an RMS norm first, the dtype of that norm's weight."""

    @property
    def smem(self) -> SharedLayout:
        return self.config.smem(self.dequant.codes.format, self.x_stage_bytes)


class NormParams(NamedTuple):
    weight: Address = 0
    eps: F32 = 0.0


class SmallMParams(NamedTuple):
    codes: TensorMap
    high_codes: TensorMap
    rows_per_block: I32
    """A block takes so many rows of the weight, at most `block_n`, so that the blocks fill whole waves."""
    k_tiles_per_slice: I32
    transaction_bytes: I32
    """TMA loads so much into each stage."""


# dequant_wgmma.py

TILE_N = 64
"""The rows of the weight in one wgmma."""

BLOCK_TILES = 64
"""A block of a grouped launch takes up to so many output tiles."""

_WGMMA_MAX_STAGES = 8
_SMEM_SPARING_L1 = 195 * KIB
"""With more shared memory, L1 shrinks from 60 KiB to 28, which is too little for a line of scales for each row."""


@stable_ids(block_m="rows", consumer_tiles="tiles", register_buffers="sides", stage_k_tiles="steps")
@dataclass(frozen=True)
class WgmmaConfig:
    block_m: int
    """A block takes 8 or 16 rows of `x`, or a multiple of 32 up to 256."""
    consumers: int = 2
    consumer_tiles: int = 2
    """Each consumer warpgroup takes so many tiles of `TILE_N` rows of the weight."""
    register_buffers: int = 2
    """With two sets of A fragments, a consumer dequantizes into one while the other is multiplied."""
    stage_k_tiles: int = 2
    splits: int = 1
    permutes: bool = True
    """Whether `x` is permuted first. Otherwise the codes are, by `Dequantizer.dequantize_in_order`."""

    @property
    def block_n(self) -> int:
        return self.consumers * self.consumer_tiles * TILE_N

    @property
    def threads(self) -> int:
        return 128 * (self.consumers + 1)

    def consumer_registers(self, producer_registers: int) -> int:
        each = 512 // (self.consumers + 1) & -8
        return min((each * (self.consumers + 1) - producer_registers) // self.consumers & -8, 240)

    def row_bytes(self, bits: int) -> int:
        """The bytes of one row of the weight in a stage."""
        return self.stage_k_tiles * TILE_K * bits // 8

    def smem(self, bits: int, grouped: bool = False) -> SharedLayout:
        """The layout of the kernel that dequantizes. `RawTraits.smem` is that of the other."""
        codes, x = self.block_n * self.row_bytes(bits), self.block_m * self.stage_k_tiles * TILE_K * 2
        barriers, tiles = pipeline_barriers(_WGMMA_MAX_STAGES), BLOCK_TILES * ENTRY_BYTES * grouped
        few, most = ((room - barriers - tiles) // (codes + x) for room in (_SMEM_SPARING_L1, H100.shared_per_block))
        stages = min(few if few >= 3 else most, _WGMMA_MAX_STAGES)
        return SharedLayout(stage=Repeated(stages, codes=codes, x=x), barriers=barriers, tiles=tiles)

    def stages(self, bits: int, grouped: bool = False) -> int:
        return self.smem(bits, grouped)["stage"].copies or 0

    def fixup_stages(self, bits: int) -> int:
        """The stages that a tile's Stream-K partials fill. Each has an equal number of every thread's vectors."""
        vectors, room = self.consumer_tiles * self.block_m // 8, self.smem(bits)["stage"].nbytes
        nbytes = 4 * self.block_n * self.block_m
        return next(count for count in range(1, vectors + 1) if vectors % count == 0 and nbytes <= count * room)


@dataclass(frozen=True)
class WgmmaTraits:
    config: WgmmaConfig
    dequant: DequantTraits
    blockwise: bool
    """Whether a row's scale changes along K."""
    evict_first: bool
    """Whether one block has all the rows of `x`, so that no other reads the same codes."""
    epilogue: EpilogueConfig
    grouping: Grouping | None = None
    tile_scales: CodeTraits | None = None
    """As in `SmallMTraits`."""


class StreamKParams(NamedTuple):
    """The output tiles of a launch, and the part of their K that Stream-K blocks take. See stream_k.py."""

    tiles: I32 = 0
    """Those of the last wave."""
    full_waves: I32 = 0
    """Before that wave, each block multiplies so many whole tiles."""
    tiles_m: I32 = 0
    tiles_n: I32 = 0
    k_tiles: I32 = 0
    k_tiles_per_split: I32 = 0
    sk_blocks: I32 = 0
    tiles_per_sk_block: I32 = 0
    sk_k_tiles: I32 = 0
    partials: Address = 0
    semaphores: Address = 0
    """Each counts the warps of a Stream-K block that have finished. They start at 0."""


# raw_wgmma.py

RAW_BLOCK_K = QUAD_K_TILES * TILE_K
RAW_TOP_EXPONENT = {dtypes.FLOAT16: 14, dtypes.BFLOAT16: 126}
"""The exponent that is given to the largest `x` in a stage's row."""
RAW_GAIN = {dtypes.FLOAT16: 2 ** (24 - 14), dtypes.BFLOAT16: 2 ** (133 - 126)}
"""This factor undoes that exponent, and the least subnormal's."""

_RAW_MAX_STAGES = 4
_RAW_BARRIER_BYTES = 512


@dataclass(frozen=True)
class RawX:
    """One stage of `x`: `block_m` by `RAW_BLOCK_K` halves, then each row's scale, then each group's row sums."""

    dtype: DType
    block_m: int
    bits: int
    groups: int
    """A K tile has so many groups."""

    @property
    def nbytes(self) -> int:
        return self.block_m * (2 * RAW_BLOCK_K + 4 * (1 + QUAD_K_TILES * self.groups))


@dataclass(frozen=True)
class RawTraits:
    config: WgmmaConfig
    x: RawX
    codes: CodeTraits
    """A vector is the one, two or four groups, or the K tile, whose scales a lane fetches at once."""
    blockwise: bool
    """Whether a row's scale changes along K."""
    epilogue: EpilogueConfig
    redo: CodeTraits | None

    @property
    def table_bytes(self) -> int:
        """The size of a warp's table of scales. The padding puts the parts of a quad's lanes in different banks."""
        return 4 * (128 * self.codes.vec_size // self.codes.scale_vec_size + 32)

    @property
    def smem(self) -> SharedLayout:
        """Each consumer has its own stages of codes. `x` has one more if it fits, since it is released later."""
        consumers, codes = self.config.consumers, TILE_N * self.config.row_bytes(self.x.bits)
        x, tables = round_up(self.x.nbytes, KIB), Repeated(4 * consumers, self.table_bytes)
        room = H100.shared_per_block - tables.nbytes - _RAW_BARRIER_BYTES
        stages = min(room // (consumers * codes + x), _RAW_MAX_STAGES)
        return SharedLayout(
            codes=Repeated(stages * consumers, codes),
            x=Repeated(min((room - stages * consumers * codes) // x, stages + 1), x),
            scale_table=tables,
            codes_barriers=pipeline_barriers(stages * consumers),
            x_barriers=_RAW_BARRIER_BYTES - pipeline_barriers(stages * consumers),
        )
