"""float32 products on bfloat16 tensor cores, by splitting each operand into planes.

    x = x0 + x1 + x2        x0 = bf16(x),  x1 = bf16(x - x0),  x2 = bf16(x - x0 - x1)
    a b ≈ Σ a_i b_j over i + j < planes

Three planes hold a float32 exactly, and their six products (bf16x6) leave out under 2⁻²⁴ of each term. Two planes make
three products (bf16x3), which keep about 16 bits. A kernel must add three guards of its own:

- The tensor core truncates as it accumulates. So the small products go first, and a rounded float32 addition takes
  the sum out of the tensor core at least every 64 of K.
- Below `TINY` the low planes underflow, and from `HUGE` on the top one rounds to infinity.
- An infinity or a NaN makes the low planes NaN.
"""

from collections.abc import Callable
from dataclasses import dataclass

from numbakern.base.dtypes import BFLOAT16
from numbakern.compiler.language import Registers, Static, device, part, unrolled
from numbakern.ptx import convert, mma

TINY, HUGE = 2.0**-110, 2.0**128 - 2.0**119


@dataclass(frozen=True)
class Split(Static):
    planes: int = 3

    @property
    def products(self) -> int:
        return self.planes * (self.planes + 1) // 2

    @device
    def a_plane(self, product: int) -> int:
        """The plane of A in product number `product`. They are numbered from the smallest to the largest."""
        return self._a_planes >> 2 * product & 3

    @device
    def b_plane(self, product: int) -> int:
        return self._b_planes >> 2 * product & 3

    @device
    def to_planes(self, words: Registers, values: Registers, count: int) -> None:
        """Split `count` float32 into planes of `count / 2` words each, one after another, the largest first."""
        for i in unrolled(count // 2):
            low, high = values[2 * i], values[2 * i + 1]
            for plane in unrolled(self.planes):
                word = words[plane * (count // 2) + i] = convert.pack_bfloat16(low, high)
                rounded = convert.unpack_bfloat16(word)
                low, high = low - rounded[0], high - rounded[1]

    @device
    def mma(self, acc: Registers, a: Registers, a_stride: int, b: Registers, b_stride: int) -> None:
        """All the products of one `mma.sync`. Each operand's planes lie its stride apart, in words."""
        for product in unrolled(self.products):
            self._mma(acc, part(a, self.a_plane(product) * a_stride), part(b, self.b_plane(product) * b_stride))

    @property
    def _pairs(self) -> list[tuple[int, int]]:
        return [(i, order - i) for order in reversed(range(self.planes)) for i in range(order + 1)]

    @property
    def _a_planes(self) -> int:
        return sum(i << 2 * product for product, (i, _) in enumerate(self._pairs))

    @property
    def _b_planes(self) -> int:
        return sum(j << 2 * product for product, (_, j) in enumerate(self._pairs))

    @property
    def _mma(self) -> Callable[..., None]:
        return mma.mma_sync(BFLOAT16)
