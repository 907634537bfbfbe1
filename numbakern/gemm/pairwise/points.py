"""Reading points of any dtype, layout or quantized format, and rounding them to float16, a vector at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numbakern.base.dtypes import FLOAT16, FLOAT32, FLOAT64, DType
from numbakern.compiler.language import Registers, Static, at, device, f32, f64, i32, registers, u32, unrolled
from numbakern.gemm.pairwise.nearest_params import LARGEST_HALF, VECTOR, ExactTraits, PointsParams, PointsTraits
from numbakern.ptx import exact, memory
from numbakern.ptx.arithmetic import maximum, minimum
from numbakern.ptx.convert import unpack_float16_wide
from numbakern.ptx.warp import LANES, shfl
from numbakern.quantization.decoder import Decoder
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.reductions import add, larger

Direction = tuple[float, float]
"""A point's largest magnitude, and the inverse of its norm once it is divided by that."""

_halves, _float64 = Elements(FLOAT16, VECTOR), Elements(FLOAT64)
_shfl_xor = shfl("bfly", 2)


def _over_lanes(combine: Any) -> Any:
    @device
    def reduce(value: float, lanes: int) -> float:
        """An all-reduce in float64 over each group of `lanes`, a power of two that is known only at run time."""
        mine, other, mask = registers(1, f64), registers(1, f64), i32(1)
        mine[0] = value
        while mask < lanes:
            _shfl_xor(other, mine, mask)
            mine[0], mask = combine(mine[0], other[0]), i32(2 * mask)
        return mine[0]

    return reduce


sum_over_lanes, max_over_lanes = _over_lanes(add), _over_lanes(larger)


