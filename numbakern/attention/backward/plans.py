"""Planning the backward kernels that work in sweeps: on `mma.sync`, on ordinary cores, and for float32."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from numbakern.attention.backward.launches import (
    BackwardOperands,
    BackwardProblem,
    preprocess,
    redo_overflows,
    with_gradients,
)
from numbakern.attention.backward.params import (
    PLANES,
    STORE_BYTES,
    SWEEP_BLOCK_M,
    Gradient,
    ProcessConfig,
    Side,
    Sides,
    SweepArguments,
)
from numbakern.attention.classify_plans import Tiling, with_lists
from numbakern.attention.params import (
    ROW_THREADS,
    as_heads,
)
from numbakern.attention.prefill.plans import Bf16x6Mma, fills_multiprocessor
from numbakern.attention.problem import KernelTraits, Traits
from numbakern.base import dtypes
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div, round_up
from numbakern.base.kernel_ref import KernelRef
from numbakern.base.shared_layout import (
    Repeated,
    SharedLayout,
    Union,
    padded_pitch,
    swizzled_pitch,
)
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.staging import readable
from numbakern.call.view import tensor_of
from numbakern.compiler.parameters import Arguments
from numbakern.dispatch.kernel import Kernel

if TYPE_CHECKING:
    import numbakern.attention.backward.bf16x6
    import numbakern.attention.backward.mma
    import numbakern.attention.backward.simt


@dataclass(frozen=True)
class MmaSweep:
    wanted: str
    """Whose gradients it finds: `"q"`, `"kv"`, or for large heads `"k"` and `"v"` apart."""
    warps: int
    columns: int
    """The streamed rows of one iteration, which are the columns of s."""
    warp_rows: int = field(default=16, kw_only=True)
    """The resident rows of each warp: 16 or 32."""

    @property
    def rows(self) -> int:
        return self.warp_rows * self.warps

    @property
    def threads(self) -> int:
        return 32 * self.warps

    def head_splits(self, traits: Traits) -> int:
        return 1

    def layout(self, traits: Traits) -> SharedLayout:
        qk, dov, columns = swizzled_pitch(traits.head_dim, 2), swizzled_pitch(traits.head_dim_v, 2), self.columns
        resident = {"resident_qk": self.rows * qk, "resident_dov": self.rows * dov}
        buffers = Repeated(1 if self.wanted == "q" else 2, columns * qk)
        mainloop = SharedLayout(
            **resident, streamed_qk=buffers, streamed_dov=columns * dov, statistics=4 * PLANES * columns
        )
        return Union(mainloop=mainloop, store=Repeated(self.warps, STORE_BYTES))


@dataclass(frozen=True)
class SimtSweep:
    wanted: str
    """Whose gradients it finds: `"q"` or `"kv"`."""
    rows: int
    """The resident rows, and also the streamed rows of one iteration."""
    chunks: int
    """The chunks of each gradient's columns that one block finds. A wider head is split among several blocks."""

    @property
    def threads(self) -> int:
        return ROW_THREADS * ROW_THREADS

    @property
    def columns(self) -> int:
        return self.rows

    def head_splits(self, traits: Traits) -> int:
        size = traits.head_dim if self.wanted == "q" else traits.largest_head
        return ceil_div(size, self.chunks * traits.chunk_columns)

    def layout(self, traits: Traits) -> SharedLayout:
        chunk = self.rows * padded_pitch(traits.chunk_columns, traits.dtype.itemsize)
        scores = self.rows * padded_pitch(self.rows, traits.accumulator.itemsize)
        return SharedLayout(stage=Repeated(2, streamed=chunk, resident=chunk), ds=scores, p=scores)


@dataclass(frozen=True)
class SweepsConfig:
    sweeps: tuple[MmaSweep | SimtSweep, ...]


class Pass(NamedTuple):
    """The sweeps of one kernel, with statistics of their own."""

    builder: KernelRef[Any]
    traits: Traits
    config: SweepsConfig
    arguments: dict[str, Any]
    """The pass's own arguments, which follow those that every sweep has."""


