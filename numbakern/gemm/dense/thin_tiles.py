"""What `short_k` and `long_k` share: an operand's panel in shared memory, and a thread's tile of a product of two."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from numba import cuda

from numbakern.base.dtypes import DType
from numbakern.call.view import VECTOR_BYTES
from numbakern.compiler.language import Registers, Static, at, device, i32, i64, part, registers, unrolled
from numbakern.gemm.dense.thin_plans import DIVISOR_SHIFT, Divisor, PanelLayout, PanelParams
from numbakern.ptx.cp_async import cp_async_of
from numbakern.tiles.elements import Elements


@functools.cache
def _strided_copy(size: int, cached: bool) -> Callable[[int, int, int, int, int], None]:
    cp_async = cp_async_of(size, cached)

    @device
    def copy(start: int, end: int, pitch: int, source: int, stride: int) -> None:
        """One thread copies pieces that lie `stride` apart to `range(start, end, pitch)` of shared memory."""
        target, address = i32(start), i64(source)
        while target < i32(end):
            cp_async(target, address)
            target, address = i32(target + pitch), address + stride

    return copy


@device
def fast_divide(count: int, divisor: Divisor) -> tuple[int, int]:
    """`divmod` by one multiplication, like CUTLASS's `FastDivmod`."""
    quotient = i32(i64(i32(count)) * divisor.reciprocal >> DIVISOR_SHIFT)
    return quotient, i32(count - quotient * divisor.value)


