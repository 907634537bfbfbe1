"""Planning the kernels that work in sweeps: `mma.sync`, and the one that takes every problem."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from numbakern.attention.backward.problem import Operands, Problem, gradient, prepare
from numbakern.attention.backward.variants import SWEEP_BLOCK, MmaSweep, SweepsConfig, TiledSweep
from numbakern.attention.flash.plans.mma import declines_tensor_cores
from numbakern.attention.flash.problem import readable
from numbakern.attention.flash.variants import Features, Variant, chunk_columns
from numbakern.attention.indices import as_heads
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div
from numbakern.base.kernel_ref import KernelRef
from numbakern.call.program import Program
from numbakern.dispatch.kernel import Kernel

if TYPE_CHECKING:
    import numbakern.attention.backward.mma
    import numbakern.attention.backward.tiled


class _Sweeping(Kernel[Problem, SweepsConfig]):
    builder: ClassVar[KernelRef[Any]]

    @abstractmethod
    def configs(self, features: Features) -> Iterator[SweepsConfig]:
        """The best first, and then smaller ones for cards with less shared memory."""

    def compiled(self, features: Features) -> Features:
        """The features without those that make no difference to the code."""
        return replace(features, windowed=False, mask_run=1)

    def choose(self, problem: Problem, hardware: Hardware) -> SweepsConfig:
        return next(self.candidates(problem, hardware))

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[SweepsConfig]:
        for config in self.configs(problem.features):
            if all(sweep.shared_bytes(problem.features) <= hardware.shared_per_block for sweep in config.sweeps):
                yield config

    def launch(self, program: Program, problem: Problem, config: SweepsConfig, operands: Operands) -> None:
        features, forward, hardware = problem.features, operands.forward, program.hardware
        prepared = prepare(program, problem, operands, SWEEP_BLOCK)
        q, k, v = (readable(program, view, features.dtype) for view in (forward.q, forward.k, forward.v))
        queries, keys = (as_heads(q), as_heads(prepared.d_result), 1), (as_heads(k), as_heads(v), problem.group)
        members = problem.members(hardware, config.sweeps[-1].rows)
        dq, deliver_dq = gradient(program, operands.dq, forward.scale)
        dk, deliver_dk = gradient(program, operands.dk, forward.scale, problem.group // members)
        dv, deliver_dv = gradient(program, operands.dv, 1.0, problem.group // members)
        sizes, shared = (q.shape[-1], v.shape[-1]), (prepared.scratch, prepared.scoring, prepared.sequences)

        for sweep in config.sweeps:
            if sweep.wanted == "q":
                own = (queries, keys, *sizes, 1), dq, dq
                tokens, heads, streamed = problem.queries, problem.heads, problem.keys
            else:
                own = (keys, queries, *sizes, members), dk, dv
                tokens, heads, streamed = problem.keys, problem.heads // members, problem.queries * members
            band = hardware.l2_bytes // 2 // (streamed * sum(sizes) * q.itemsize) if problem.uneven else 1
            schedule = problem.tiling(tokens, sweep.rows, heads, band)
            program.launch(
                self.builder,
                Variant(self.compiled(features), sweep),
                (*own, *shared, schedule),
                grid=schedule[0] * sweep.slabs(features),
                block=sweep.threads,
                shared=sweep.shared_bytes(features),
            )
        for deliver in (deliver_dq, deliver_dk, deliver_dv):
            deliver()


class Mma(_Sweeping):
    name = "mma"
    builder = KernelRef("attention_bwd_mma", lambda: numbakern.attention.backward.mma.build)

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        if reason := declines_tensor_cores(problem, hardware):
            return reason
        return None if any(self.candidates(problem, hardware)) else "its tiles would not fit in shared memory"

    def configs(self, features: Features) -> Iterator[SweepsConfig]:
        sizes = features.depth + features.width
        of_keys = ("kv",) if sizes <= 256 else ("k", "v")  # by the registers that their sums take
        widest = 64 if sizes <= 128 and features.mask is None else 32
        for warps, columns in ((4, widest), (8, widest), (4, 16), (2, 16)):
            yield SweepsConfig(tuple(MmaSweep(wanted, warps, columns) for wanted in ("q", *of_keys)))


class Tiled(_Sweeping):
    name = "tiled"
    builder = KernelRef("attention_bwd_tiled", lambda: numbakern.attention.backward.tiled.build)

    def compiled(self, features: Features) -> Features:
        return replace(super().compiled(features), depth=0, width=0)

    def configs(self, features: Features) -> Iterator[SweepsConfig]:
        needed = ceil_div(max(features.depth, features.width), chunk_columns(features))
        for rows in (64, 32, 16) if features.accumulator.itemsize == 4 else (32, 16):
            chunks = ceil_div(needed, ceil_div(needed, 3 if rows == 64 else 4))
            yield SweepsConfig((TiledSweep("q", rows, chunks), TiledSweep("kv", rows, chunks)))
