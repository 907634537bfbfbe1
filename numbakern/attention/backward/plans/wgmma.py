"""Planning the Hopper kernel."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from numbakern.attention.backward.problem import Operands, Problem, gradient, prepare
from numbakern.attention.backward.variants import (
    KEYS,
    ROW_THREADS,
    STAGING_BYTES,
    RowsConfig,
    WgmmaConfig,
    staged_planes,
)
from numbakern.attention.flash.plans.mma import declines_tensor_cores
from numbakern.attention.flash.problem import source
from numbakern.attention.flash.variants import Features, Variant
from numbakern.base.hardware import Hardware
from numbakern.base.kernel_ref import KernelRef
from numbakern.call.program import Program
from numbakern.dispatch.kernel import Kernel

if TYPE_CHECKING:
    import numbakern.attention.backward.finish
    import numbakern.attention.backward.wgmma

_SIZES = (64, 128)
_QUERY_BYTES = 8
"""For each entry of a query: itself, its cotangent, and its float32 sum."""

_ATTENTION_BWD_WGMMA = KernelRef("attention_bwd_wgmma", lambda: numbakern.attention.backward.wgmma.build)
_ATTENTION_BWD_POSTPROCESS = KernelRef("attention_bwd_postprocess", lambda: numbakern.attention.backward.finish.build)


class Wgmma(Kernel[Problem, WgmmaConfig]):
    name = "wgmma"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        if not hardware.hopper:
            return "it needs compute capability 9.0"
        if max(problem.features.depth, problem.features.width) > _SIZES[-1]:
            return f"its backward pass takes head sizes up to {_SIZES[-1]}"
        return declines_tensor_cores(problem, hardware)

    def choose(self, problem: Problem, hardware: Hardware) -> WgmmaConfig:
        return next(self.candidates(problem, hardware))

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[WgmmaConfig]:
        features = problem.features
        size = next(size for size in _SIZES if max(features.depth, features.width) <= size)
        usual = WgmmaConfig(size, problem.deterministic, values_in_registers=size == 64 and not features.prescaled)
        # The statistics of 128 queries a step leave no room for a third stage, unless dQ needs none.
        rings = usual, replace(usual, stages=2, key_stages=2), replace(usual, stages=2)
        staged = next(config for config in rings if config.shared_bytes(features) <= hardware.shared_per_block)
        yield from (staged, replace(staged, band_mib=32))
        if not problem.deterministic:
            yield from (replace(staged, ordered=True), replace(usual, staged=False))

    def launch(self, program: Program, problem: Problem, config: WgmmaConfig, operands: Operands) -> None:
        features = replace(problem.features, depth=config.size, width=config.size, windowed=False, mask_run=1)
        forward, dtype, rows = operands.forward, features.dtype, config.rows
        planes = staged_planes(features).stop
        prepared = prepare(program, problem, operands, rows, planes=planes, sums=True, ordered=config.ordered)
        inputs = (forward.q, rows), (forward.k, KEYS), (forward.v, KEYS), (prepared.d_result, rows)
        members = problem.members(program.hardware, KEYS)
        sources = *(source(program, view, dtype, box) for view, box in inputs), members

        band = (config.band_mib << 20) // (problem.queries * config.size * _QUERY_BYTES)
        schedule = problem.tiling(problem.keys, KEYS, problem.heads // members, band)
        dq, deliver_dq = gradient(program, operands.dq, forward.scale)
        dk, deliver_dk = gradient(program, operands.dk, forward.scale, problem.group // members)
        dv, deliver_dv = gradient(program, operands.dv, 1.0, problem.group // members)
        program.launch(
            _ATTENTION_BWD_WGMMA,
            Variant(features, replace(config, band_mib=WgmmaConfig.band_mib)),
            (sources, dk, dv, prepared.scratch, prepared.scoring, prepared.sequences, schedule),
            grid=min(schedule[0], program.hardware.multiprocessors),
            block=config.threads,
            shared=config.shared_bytes(features),
        )
        blocks = problem.tiling(problem.queries, rows, problem.heads)
        program.launch(
            _ATTENTION_BWD_POSTPROCESS,
            Variant(Features(dtype, 0, 0, packed=features.packed), RowsConfig(rows)),
            (dq, prepared.scratch, prepared.sequences, blocks),
            grid=blocks[0],
            block=ROW_THREADS,
            shared=ROW_THREADS // 32 * STAGING_BYTES,
        )
        for deliver in (deliver_dq, deliver_dk, deliver_dv):
            deliver()