@dataclass(frozen=True)
class Panel(Static):
    """A panel of A or of B. A thread's fragment of it is `rows` rows by `k_step` of K."""

    dtype: DType
    layout: PanelLayout
    k_step: int

    @property
    def rows(self) -> int:
        return self.layout.thread_rows

    @property
    def vector(self) -> Elements:
        """One load from shared memory."""
        along = self.rows if self._transposed else self.k_step
        return Elements(self.dtype, 1 if self._flat else math.gcd(along, VECTOR_BYTES // self._size), "shared")

    @property
    def group(self) -> int:
        """A thread's rows come in groups of neighbours. The threads' groups interleave, which spreads the banks."""
        return 1 if not self._transposed else self.rows if self._flat else self.vector.count

    @property
    def groups(self) -> int:
        return self.rows // self.group

    @device
    def row(self, i: int, thread: int, threads: int) -> int:
        """Row number `i` of one of the `threads` that divide the rows."""
        return i32((i // self.group * threads + thread) * self.group + i % self.group)

    @device
    def load(self, base: int, panel: PanelParams, origin: tuple[int, int, int], shape: tuple[int, int, int]) -> None:
        """Start the copy of the part of the operand that has this origin and shape, as (batch, rows, K)."""
        target, source = i32(base + panel.start), at(panel.source, origin[0], origin[1], origin[2])
        runs, run_bytes = (shape[2], shape[1] * self._size) if self._transposed else (shape[1], shape[2] * self._size)
        if self._flat:
            self._load_flat(target, source, panel, i32((shape[0] if panel.matrix_pitch else 1) * runs * run_bytes))
        else:
            self._load_padded(target, source, panel, i32(shape[0]), i32(runs), i32(run_bytes))

    @device
    def _load_flat(self, target: int, source: int, panel: PanelParams, nbytes: int) -> None:
        offset, step = i32(cuda.threadIdx.x * panel.piece_bytes), i32(cuda.blockDim.x * panel.piece_bytes)
        if panel.piece_bytes == VECTOR_BYTES:
            in_vectors = nbytes & -VECTOR_BYTES
            self._copy_vectors(target + offset, target + in_vectors, step, source + offset, step)
            offset = i32(in_vectors + cuda.threadIdx.x * self._size)
        self._copy_elements(target + offset, target + nbytes, step, source + offset, step)

    @device
    def _load_padded(self, target: int, source: int, panel: PanelParams, matrices: int, runs: int, nbytes: int) -> None:
        run_stride = panel.source.strides[2] if self._transposed else panel.source.strides[1]
        count, (first, position) = (
            matrices if panel.matrix_pitch else runs,
            fast_divide(cuda.threadIdx.x, panel.positions),
        )
        end, pitch, stride = target + count * panel.pitch, panel.step_pitch, panel.step_stride
        while first < panel.step and position < panel.positions.value:
            run, piece = fast_divide(position, panel.pieces)
            within = i32(piece * panel.piece_bytes)
            to = i32(target + first * panel.pitch + run * panel.run_pitch + within)
            address = source + first * panel.stride + run * run_stride + piece * panel.piece_stride
            left = min(i32(nbytes - within), panel.piece_bytes) if run < runs else i32(0)
            if left == VECTOR_BYTES:
                self._copy_vectors(to, end, pitch, address, stride)
            else:
                while left > 0:
                    left = i32(left - self._size)
                    self._copy_elements(to + left, end, pitch, address + left, stride)
            position = i32(position + cuda.blockDim.x)

    @device
    def find_rows(
        self, offsets: Registers, panel: PanelParams, matrix: int, thread: int, threads: int, rows: int
    ) -> None:
        """The offset of each of a thread's groups, at K = 0. Past the panel's `rows` it reads the last again."""
        for i in unrolled(self.groups):
            row = min(self.row(i * self.group, thread, threads), i32((rows - 1) & -self.group))
            pitch = self._size if self._transposed else panel.run_pitch
            offsets[i] = panel.start + matrix * panel.matrix_pitch + row * pitch

    @device
    def load_fragment(self, values: Registers, base: int, offsets: Registers, panel: PanelParams, k: int) -> None:
        """Value `self.index(i, s)` is that of the thread's row `i`, at `k + s`."""
        for i in unrolled(self.rows * self.k_step // self.vector.count):
            first = i * self.vector.count
            if self._transposed:
                row, within = first % self.rows, (k + first // self.rows) * panel.run_pitch
            else:
                row, within = first // self.k_step, (k + first % self.k_step) * self._size
            address = i32(i32(base + within) + offsets[row // self.group]) + row % self.group * self._size
            self.vector.load(part(values, first), address)

    @device
    def index(self, i: int, s: int) -> int:
        return s * self.rows + i if self._transposed else i * self.k_step + s

    @property
    def _transposed(self) -> bool:
        return self.layout.transposed

    @property
    def _flat(self) -> bool:
        return self.layout.flat

    @property
    def _size(self) -> int:
        return self.dtype.itemsize

    @property
    def _copy_elements(self) -> Callable[[int, int, int, int, int], None]:
        return _strided_copy(self._size, True)

    @property
    def _copy_vectors(self) -> Callable[[int, int, int, int, int], None]:
        return _strided_copy(VECTOR_BYTES, self.layout.cached)


Fragments = tuple[PanelParams, Registers]
"""A panel, and the offsets that `Panel.find_rows` gave a thread."""


@dataclass(frozen=True)
class ThreadTile(Static):
    """A thread's `a.rows` by `b.rows` of the result, in row-major order."""

    a: Panel
    b: Panel
    value: Any

    @property
    def count(self) -> int:
        return self.a.rows * self.b.rows

    @property
    def k_step(self) -> int:
        return self.a.k_step

    @device
    def accumulate(self, acc: Registers, base: int, a: Fragments, b: Fragments, k: int, this: int, slices: int) -> None:
        """Add the products of `this` one of `slices` that take `k` in turn: by steps, and the rest singly."""
        k0 = i32(this * self.k_step)
        while k0 <= i32(k - self.k_step):
            self._step(acc, base, a, b, k0)
            k0 = i32(k0 + slices * self.k_step)
        if self.k_step > 1:
            k0 = i32((k & -self.k_step) + this)
            while k0 < k:
                self._single._step(acc, base, a, b, k0)
                k0 = i32(k0 + slices)

    @device
    def _step(self, acc: Registers, base: int, a: Fragments, b: Fragments, k0: int) -> None:
        a_frag = registers(self.a.rows * self.k_step, self.a.vector.value)
        b_frag = registers(self.b.rows * self.k_step, self.b.vector.value)
        self.a.load_fragment(a_frag, base, a[1], a[0], k0)
        self.b.load_fragment(b_frag, base, b[1], b[0], k0)
        for s in unrolled(self.k_step):
            for i in unrolled(self.a.rows):
                for j in unrolled(self.b.rows):
                    product = self.value(a_frag[self.a.index(i, s)]) * self.value(b_frag[self.b.index(j, s)])
                    acc[i * self.b.rows + j] += product

    @property
    def _single(self) -> "ThreadTile":
        return ThreadTile(replace(self.a, k_step=1), replace(self.b, k_step=1), self.value)
