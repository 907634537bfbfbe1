"""What the kernels share in which a group's heads make one tile, and a block takes one split of a tile's keys."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar, Generic, TypeVar

from numbakern.attention.flash.problem import (
    Operands,
    Problem,
    faults,
    pages,
    readable,
    scoring,
    sequences,
    with_output,
)
from numbakern.attention.flash.variants import MmaConfig, TiledConfig, Variant
from numbakern.attention.indices import as_heads
from numbakern.base.hardware import KIB, Hardware
from numbakern.base.integers import ceil_div
from numbakern.base.kernel_ref import KernelRef
from numbakern.call.program import Program
from numbakern.call.view import View
from numbakern.dispatch.kernel import Kernel

Config = TypeVar("Config", MmaConfig, TiledConfig)

_LEAST_KEYS_IN_SPLIT = 256
_MOST_RESIDENT_THREADS = 384
"""With the registers that these kernels take."""
_MOST_WAVES = 4
_LEAST_WAVE = 0.75
"""The time of a wave that is nearly empty, as a share of a full one's."""
_STRAGGLING = 0.1
"""Waves that are lost to the longest sequence, where lengths differ."""


class FoldedKernel(Kernel[Problem, Config], Generic[Config]):
    builder: ClassVar[KernelRef[Any]]

    @abstractmethod
    def tiles(self, problem: Problem) -> Iterator[Config]:
        """The best first, and then smaller ones for cards with less shared memory."""

    def choose(self, problem: Problem, hardware: Hardware) -> Config:
        return next(self.candidates(problem, hardware))

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[Config]:
        for tile in self.tiles(problem):
            shared = tile.shared_bytes(problem.features)
            if shared <= hardware.shared_per_block:
                resident = min(
                    hardware.shared_per_multiprocessor // (shared + KIB), _MOST_RESIDENT_THREADS // tile.threads
                )
                yield replace(tile, splits=_splits(problem, tile.rows, max(resident, 1) * hardware.multiprocessors))

    def launch(self, program: Program, problem: Problem, config: Config, operands: Operands) -> None:
        features = problem.features
        q: View = readable(program, operands.q, features.dtype)
        k: View = readable(program, operands.k, features.dtype)
        v: View = readable(program, operands.v, features.dtype)
        inputs: tuple[Any, ...] = *map(as_heads, (q, k, v)), pages(program, problem, operands), q.shape[-1], v.shape[-1]
        schedule = problem.schedule(program.hardware, config.rows, problem.group)
        rest: tuple[Any, ...] = scoring(problem, operands), sequences(program, problem, operands), schedule

        def launch(_: View, output: Any) -> None:
            program.launch(
                self.builder,
                Variant(features, replace(config, splits=1), split=config.splits > 1),
                (inputs, output, *rest, faults(program, problem)),
                grid=schedule[0] * config.splits,
                block=config.threads,
                shared=config.shared_bytes(features),
            )

        with_output(program, problem, operands, launch, config.splits)


def _splits(problem: Problem, rows: int, slots: int) -> int:
    """The splits that keep `slots` resident blocks busy, without a last wave that is nearly empty."""
    tiles = problem.batch * problem.kv_heads * ceil_div(problem.typical_queries * problem.group, rows)
    most = max(min(problem.typical_keys // _LEAST_KEYS_IN_SPLIT, ceil_div(_MOST_WAVES * slots, tiles)), 1)

    def cost(splits: int) -> float:
        """In keys. Each block pays to start and to finish, and the merge costs a launch."""
        full, rest = divmod(tiles * splits, slots)
        waves = (
            full
            + (_LEAST_WAVE + (1 - _LEAST_WAVE) * rest / slots if rest else 0)
            + _STRAGGLING * (problem.ragged and problem.batch > 1)
        )
        return waves * (problem.typical_keys / splits + _LEAST_KEYS_IN_SPLIT / 2) + _LEAST_KEYS_IN_SPLIT * (splits > 1)

    return min(range(1, most + 1), key=cost)