class Sweeps(Kernel[BackwardProblem, SweepsConfig]):
    builder: ClassVar[KernelRef[Any]]

    @abstractmethod
    def configs(self, problem: BackwardProblem) -> Iterator[SweepsConfig]:
        """The best config first, and then smaller ones for cards with less shared memory."""

    def declines(self, problem: BackwardProblem, hardware: Hardware) -> str | None:
        return None if any(self.candidates(problem, hardware)) else "its tiles would not fit in shared memory"

    def compiled(self, traits: Traits) -> Traits:
        """The traits without those that make no difference to the code."""
        return replace(traits, windowed=False, mask_vector=1, sinks=None)

    def candidates(self, problem: BackwardProblem, hardware: Hardware) -> Iterator[SweepsConfig]:
        for config in self.configs(problem):
            if all(sweep.layout(problem.traits).nbytes <= hardware.shared_per_block for sweep in config.sweeps):
                yield config

    def passes(
        self, program: Program, problem: BackwardProblem, config: SweepsConfig, operands: BackwardOperands
    ) -> list[Pass]:
        return [Pass(self.builder, self.compiled(problem.traits), config, {})]

    def launch(
        self, program: Program, problem: BackwardProblem, config: SweepsConfig, operands: BackwardOperands
    ) -> None:
        traits, forward, hardware = problem.traits, operands.forward, program.hardware
        passes, process = self.passes(program, problem, config, operands), ProcessConfig(SWEEP_BLOCK_M, PLANES)
        preprocessed = [preprocess(program, problem, operands, process) for _ in passes]
        q, k, v = (readable(program, view, traits.dtype) for view in (forward.q, forward.k, forward.v))
        queries = Side(qk=as_heads(q), dov=as_heads(preprocessed[0][0]), group=1)
        keys = Side(qk=as_heads(k), dov=as_heads(v), group=problem.group)
        for_dq = Sides(resident=queries, streamed=keys, head_dim=q.shape[-1], head_dim_v=v.shape[-1], heads_per_tile=1)
        heads_per_tile = problem.heads_per_tile(hardware, config.sweeps[-1].rows)
        for_dkv = for_dq._replace(resident=keys, streamed=queries, heads_per_tile=heads_per_tile)

        listed = cache(partial(with_lists, program, problem, forward, preprocessed[0][2]["seqlens"]))

        def launch(dq: Gradient, dk: Gradient, dv: Gradient) -> None:
            for each, (*_, shared) in zip(passes, preprocessed, strict=True):
                for sweep in each.config.sweeps:
                    if sweep.wanted == "q":
                        sides, d_qk, d_v, resident, streamed = for_dq, dq, dq, problem.seqlen_q, problem.seqlen_k
                    else:
                        sides, d_qk, d_v, resident, streamed = for_dkv, dk, dv, problem.seqlen_k, problem.seqlen_q
                    streamed_bytes = streamed * sides.heads_per_tile * (q.shape[-1] + v.shape[-1]) * q.itemsize
                    l2_group = hardware.l2_bytes // 2 // streamed_bytes if problem.uneven else 1
                    heads = problem.heads // sides.heads_per_tile
                    schedule = problem.l2_schedule(resident, sweep.rows, heads, l2_group)
                    args = SweepArguments(sides, d_qk=d_qk, dv=d_v, **shared, schedule=schedule)
                    if each.builder is not _REDO:
                        args = args._replace(
                            seqlens=listed(
                                Tiling(sweep.rows, sweep.columns, sides.heads_per_tile, keys_are_rows=sides is for_dkv)
                            )
                        )
                    program.launch(
                        each.builder,
                        KernelTraits(each.traits, sweep),
                        Arguments(args=args, **each.arguments),
                        grid=schedule.tiles * sweep.head_splits(traits),
                        block=sweep.threads,
                        shared=sweep.layout(traits).nbytes,
                    )

        with_gradients(program, operands, problem.group // heads_per_tile, launch)
        (_, saved, shared), inputs = preprocessed[0], problem.inputs(program, forward, q, k, v)
        redo_overflows(program, problem, operands, SWEEP_BLOCK_M, inputs=inputs, saved=saved, **shared)


class Mma(Sweeps):
    name = "mma"
    builder = KernelRef("attention_bwd_mma", lambda: numbakern.attention.backward.mma.build)

    def declines(self, problem: BackwardProblem, hardware: Hardware) -> str | None:
        return problem.declines_tensor_cores(hardware) or super().declines(problem, hardware)

    def choose(self, problem: BackwardProblem, hardware: Hardware) -> SweepsConfig:
        def fills(config: SweepsConfig) -> bool:
            return all(fills_multiprocessor(sweep, problem.traits, hardware) for sweep in config.sweeps)

        return max(self.candidates(problem, hardware), key=fills)

    def configs(self, problem: BackwardProblem) -> Iterator[SweepsConfig]:
        traits = problem.traits
        both = traits.head_dim + traits.head_dim_v
        of_keys = ("kv",) if both <= 256 else ("k", "v")  # by the registers that their accumulators take
        widest = 64 if both <= 128 and traits.mask is None else 32
        plain = not (traits.masked or traits.prescaled)
        if plain and both <= 256:  # these have the registers for 32 rows, or 64 columns
            for_keys = MmaSweep("kv", 4, 32, warp_rows=32) if both <= 128 else MmaSweep("kv", 4, 64)
            for warps in (4, 8):
                yield SweepsConfig((MmaSweep("q", warps, widest, warp_rows=32), replace(for_keys, warps=warps)))
        for warps, columns in ((4, widest), (8, widest), (4, 16), (2, 16)):
            yield SweepsConfig(tuple(MmaSweep(wanted, warps, columns) for wanted in ("q", *of_keys)))


class Tiled(Sweeps):
    name = "tiled"
    builder = KernelRef("attention_bwd_tiled", lambda: numbakern.attention.backward.simt.build)

    def compiled(self, traits: Traits) -> Traits:
        return replace(super().compiled(traits), head_dim=0, head_dim_v=0)

    def configs(self, problem: BackwardProblem) -> Iterator[SweepsConfig]:
        traits = problem.traits
        needed = ceil_div(traits.largest_head, traits.chunk_columns)
        for rows in (64, 32, 16) if traits.accumulator.itemsize == 4 else (32, 16):
            chunks = ceil_div(needed, ceil_div(needed, 3 if rows == 64 else 4))
            yield SweepsConfig((SimtSweep("q", rows, chunks), SimtSweep("kv", rows, chunks)))


# float32 on tensor cores

K_COLUMNS = 32
"""The entries of a row that are split at once. Head sizes are padded to a multiple of it."""
_ROWS, _LEAST_KEYS_OF_FEW_TILES = 128, 256

_REDO = KernelRef("attention_bwd_tiled_redo", lambda: numbakern.attention.backward.simt.build_redo)


@dataclass(frozen=True)
class Bf16x6Sweep(MmaSweep):
    planes: int = 3

    def layout(self, traits: Traits) -> SharedLayout:
        qk, dov = (round_up(size, K_COLUMNS) for size in (traits.head_dim, traits.head_dim_v))
        return SharedLayout(
            resident_qk=self.rows * padded_pitch(qk, 4, transposed=True),
            resident_dov=self.rows * padded_pitch(dov, 4, transposed=True),
            loaded_qk=self.columns * padded_pitch(qk, 4),
            loaded_dov=self.columns * padded_pitch(dov, 4),
            planes_qk=self.planes * self.columns * padded_pitch(qk, 2),
            planes_dov=self.planes * self.columns * padded_pitch(dov, 2),
            statistics=Repeated(2, 4 * PLANES * self.columns),
        )


class Bf16x6(Sweeps):
    """The kernel flags the heads that it cannot vouch for, and launches of the plain one then redo them."""

    name = Bf16x6Mma.name
    builder = KernelRef("attention_bwd_bf16x6", lambda: numbakern.attention.backward.bf16x6.build)

    def declines(self, problem: BackwardProblem, hardware: Hardware) -> str | None:
        return Bf16x6Mma().declines(problem, hardware) or super().declines(problem, hardware)

    def defers(self, problem: BackwardProblem, hardware: Hardware) -> str | None:
        tiles = problem.tiles(problem.seqlen_q, _ROWS, problem.heads).tiles
        if problem.typical_keys < _LEAST_KEYS_OF_FEW_TILES and tiles < hardware.multiprocessors:
            return "so small a problem would not repay its further launches"
        return Bf16x6Mma().defers(problem, hardware)

    def compiled(self, traits: Traits) -> Traits:
        head_dim, head_dim_v = (round_up(size, K_COLUMNS) for size in (traits.head_dim, traits.head_dim_v))
        return replace(super().compiled(traits), head_dim=head_dim, head_dim_v=head_dim_v, sinks=traits.sinks)

    def configs(self, problem: BackwardProblem) -> Iterator[SweepsConfig]:
        traits = problem.traits
        widest = 64 if traits.head_dim + traits.head_dim_v <= 128 and traits.mask is None else 32
        for warps, columns in ((8, widest), (8, 32), (4, 32), (2, 16)):
            yield SweepsConfig(tuple(Bf16x6Sweep(wanted, warps, columns, problem.planes) for wanted in ("q", "kv")))

    def passes(
        self, program: Program, problem: BackwardProblem, config: SweepsConfig, operands: BackwardOperands
    ) -> list[Pass]:
        flags, plain = program.scratch((problem.batch, problem.kv_heads, 2), dtypes.INT32), Tiled()
        copies.fill(program, flags)
        redo = {"redo": tensor_of(flags, 2)}
        own = {"d_lse": as_heads(operands.d_lse), "sinks": tensor_of(operands.forward.sinks, 1)}
        return [
            Pass(self.builder, self.compiled(problem.traits), config, redo | own),
            Pass(_REDO, plain.compiled(problem.traits), plain.choose(problem, program.hardware), redo),
        ]