def warp_median(dtype: DType) -> Callable[[float], float]:
    """`median(value)` of the lanes' values, with NaN as the largest. It is 0 where it would not be finite."""
    kind, shfl_idx = dtype.type, shfl("idx", dtype.itemsize // 4)

    @device
    def median(value: float) -> float:
        mine, other, below = registers(1, kind), registers(1, kind), i32(0)
        mine[0] = value if value == value else kind(math.inf)
        for source in unrolled(LANES):
            shfl_idx(other, mine, source)
            below = i32(below + (other[0] < mine[0]))
        middle = max_over_lanes(f64(mine[0]) if below <= LANES // 2 else -math.inf, LANES)
        return kind(middle if math.isfinite(middle) else 0.0)

    return median


@device
def scale_of(address: int) -> float:
    return _float64.read(address) if address else 1.0


@dataclass(frozen=True)
class Points(Static):
    """Gives `VECTOR` coordinates of a point as `work`, float32 or float64. Past the last they are zeros."""

    traits: PointsTraits
    work: DType

    @property
    def value(self) -> Any:
        return self.work.type

    @device
    def load(self, values: Registers, points: PointsParams, row: int, column: int) -> None:
        """`row` and `column`, a multiple of `VECTOR`, must lie inside the array."""
        if self._widens_halves:
            halves = registers(_halves.words, u32)
            _halves.fetch(halves, at(points.dense, row) + 2 * column)
            for i in unrolled(_halves.words):
                values[2 * i], values[2 * i + 1] = unpack_float16_wide(halves[i])
            return
        stored = registers(VECTOR, self._vector.value)
        if self._quantized:
            words = registers(self._decoder.words, u32)
            self._decoder.fetch(words, points.quantized, row, column)
            self._decoder.decode(stored, words, points.quantized, column)
        elif self._vectorized:
            self._vector.load(stored, at(points.dense, row) + column * self._vector.size)
        else:
            fill(stored, VECTOR, 0)
            for i in unrolled(VECTOR):
                if column + i < points.dimensions:
                    stored[i] = self._vector.read(at(points.dense, row, column + i))
        for i in unrolled(VECTOR):
            values[i] = stored[i]

    @device
    def prefetch(self, points: PointsParams, row: int, member: int, lanes: int) -> None:
        """Ask L2 for a dense point, or for a `member`'s share of it."""
        if not self._quantized:
            column = i32(member * self._line)
            while column < points.dimensions:
                memory.prefetch_to_l2(at(points.dense, row, column))
                column = i32(column + lanes * self._line)

    @device
    def direction(self, points: PointsParams, row: int, member: int, lanes: int) -> Direction:
        """Each `member` of a group of `lanes` takes a share of the vectors. `work` is float64."""
        values, largest, squares = registers(VECTOR, f64), 0.0, 0.0
        column = i32(member * VECTOR)
        while column < points.dimensions:
            self.load(values, points, row, column)
            for i in unrolled(VECTOR):
                largest = larger(largest, abs(values[i]))
            column = i32(column + lanes * VECTOR)
        largest, column = max_over_lanes(largest, lanes), i32(member * VECTOR)
        while column < points.dimensions:
            self.load_unit(values, points, row, column, (largest, 1.0))
            for i in unrolled(VECTOR):
                squares += values[i] * values[i]
            column = i32(column + lanes * VECTOR)
        return largest, 1.0 / math.sqrt(sum_over_lanes(squares, lanes))

    @device
    def load_unit(self, values: Registers, points: PointsParams, row: int, column: int, direction: Direction) -> None:
        """The unit vector's coordinates. The division gives multiples of one point the same bits, at any magnitude."""
        self.load(values, points, row, column)
        for i in unrolled(VECTOR):
            values[i] = exact.multiply_float64(values[i] / direction[0], direction[1])

    @device
    def transform(self, values: Registers, centre: int, column: int, factor: float) -> None:
        """`(values - centre) * factor`. `centre` may be null."""
        if centre:
            origin = registers(VECTOR, self.value)
            self._centre.load(origin, centre + column * self._centre.size)
            for i in unrolled(VECTOR):  # fused with a quantized value's product, it would be of another point
                values[i] = exact.add(values[i], -origin[i]) if self._single else values[i] - origin[i]
        for i in unrolled(VECTOR):
            values[i] *= factor

    @device
    def to_halves(self, words: Registers, values: Registers) -> None:
        """Clamp to float16's range, NaN too, and round. Clamping brings no two points further apart."""
        clamped = registers(VECTOR, f32)
        for i in unrolled(VECTOR):
            clamped[i] = maximum(minimum(f32(values[i]), f32(LARGEST_HALF)), f32(-LARGEST_HALF))
        _halves.pack(words, clamped)

    @property
    def _vector(self) -> Elements:
        return Elements(self.traits.dtype, VECTOR)

    @property
    def _line(self) -> int:
        """The coordinates that L2 fetches together."""
        return 64 // self.traits.dtype.itemsize

    @property
    def _centre(self) -> Elements:
        return Elements(self.work, VECTOR)

    @property
    def _widens_halves(self) -> bool:
        return self.traits.vectorized and (self.traits.dtype, self.work) == (FLOAT16, FLOAT64)

    @property
    def _single(self) -> bool:
        return self.work == FLOAT32

    @property
    def _vectorized(self) -> bool:
        return self.traits.vectorized

    @property
    def _quantized(self) -> bool:
        return self.traits.codes is not None

    @property
    def _decoder(self) -> Decoder:
        assert self.traits.codes is not None
        return Decoder(self.traits.codes)


@dataclass(frozen=True)
class Pairs(Static):
    """The *exact key* of a pair, term by term: `‖x - y‖²`, `‖x̂ - ŷ‖²` for the cosine, or `-x·y`. The least is best."""

    traits: ExactTraits
    work: DType

    @device
    def x_direction(self, x: PointsParams, row: int, member: int, lanes: int) -> Direction:
        return self.x.direction(x, row, member, lanes) if self._cosine else (1.0, 1.0)

    @device
    def y_direction(self, y: PointsParams, row: int, member: int, lanes: int) -> Direction:
        return self.y.direction(y, row, member, lanes) if self._cosine else (1.0, 1.0)

    @device
    def load(
        self,
        a: Registers,
        b: Registers,
        x: PointsParams,
        y: PointsParams,
        rows: tuple[int, int],
        column: int,
        directions: tuple[Direction, Direction],
    ) -> None:
        if self._cosine:
            self.x.load_unit(a, x, rows[0], column, directions[0])
            self.y.load_unit(b, y, rows[1], column, directions[1])
        else:
            self.x.load(a, x, rows[0], column)
            self.y.load(b, y, rows[1], column)

    @device
    def empty_sum(self, x: PointsParams) -> float:
        """Points with no coordinates have no direction."""
        return math.nan if self._cosine and x.dimensions == 0 else 0.0

    @device
    def add_term(self, total: float, a: float, b: float) -> float:
        return total - a * b if self._dot else total + (a - b) * (a - b)

    @device
    def distance(self, key: float, take_root: int) -> float:
        if self._dot:
            return 0.0 - key
        if self._cosine:
            return 2.0 if key > 4.0 else 0.5 * key
        return math.sqrt(key) if take_root else key

    @property
    def x(self) -> Points:
        return Points(self.traits.x, self.work)

    @property
    def y(self) -> Points:
        return Points(self.traits.y, self.work)

    @property
    def _cosine(self) -> bool:
        return self.traits.metric == "cosine"

    @property
    def _dot(self) -> bool:
        return self.traits.metric == "dot"
