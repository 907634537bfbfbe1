"""The Hopper kernel's epilogue, for a warp's chunk of 16 rows, with few and early loads of bias and residual."""

from collections.abc import Callable
from dataclasses import dataclass

from numbakern.compiler.language import Registers, Static, device, part, registers, u32, unrolled
from numbakern.gemm.epilogue import Epilogue
from numbakern.gemm.params import EpilogueConfig, EpilogueParams
from numbakern.ptx.warp import lane, shfl
from numbakern.tiles.elements import Elements
from numbakern.tiles.wgmma import TmaStore


@dataclass(frozen=True)
class StripEpilogue(Static):
    """`fetch` a chunk's terms as they lie in memory, and `apply` them later.

    A lane fetches one pair of the bias, and pieces of 16 bytes of the residual. Unless `finish.coalesced`, nothing is
    fetched, and each lane reads the terms of its own values when it needs them.
    """

    finish: EpilogueConfig
    outlet: TmaStore

    @property
    def words(self) -> int:
        """That a lane fetches for one chunk."""
        return max(self._bias_words + 4 * self._pieces, 1)

    @device
    def fetch(self, words: Registers, to: EpilogueParams, batch: int, row: int, column: int) -> None:
        if self._bias_words > 0:
            self._bias.fetch(words, self._pairs.clamped(to.bias, self._bias, to, batch, 0, column + 2 * lane()))
        if self._pieces > 0:
            for i in unrolled(self._pieces):
                down, across = self.outlet.vector(i)
                address = self._pairs.clamped(to.residual, self._piece, to, batch, row + down, column + across)
                self._piece.fetch(part(words, self._bias_words + 4 * i), address)

    @device
    def apply(
        self,
        values: Registers,
        words: Registers,
        buffer: int,
        turn: int,
        to: EpilogueParams,
        corner: tuple[int, int, int],
    ) -> None:
        """Finish a chunk in place. `buffer` and `turn` are those of its store, and `corner` is (batch, row, column)."""
        if self._coalesced:
            if self._pieces > 0:  # this comes first, as its branch keeps the assembler from putting off the loads
                self.outlet.to_accumulator_order(buffer, turn, part(words, self._bias_words))
            self._activate(values, words, to)
            if self._pieces > 0:
                self._add_residual(values, part(words, self._bias_words), to)
        elif not self._pairs.is_identity:
            for i in unrolled(self.outlet.count // 2):
                down, across = (lane() >> 2) + 8 * (i & 1), 8 * (i >> 1) + 2 * (lane() & 3)
                self._pairs.apply(part(values, 2 * i), to, corner[0], corner[1] + down, corner[2] + across)

    @device
    def _activate(self, values: Registers, words: Registers, to: EpilogueParams) -> None:
        for i in unrolled(self.outlet.count // 4):
            bias = registers(2, self._pairs.value)
            if self._bias_words > 0:
                own, unpacked = registers(self._bias_words, u32), registers(2, self._bias.value)
                self._shfl_idx(own, words, 4 * i + (lane() & 3))
                self._bias.unpack(unpacked, own)
                bias[0], bias[1] = unpacked[0], unpacked[1]
            for j in unrolled(4):
                values[4 * i + j] = self._pairs.activated(values[4 * i + j], bias[j & 1], to)

    @device
    def _add_residual(self, values: Registers, words: Registers, to: EpilogueParams) -> None:
        residual = registers(8, self._piece.value)
        for i in unrolled(self._pieces):
            self._piece.unpack(residual, part(words, 4 * i))
            for j in unrolled(8):
                values[8 * i + j] = self._pairs.with_residual(values[8 * i + j], residual[j], to)

    @property
    def _coalesced(self) -> bool:
        return self.finish.coalesced

    @property
    def _pairs(self) -> Epilogue:
        return Epilogue(self.finish, 2)

    @property
    def _bias_words(self) -> int:
        return self._bias.words if self._coalesced and self.finish.bias is not None else 0

    @property
    def _pieces(self) -> int:
        return self.outlet.count // 8 if self._coalesced and self.finish.residual is not None else 0

    @property
    def _bias(self) -> Elements:
        assert self.finish.bias is not None
        return Elements(self.finish.bias, 2)

    @property
    def _piece(self) -> Elements:
        assert self.finish.residual is not None
        return Elements(self.finish.residual, 8)

    @property
    def _shfl_idx(self) -> Callable[[Registers, Registers, int], None]:
        return shfl("idx", self._bias_words)
