"""From a checked call of any of the three attention ops to a problem, and to the kernel that takes it."""

import math
from typing import TYPE_CHECKING

from numbakern.attention.flash.plans.mma import Decode, Mma
from numbakern.attention.flash.plans.stream import Stream
from numbakern.attention.flash.plans.tiled import Tiled
from numbakern.attention.flash.plans.wgmma import Wgmma
from numbakern.attention.flash.problem import LONGEST, Operands, Problem, faults, pages, sequences
from numbakern.attention.flash.rule import Rule
from numbakern.attention.flash.variants import Features
from numbakern.base import dtypes
from numbakern.base.integers import ceil_div, round_up
from numbakern.base.kernel_ref import KernelRef
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import View

if TYPE_CHECKING:
    import numbakern.attention.flash.checks

KERNELS = (Stream(), Decode(), Wgmma(), Mma(), Tiled())

_CHECKING_THREADS = 128
_ORDINARY_SCALES = (1e-12, 1e12)
"""A scale between these can wait until the exponential: it keeps the scores' order, and nothing over- or underflows."""

_ATTENTION_CHECK_LENGTHS = KernelRef("attention_check_lengths", lambda: numbakern.attention.flash.checks.build)


def lower_attention(
    program: Program,
    results: tuple[View, View | None, View | None],
    inputs: tuple[View, View, View],
    rule: Rule,
    *,
    mask: View | None = None,
    q_lengths: View | None = None,
    kv_lengths: View | None = None,
    page_table: View | None = None,
    packed: bool = False,
) -> None:
    """Views are as in `Operands`. For packed sequences the lengths are their `cu_seqlens`."""
    scale = rule.scale_for(inputs[0].shape[-1])
    operands = Operands(*results, *inputs, mask, q_lengths, kv_lengths, page_table, scale, rule.softcap)
    problem, operands = pose(operands, rule, packed)
    if has_keys(problem, operands):
        program.dispatch(KERNELS, problem, operands)
        return
    for view, value in zip(results, (0, -math.inf, -math.inf), strict=True):
        if view:
            copies.fill(program, view, value)
    if problem.ragged:
        program.launch(
            _ATTENTION_CHECK_LENGTHS,
            _CHECKING_THREADS,
            (sequences(program, problem, operands), pages(program, problem, operands), faults(program, problem)),
            grid=ceil_div(problem.batch + 1, _CHECKING_THREADS),
            block=_CHECKING_THREADS,
        )


def has_keys(problem: Problem, operands: Operands) -> bool:
    return bool(problem.batch and problem.keys and operands.k.size)


def pose(operands: Operands, rule: Rule, packed: bool) -> tuple[Problem, Operands]:
    """The problem, and its operands with the mask broadcast."""
    result, _, _, q, k, v, mask, q_lengths, kv_lengths, page_table, scale, _ = operands
    batch, heads, queries, depth = q.shape
    page_size = k.shape[2] if page_table else 0
    keys = page_table.shape[1] * page_size if page_table else k.shape[2]
    if packed and q_lengths:
        batch = q_lengths.shape[0] - 1

    mask = mask and mask.broadcast_to((batch, heads, queries, keys))
    left, right = (LONGEST if side is None else min(side, LONGEST) for side in rule.reach)
    ordinary = _ORDINARY_SCALES[0] < scale < _ORDINARY_SCALES[1] and result.dtype in dtypes.HALVES
    features = Features(
        result.dtype,
        round_up(depth, 16),
        round_up(v.shape[-1], 16),
        packed=packed,
        paged=page_table is not None,
        windowed=left < LONGEST,
        mask=mask.dtype if mask else None,
        mask_run=2 if mask and mask.vectorizable(2) and not rule.score_mod else 1,
        capped=rule.softcap is not None,
        score_mod=rule.score_mod,
        prescaled=bool(mask or rule.softcap or rule.score_mod or not ordinary),
    )
    problem = Problem(
        features, batch, heads, k.shape[1], queries, keys, left, right, bool(q_lengths or kv_lengths), page_size
    )
    return problem, operands._replace(mask=mask)
