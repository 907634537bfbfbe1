"""`ufunc.reduceat` along the middle axis of three: a group of threads reduces each range, in a fixed order.

y[a, i, b] = x[a, indices[i], b] ∘ ... ∘ x[a, indices[i + 1] - 1, b]        or its first term, if the range is empty
"""

from typing import Any

from numba import cuda

from numbakern.arrays.scatter.combine import combination
from numbakern.arrays.scatter.params import ReduceatConfig
from numbakern.base import dtypes
from numbakern.compiler.language import at
from numbakern.compiler.parameters import I64, Address, Scalar, Tensor3
from numbakern.ptx.arithmetic import divide_wide
from numbakern.tiles.elements import Elements, scalar
from numbakern.tiles.group_shape import MAX_THREADS, ThreadGroups
from numbakern.tiles.thread_groups import GroupReduce, group_and_rank

_INDEX = Elements(dtypes.INT64)


def build(config: ReduceatConfig) -> Any:
    elements, wide = Elements(config.dtype), config.accumulator
    combine, kind = combination(config.combine, wide), wide.type
    reduce = GroupReduce(combine, wide)

    @cuda.jit(launch_bounds=(MAX_THREADS, 1))
    def reduceat(
        x: Tensor3,
        indices: Address,
        y: Address,
        length: I64,
        count: I64,
        inner: I64,
        size: I64,
        groups: ThreadGroups,
        identity: Scalar,
    ) -> None:
        """`indices` are in range, or -1."""
        group, rank = group_and_rank(groups)
        result = cuda.blockIdx.x * groups.per_block + group
        rest, column = divide_wide(min(result, size - 1), inner)
        outer, number = divide_wide(rest, count)
        first = max(_INDEX.read(indices + number * _INDEX.size), 0)
        end = max(_INDEX.read(indices + (number + 1) * _INDEX.size), first + 1) if number + 1 < count else length

        acc, position = scalar(identity, kind), first + rank
        while position < end:
            acc = kind(combine(acc, kind(elements.read(at(x, outer, position, column)))))
            position += groups.size
        acc = reduce.all_reduce(groups, acc, scalar(identity, kind), 0)
        if rank == 0 and result < size:
            elements.write(y + result * elements.size, acc)

    return reduceat
