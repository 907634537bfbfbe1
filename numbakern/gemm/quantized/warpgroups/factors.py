"""What turns a group's sum of raw products into its sum of values."""

from dataclasses import dataclass

from numba import cuda

from numbakern.base.dtypes import FLOAT32
from numbakern.compiler.language import Registers, Static, device, f32, i32, part, registers, shared_memory, unrolled
from numbakern.gemm.params import EpilogueParams
from numbakern.gemm.quantized.plans.raw import RawVariant
from numbakern.gemm.quantized.plans.unpacking import SHARED_STEPS
from numbakern.gemm.quantized.problem import STEP
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import lane, syncwarp
from numbakern.quantization.decoder import Decoder
from numbakern.quantization.source import Source
from numbakern.tiles.elements import Elements

_four = Elements(FLOAT32, 4, "shared")


@dataclass(frozen=True)
class Factors(Static):
    """Four lanes share two rows that are 8 apart. Each fetches the scales of one run of K, for all four.

    They meet in a *table* in the warp's own shared memory. For each row, a group has a scale there, and its minimum if
    the format has one, or else its zero point.
    """

    variant: RawVariant
    hints: str = ""

    @property
    def decoder(self) -> Decoder:
        return Decoder(self.variant.decoding, self.hints)

    @property
    def words(self) -> int:
        return 2 * self.decoder.words

    @property
    def steps(self) -> int:
        """That a table covers."""
        return 4 * self.decoder.count // STEP

    @property
    def pass_bytes(self) -> int:
        return self.variant.table_bytes * SHARED_STEPS // self.steps

    @device
    def fetch(self, words: Registers, source: Source, to: EpilogueParams, row: int, step: int) -> None:
        """Past an edge, the last scales stand in, and `x` is zero."""
        count = self.decoder.count
        column = min(i32(step * STEP + (lane() & 3) * count), i32(source.columns - 1 & -count))
        for line in unrolled(2):
            inside = min(i32(row + 8 * line), i32(to.n - 1))
            self.decoder.fetch_packed_scales(part(words, line * self.decoder.words), source, inside, column)

    @device
    def write(self, words: Registers) -> int:
        """Returns the address of this lane's rows in the table."""
        four, table = registers(4, f32), i32(shared_memory() + self._start + (cuda.threadIdx.x >> 5) * self._nbytes)
        table = i32(table + (lane() >> 2) * _four.nbytes)
        for line in unrolled(2):
            self.decoder.spread_scales(part(words, line * self.decoder.words))
        syncwarp()
        for group in unrolled(self.decoder.pieces):
            for line in unrolled(2):
                own = part(words, line * self.decoder.words)
                scale, least = self.decoder.affine(own, group)
                zero = self.decoder.zero_point(own, group) * self._zero_factor
                four[2 * line], four[2 * line + 1] = scale, least if self.decoder.has_minimum else zero
            _four.store(table + self._offset(lane() & 3, group), four)
        syncwarp()
        return table

    @device
    def read(self, four: Registers, table: int, within: int, group: int) -> None:
        """`table` moves on by `pass_bytes` for each pass. `group` counts from the start of the pass's step `within`."""
        run, place = divide(within * self._groups + group, self.decoder.pieces)
        _four.load(four, table + self._offset(run, place))

    @device
    def _offset(self, run: int, group: int) -> int:
        return i32(run * (self._nbytes // 4) + group * 8 * _four.nbytes)

    @property
    def _nbytes(self) -> int:
        return self.variant.table_bytes

    @property
    def _start(self) -> int:
        return self.variant.factors_at

    @property
    def _groups(self) -> int:
        return self.variant.layout.groups

    @property
    def _zero_factor(self) -> float:
        return f32(1 / self.variant.decoding.format.gain)
