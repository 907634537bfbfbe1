"""What the sort's plans and kernels share."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.shared_layout import Repeated, SharedLayout
from numbakern.compiler.parameters import I32, I64, Address
from numbakern.tiles.group_shape import LANES, GroupShape

RADIX_BITS = 8
RADIX = THREADS = 1 << RADIX_BITS
"""A block has a thread for each value of a digit."""


def key_dtype(dtype: DType) -> DType:
    return dtypes.INT64 if dtype.itemsize == 8 else dtypes.INT32


class Order(NamedTuple):
    """How values become keys. A number's key is `(ascending key ^ flip) & keep`."""

    flip: I64
    keep: I64
    nan: I64
    """The key of every NaN."""

    @classmethod
    def of(cls, dtype: DType, *, descending: bool = False, nan_first: bool = False, only_nan: bool = False) -> "Order":
        """With `only_nan`, all numbers are equal."""
        keys = np.iinfo(key_dtype(dtype))
        significant = -1 << keys.bits - 8 * dtype.itemsize
        return cls(
            significant * descending, significant * (not only_nan), (keys.max & significant, keys.min)[nan_first]
        )


class Digits(NamedTuple):
    """The digits of the keys that can differ, from the least significant."""

    shift: I32
    passes: I32


class Sorted(NamedTuple):
    """A sort's contiguous results. Each address may be 0."""

    values: Address
    indices: Address
    """int64: where in its row each value was, or else the label that it had there."""
    labels: Address


@dataclass(frozen=True)
class SortConfig:
    dtype: DType
    index: DType = dtypes.INT32
    """The dtype of positions, until the last pass."""
    blocks_per_sm: int = 3
    """So many must fit, which limits a thread's registers."""

    @property
    def items(self) -> int:
        """The keys that a thread holds. Their tile fits in 48 KiB of shared memory."""
        return {8: 16, 12: 12, 16: 8}[key_dtype(self.dtype).itemsize + self.index.itemsize]

    @property
    def tile(self) -> int:
        return THREADS * self.items

    @property
    def layout(self) -> SharedLayout:
        return SharedLayout(
            partials=GroupShape(THREADS).shared_bytes,
            counters=Repeated(THREADS // LANES, 4 * RADIX),
            offsets=8 * RADIX,
            keys=self.tile * key_dtype(self.dtype).itemsize,
            indices=self.tile * self.index.itemsize,
        )

    @property
    def enumeration_layout(self) -> SharedLayout:
        return SharedLayout(keys=Repeated(THREADS, key_dtype(self.dtype).itemsize))

    @property
    def histogram_layout(self) -> SharedLayout:
        """A counter for each value of each digit."""
        return SharedLayout(counters=Repeated(self.dtype.itemsize * RADIX, 4))
