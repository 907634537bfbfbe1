"""The router: each token's k largest logits, and their weights.

    weights[j] = exp(score(logits[experts[j]])) / total,  where score is the identity, or log sigmoid

The total is over the k chosen if they are normalized. Otherwise it is over all the experts for softmax, and 1 for
sigmoid. A warp takes a token. In each of k rounds it finds the best logit that ranks below the last one chosen.
"""

import math
from typing import Any

from numba import cuda

from numbakern.base import dtypes
from numbakern.compiler.language import at, device, i32, registers, unrolled
from numbakern.compiler.parameters import I32, I64, Tensor2
from numbakern.gemm.grouped.params import WARP_PER_ROW_THREADS, RouteConfig
from numbakern.ptx.warp import LANES, lane, shfl, syncwarp
from numbakern.tiles.elements import Elements
from numbakern.tiles.lanes import warp_index
from numbakern.tiles.reductions import Reduction, add

_CHOICE = Elements(dtypes.INT64)
_NONE = 2**31 - 1
"""The index of a logit of -inf that ranks below every real one."""


@device
def _outranks(value: float, index: int, other: float, other_index: int) -> bool:
    """The order of `topk`: NaN is above every number, and of equals the earlier is."""
    tied = (value == other) | ((value != value) & (other != other))
    return (index < other_index) if tied else (value > other) | (value != value)


def build(config: RouteConfig) -> Any:
    element, sigmoid, normalize = Elements(config.dtype), config.sigmoid, config.normalize
    value, warp_sum = element.value, Reduction(add, dtypes.computed_as(config.dtype))
    shfl_value, shfl_index = shfl("bfly", Elements(dtypes.computed_as(config.dtype)).words), shfl("bfly", 1)

    @cuda.jit(launch_bounds=WARP_PER_ROW_THREADS)
    def moe_route(logits: Tensor2, weights: Tensor2, choices: Tensor2, tokens: I64, experts: I32, k: I32) -> None:
        token = cuda.blockIdx.x * (WARP_PER_ROW_THREADS // LANES) + warp_index()
        if token >= tokens:
            return

        # Choose
        last, last_index, top, total = value(math.nan), i32(-1), value(0), value(0)
        for j in range(k):
            last, last_index = next_best(logits, token, experts, last, last_index)
            if j == 0 and (normalize or not sigmoid):
                top = score(last)
            total += math.exp(score(last) - top)
            if lane() == 0:
                _CHOICE.write(at(choices, token, j), last_index)
        syncwarp()

        # Weigh
        if not normalize:
            total = value(1) if sigmoid else softmax_total(logits, token, experts, top)
        for j in range(lane(), k, LANES):
            logit = element.read(at(logits, token, _CHOICE.read(at(choices, token, j))))
            element.write(at(weights, token, j), math.exp(score(logit) - top) / total)

    @device
    def score(logit: float) -> float:
        if sigmoid:
            return (value(0) if logit > value(0) else logit) - math.log1p(math.exp(-abs(logit)))
        return logit

    @device
    def softmax_total(logits: Tensor2, token: int, experts: int, top: float) -> float:
        total = value(0)
        for index in range(lane(), experts, LANES):
            total += math.exp(element.read(at(logits, token, index)) - top)
        return warp_sum.in_warp(total)

    @device
    def next_best(logits: Tensor2, token: int, experts: int, last: float, last_index: int) -> tuple[float, int]:
        best, best_index = registers(1, value), registers(1, i32)
        other, other_index = registers(1, value), registers(1, i32)
        best[0], best_index[0] = -math.inf, _NONE
        for index in range(lane(), experts, LANES):
            logit = element.read(at(logits, token, index))
            if _outranks(last, last_index, logit, index) & _outranks(logit, index, best[0], best_index[0]):
                best[0], best_index[0] = logit, index
        for step in unrolled(5):
            shfl_value(other, best, 1 << step)
            shfl_index(other_index, best_index, 1 << step)
            if _outranks(other[0], other_index[0], best[0], best_index[0]):
                best[0], best_index[0] = other[0], other_index[0]
        return best[0], best_index[0]

    return moe_route
