"""Planning the float32 backward kernel on tensor cores: which problems it takes, its tiles, and the redo."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from numbakern.attention.backward.plans import (
    PLANES,
    BackwardOperands,
    BackwardProblem,
    MmaSweep,
    Pass,
    Sweeps,
    SweepsConfig,
    Tiled,
)
from numbakern.attention.params import as_heads
from numbakern.attention.prefill.bf16x6_plans import Bf16x6Mma as Forward
from numbakern.attention.problem import Features
from numbakern.base import dtypes
from numbakern.base.hardware import Hardware
from numbakern.base.integers import round_up
from numbakern.base.kernel_ref import KernelRef
from numbakern.base.shared_layout import Repeated, SharedLayout, padded_pitch
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import tensor_of

if TYPE_CHECKING:
    import numbakern.attention.backward.bf16x6
    import numbakern.attention.backward.simt

K_COLUMNS = 32
"""The entries of a row that are split at once. Head sizes are padded to a multiple of it."""
_ROWS, _LEAST_KEYS_OF_FEW_TILES = 128, 256

_REDO = KernelRef("attention_bwd_tiled_redo", lambda: numbakern.attention.backward.simt.build_redo)


@dataclass(frozen=True)
class Bf16x6Sweep(MmaSweep):
    planes: int = 3

    def layout(self, features: Features) -> SharedLayout:
        qk, dov = (round_up(size, K_COLUMNS) for size in (features.head_dim, features.head_dim_v))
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

    name = Forward.name
    builder = KernelRef("attention_bwd_bf16x6", lambda: numbakern.attention.backward.bf16x6.build)

    def declines(self, problem: BackwardProblem, hardware: Hardware) -> str | None:
        if reason := Forward().declines(problem, hardware):
            return reason
        return None if any(self.candidates(problem, hardware)) else "its tiles would not fit in shared memory"

    def defers(self, problem: BackwardProblem, hardware: Hardware) -> str | None:
        tiles = problem.tiles(problem.seqlen_q, _ROWS, problem.heads).tiles
        if problem.typical_keys < _LEAST_KEYS_OF_FEW_TILES and tiles < hardware.multiprocessors:
            return "so small a problem would not repay its further launches"
        return Forward().defers(problem, hardware)

    def compiled(self, features: Features) -> Features:
        head_dim, head_dim_v = (round_up(size, K_COLUMNS) for size in (features.head_dim, features.head_dim_v))
        return replace(super().compiled(features), head_dim=head_dim, head_dim_v=head_dim_v)

    def configs(self, problem: BackwardProblem) -> Iterator[SweepsConfig]:
        features = problem.features
        widest = 64 if features.head_dim + features.head_dim_v <= 128 and features.mask is None else 32
        for warps, columns in ((8, widest), (8, 32), (4, 32), (2, 16)):
            yield SweepsConfig(tuple(Bf16x6Sweep(wanted, warps, columns, problem.planes) for wanted in ("q", "kv")))

    def passes(
        self, program: Program, problem: BackwardProblem, config: SweepsConfig, operands: BackwardOperands
    ) -> list[Pass]:
        flags, plain = program.scratch((problem.batch, problem.kv_heads, 2), dtypes.INT32), Tiled()
        copies.fill(program, flags)
        redo = {"redo": tensor_of(flags, 2)}
        return [
            Pass(self.builder, self.compiled(problem.features), config, redo | {"d_lse": as_heads(operands.d_lse)}),
            Pass(_REDO, plain.compiled(problem.features), plain.choose(problem, program.hardware), redo),
        ]
