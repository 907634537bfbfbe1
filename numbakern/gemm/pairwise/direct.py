"""A warp's tile of distances, term by term from the packed points.

    s = Σ_k (x_k - y_k)²,  or  Σ_k x_k y_k          then the distance is √s, s or s / 2

No square cancels, wherever the points lie; dot.py sums the products of float32, which do. float32 adds 32 terms at a
time, and then their sums. An entry is *doubtful* if its `s` cannot be trusted, and is then computed again in float64.
Here that takes an overflow or an underflow.
"""

import math
from dataclasses import dataclass

from numbakern.base.dtypes import FLOAT32
from numbakern.compiler.language import Registers, Static, at, device, f32, f64, i32, i64, part, registers, unrolled
from numbakern.gemm.pairwise.params import CHUNK, Metric, Packed
from numbakern.ptx import exact
from numbakern.ptx.arithmetic import minimum, rsqrt
from numbakern.ptx.bits import clz64
from numbakern.ptx.warp import vote_any
from numbakern.tiles.accumulator import Accumulator, fragment_column, fragment_row
from numbakern.tiles.elements import Elements

UNDERFLOW = f32(2.0**-90)
"""A sum of squares above it has lost nothing that counts to underflow."""
_RUN = 8
"""The chunks that float32 adds up before their sum joins the rest."""


@device
def _root(s: float) -> float:
    """The rounded square root of a float32 that is not doubtful. `sqrt.rn` takes these steps too, behind a branch."""
    inverse = rsqrt(s)
    estimate = exact.multiply(s, inverse)
    return exact.fma(exact.fma(-estimate, estimate, s), f32(0.5) * inverse, estimate)


@dataclass(frozen=True)
class Direct(Static):
    """`m0` and `n0` are the first row and column of the warp's tile. A set of entries is a bit mask in an int64."""

    tile: Accumulator
    metric: Metric
    dims: int = CHUNK
    """The coordinates of a chunk that are not padding."""

    @property
    def x_count(self) -> int:
        """The registers that `load_x` fills."""
        return self.tile.thread_rows * self._point_count

    @device
    def load_x(self, x: Registers, points: Packed, m0: int, chunk: int) -> None:
        """One chunk of each of the thread's rows."""
        for slot in unrolled(self.tile.thread_rows):
            self.load(part(x, slot * self._point_count), points.x, chunk, m0 + fragment_row(), 8 * slot)

    @device
    def add_chunk(self, s: Registers, x: Registers, points: Packed, n0: int, chunk: int, first: bool) -> None:
        """Add one chunk's terms to `s`, or overwrite it if they are the `first`."""
        y = registers(self._point_count, self.tile.value)
        for column in unrolled(self.tile.thread_columns):
            self.load(y, points.y, chunk, n0 + fragment_column(), self.tile.column_offset(column))
            for row in unrolled(self.tile.thread_rows):
                i = self.tile.index(row, column)
                for k in unrolled(self.dims):
                    term = self._term(part(x, row * self._point_count), y, k)
                    s[i] = term if first and k == 0 else s[i] + term

    @device
    def sums(self, s: Registers, points: Packed, m0: int, n0: int) -> None:
        """`s` over all the chunks."""
        self.tile.zero(s)
        if self._single:
            for start in range(0, points.chunks, _RUN):
                run = self.tile.registers()
                self.tile.zero(run)
                self._add_chunks(run, points, m0, n0, i32(start), i32(min(start + _RUN, points.chunks)))
                self.tile.add(s, run)
        else:
            self._add_chunks(s, points, m0, n0, i32(0), points.chunks)

    @device
    def doubtful(self, s: Registers) -> int:
        """The entries of `s` that have left float32's range. The whole warp must take part."""
        entries = i64(0)
        if self.has_doubts:
            least, most = s[0], f32(0)
            for i in unrolled(self.tile.count):
                least, most = minimum(least, s[i]), most + s[i]
            if vote_any(self._out_of_range(least) | (not most < f32(math.inf))):
                for i in unrolled(self.tile.count):
                    entries |= i64(self._out_of_range(s[i])) << i
        return entries

    @device
    def to_distances(self, s: Registers) -> None:
        for i in unrolled(self.tile.count):
            if self._single and self._euclidean:
                s[i] = _root(s[i])
            else:
                s[i] = self._distance(s[i], self.tile.value(0.5), self.tile.value(2))

    @device
    def recompute(self, distances: Registers, entries: int, points: Packed, m0: int, n0: int) -> None:
        """Each lane computes its `entries` in float64, one at a time. The whole warp must take part."""
        while vote_any(entries != 0):
            if entries != 0:
                entry = i32(63 - clz64(entries))
                entries ^= i64(1) << entry
                distance = self._exact(points, m0 + self.tile.row(entry), n0 + self.tile.column(entry))
                for i in unrolled(self.tile.count):
                    distances[i] = distance if i == entry else distances[i]

    @device
    def _add_chunks(self, s: Registers, points: Packed, m0: int, n0: int, chunk: int, end: int) -> None:
        x = registers(self.x_count, self.tile.value)
        while chunk < end:
            self.load_x(x, points, m0, chunk)
            self.add_chunk(s, x, points, n0, chunk, False)
            chunk = i32(chunk + 1)

    @device
    def _exact(self, points: Packed, row: int, column: int) -> float:
        s, x, y = 0.0, registers(self._point_count, f64), registers(self._point_count, f64)
        narrow = registers(2 * self._point_count, self.tile.value)
        for chunk in range(points.chunks):
            self.load(narrow, points.x, chunk, row, 0)
            self.load(part(narrow, self._point_count), points.y, chunk, column, 0)
            for k in unrolled(self._point_count):
                x[k], y[k] = narrow[k], narrow[self._point_count + k]
            for k in unrolled(self.dims):
                s += self._term(x, y, k)
        return self.tile.value(self._distance(s, 0.5, 2.0))

    @device
    def load(self, values: Registers, packed: object, chunk: int, point: int, offset: int) -> None:
        """One chunk of a point, and then its low part. The constant `offset` is added to `point` for free."""
        for which in unrolled(self._parts):
            address = at(packed, chunk, which) + point * self._vector.nbytes
            self._vector.load(part(values, which * CHUNK), address + offset * self._vector.nbytes)

    @device
    def _term(self, x: Registers, y: Registers, k: int) -> float:
        if self._dot:
            return x[k] * y[k]
        difference = x[k] - y[k]
        if self._parts == 2:
            difference += x[CHUNK + k] - y[CHUNK + k]
        return difference * difference

    @device
    def _distance(self, s: float, half: float, two: float) -> float:
        if self._euclidean:
            return math.sqrt(s)
        if self._cosine:
            return two if half * s > two else half * s
        return s

    @device
    def _out_of_range(self, s: float) -> bool:
        return (s < UNDERFLOW) | (s == f32(math.inf))

    @property
    def _dot(self) -> bool:
        return self.metric.name == "dot"

    @property
    def _euclidean(self) -> bool:
        return self.metric.name == "euclidean"

    @property
    def _cosine(self) -> bool:
        return self.metric.name == "cosine"

    @property
    def _parts(self) -> int:
        return self.metric.parts

    @property
    def _single(self) -> bool:
        return self.metric.dtype == FLOAT32

    @property
    def has_doubts(self) -> bool:
        return self._single and self._euclidean

    @property
    def _point_count(self) -> int:
        return CHUNK * self._parts

    @property
    def _vector(self) -> Elements:
        return Elements(self.metric.dtype, CHUNK)
