"""Loading a thread's scales from global memory, ahead of the stages that need them, in the kernels that use TMA.

With `scale_acc` or `tile_scales`, each lane of a quad loads the scales of one of four K tiles, and the quad shuffles
them. Otherwise each lane loads its own, for one stage.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numbakern.compiler.language import Registers, Static, device, i32, part, registers, u32, unrolled
from numbakern.gemm.quantized.params import QUAD_K_TILES, THREAD_K, TILE_K, DequantTraits
from numbakern.ptx.warp import shfl
from numbakern.quantization.decoder import Decoder
from numbakern.quantization.params import CodeTraits, QTensor
from numbakern.tiles.accumulator import quad_lane

_shfl_word = shfl("idx", 1)


@dataclass(frozen=True)
class ScaleLoader(Static):
    dequant: DequantTraits
    tile_scales: CodeTraits | None
    """Given if all the scales of a K tile come *packed*, in a few wide loads."""
    slots: int
    stage_k_tiles: int
    weight_row: Callable[[Any, int], int]
    """`weight_row(place, slot)` is the number in the `QTensor` of one of the thread's `slots` rows."""
    high_codes: bool = False
    """Whether the high bits of 5-bit and 6-bit codes come with the scales."""

    @device
    def load(self, words: Registers, w: QTensor, place: Any, k_tile: int) -> None:
        """Those of `lookahead` K tiles. Past an edge the last scales stand in, and `x` is zero."""
        source = self._source
        for i in unrolled(self.words // source.words):
            k = (k_tile + i // self.slots) * TILE_K + quad_lane() * (TILE_K if self.by_quad else THREAD_K)
            row, column = self.weight_row(place, i % self.slots), min(i32(k), i32(w.columns - 1 & -source.vec_size))
            if self.packed:
                source.fetch_packed_scales(part(words, i * source.words), w, row, column)
            else:
                source.fetch_scales(part(words, i * source.words), w, row, column)
                if self.high_codes:
                    source.fetch_high_codes(part(words, i * source.words), w, row, column)

    @device
    def unpack(self, words: Registers, loaded: Registers, slot: int, holder: int) -> None:
        """Put a row's scales, from the packed K tile of the lane `holder`, among the `words` of its decoder."""
        tile, thread, packed = self._source, self._thread, part(loaded, slot * self._source.words)
        self._pick(part(words, thread.scales_at), part(packed, tile.scales_at), thread.format.scale_bytes, holder)
        if thread.format.has_zeros:
            self._pick(part(words, thread.zeros_at), part(packed, tile.zeros_at), thread.format.zeros_bytes, holder)
        if thread.words > thread.super_at:
            _shfl_word(part(words, thread.super_at), part(packed, tile.super_at), holder)

    @device
    def _pick(self, entries: Registers, packed: Registers, size: int, holder: int) -> None:
        word, other = registers(1, u32), registers(1, u32)
        first = quad_lane() * self._source.num_scales // 4 * size
        _shfl_word(word, packed, holder)
        for i in unrolled((self._source.num_scales * size - 1) // 4):
            _shfl_word(other, part(packed, i + 1), holder)
            word[0] = other[0] if first >> 2 > i else word[0]
        for i in unrolled(self._thread.num_scales):
            entries[i] = u32(word[0] >> 8 * ((first & 3) + i * size)) & u32((1 << 8 * size) - 1)

    @property
    def packed(self) -> bool:
        return self.tile_scales is not None

    @property
    def by_quad(self) -> bool:
        return self.dequant.scale_acc or self.packed

    @property
    def lookahead(self) -> int:
        return QUAD_K_TILES if self.by_quad else self.stage_k_tiles

    @property
    def words(self) -> int:
        """The registers that one `load` fills."""
        return self.slots * (1 if self.by_quad else self.stage_k_tiles) * self._source.words

    @property
    def _source(self) -> Decoder:
        return Decoder(self.tile_scales or self.dequant.codes)

    @property
    def _thread(self) -> Decoder:
        return Decoder(self.dequant.codes)
