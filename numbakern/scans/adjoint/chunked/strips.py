"""A warp's strip of a state or of its gradient: 16 rows, or 16 columns, as accumulators."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from numbakern.base import dtypes
from numbakern.compiler.language import Registers, Static, device, f32, i32, part, registers, u32, unrolled
from numbakern.ptx import mma
from numbakern.ptx.arithmetic import opaque
from numbakern.ptx.warp import lane, movmatrix, vote_any
from numbakern.scans.adjoint.chunked.layout import planes
from numbakern.scans.chunked.layout import MATRIX_BYTES
from numbakern.scans.chunked.tiles import FRAGMENT, TokenTile
from numbakern.scans.recurrent.access import at
from numbakern.scans.recurrent.parameters import Tensor
from numbakern.tiles.elements import Elements, fill

_SHRINK, _GROW = f32(2.0**-24), f32(2.0**24)
_PLANE = Elements(dtypes.BFLOAT16, FRAGMENT)
_load_plain, _load_transposed = mma.ldmatrix(), mma.ldmatrix(transposed=True)


@device
def settled_shared(address: int) -> int:
    """Constants that are added to the result end up in the accesses themselves, not in the lane's own terms."""
    return i32(opaque(address))


@device
def transpose(words: Registers) -> None:
    """Of a warp's 16×16 matrix of half values."""
    words[0], words[3] = movmatrix(words[0]), movmatrix(words[3])
    words[1], words[2] = movmatrix(words[2]), movmatrix(words[1])


@dataclass(frozen=True)
class Strip(Static):
    """It is as long as the rows of `tile`, through which the tokens read and write it."""

    tile: TokenTile
    readers: int
    """How many tiles read it at once: 1 or 2."""

    @property
    def blocks(self) -> int:
        """Of 16×16."""
        return self.tile.columns // 16

    @property
    def count(self) -> int:
        return FRAGMENT * self.blocks

    @property
    def fragment(self) -> Elements:
        return Elements(self.tile.dtype, FRAGMENT)

    @property
    def planes(self) -> int:
        return planes(self.tile.dtype)

    @property
    def stored_words(self) -> int:
        return 4 * self.planes * self.blocks

    @device
    def read(self, seen: Registers, strip: Registers, first: int, second: int) -> None:
        """For each tile, a fragment of lines by tokens. A strip beyond float16 is read again, scaled down."""
        self._read(seen, strip, first, second, f32(1))
        if self.planes > 1:
            total, again = f32(0), registers(self.readers * FRAGMENT, f32)
            for i in unrolled(self.readers * FRAGMENT):
                total += seen[i]
            if vote_any(not math.isfinite(total)):
                self._read(again, strip, first, second, _SHRINK)
                for i in unrolled(self.readers * FRAGMENT):
                    seen[i] = seen[i] if math.isfinite(seen[i]) else again[i] * _GROW

    @device
    def write(self, strip: Registers, weights: Registers, tile: int) -> None:
        """Add each token's row of `tile`, times its column of the fragment `weights`."""
        lines, words = registers(4, u32), registers(4, u32)
        self.fragment.pack(lines, weights)
        own = settled_shared(self.tile.address(tile, lane() & 15, (lane() >> 4) * 8))
        for block in unrolled(self.blocks):
            _load_transposed(words, self.tile.address(own, 0, 16 * block))
            self.multiply(part(strip, FRAGMENT * block), lines, words)

    @device
    def decay(self, strip: Registers, upper: float, lower: float) -> None:
        """By a factor for each of the lane's two lines."""
        for i in unrolled(self.count):
            strip[i] *= lower if i & 2 else upper

    @device
    def multiply(self, total: Registers, a: Registers, b: Registers) -> None:
        """Of two 16×16 matrices."""
        self._step(total, a, b)
        self._step(part(total, 4), a, part(b, 2))

    @device
    def save(self, strip: Registers, checkpoints: Tensor, slot: int, head: int, row: int, keys: int) -> None:
        """Write a strip of rows, so that `fetch` finds strips of columns. A block is kept as the lanes' fragments."""
        address = opaque(at(checkpoints, slot, head, 0, 0) + (row >> 4) * self.planes * MATRIX_BYTES) + 16 * lane()
        rest, kept, words = registers(FRAGMENT, f32), registers(FRAGMENT, f32), registers(4, u32)
        for block in unrolled(self.blocks):
            own = part(strip, FRAGMENT * block)
            for plane in unrolled(self.planes):
                _PLANE.pack(words, rest if plane else own)
                _PLANE.unpack(kept, words)
                for i in unrolled(FRAGMENT):
                    rest[i] = own[i] - kept[i]
                transpose(words)
                if 16 * block < keys:
                    _PLANE.put(address + block * checkpoints.third + plane * MATRIX_BYTES, words)

    @device
    def fetch(self, words: Registers, checkpoints: Tensor, slot: int, head: int, key: int, values: int) -> None:
        """Start the loads for `restore`."""
        address = opaque(at(checkpoints, slot, head, key >> 4, 0)) + 16 * lane()
        fill(words, self.stored_words, 0)
        for i in unrolled(self.planes * self.blocks):
            if 16 * (i // self.planes) < values:
                _PLANE.fetch(part(words, 4 * i), address + i * MATRIX_BYTES)

    @device
    def restore(self, strip: Registers, words: Registers) -> None:
        rest = registers(FRAGMENT, f32)
        for block in unrolled(self.blocks):
            _PLANE.unpack(part(strip, FRAGMENT * block), part(words, 4 * self.planes * block))
            if self.planes > 1:
                _PLANE.unpack(rest, part(words, 8 * block + 4))
                for i in unrolled(FRAGMENT):
                    strip[FRAGMENT * block + i] += rest[i]
            else:  # a strip that starts as bits would stay in integer registers, to be moved at each turn of a loop
                for i in unrolled(FRAGMENT):
                    strip[FRAGMENT * block + i] += f32(0)

    @device
    def _read(self, seen: Registers, strip: Registers, first: int, second: int, shrink: float) -> None:
        lines, words, scaled = registers(4, u32), registers(4, u32), registers(FRAGMENT, f32)
        fill(seen, self.readers * FRAGMENT, f32(0))
        token, column = (lane() & 7) + (lane() >> 4) * 8, lane() & 8
        own = settled_shared(self.tile.address(first, token, column))
        for block in unrolled(self.blocks):
            if self.planes > 1:
                for i in unrolled(FRAGMENT):
                    scaled[i] = strip[FRAGMENT * block + i] * shrink
                self.fragment.pack(lines, scaled)
            else:  # a plain copy, too, would put the strip in integer registers
                self.fragment.pack(lines, part(strip, FRAGMENT * block))
            for reader in unrolled(self.readers):
                _load_plain(words, self.tile.address(own + reader * (second - first), 0, 16 * block))
                self.multiply(part(seen, FRAGMENT * reader), lines, words)

    @property
    def _step(self) -> Callable[..., None]:
        return mma.mma_sync(self.tile.dtype)
