"""The tiles that both chunked backward kernels work on: a warp's part of h or dh, and Mamba-3's rotated keys."""

from dataclasses import dataclass

from numba.cuda import libdevice

from numbakern.base import dtypes
from numbakern.compiler.language import Registers, Static, at, device, f32, i32, part, registers, u32, unrolled
from numbakern.compiler.parameters import Tensor4
from numbakern.ptx.arithmetic import opaque
from numbakern.ptx.sync import bar_sync
from numbakern.ptx.warp import LANES, lane, movmatrix, shfl_idx, shfl_xor, syncwarp
from numbakern.scans.linear_attention.access import Block, Run, first_checkpoint
from numbakern.scans.linear_attention.chunk_prepare import ROTATION_BARRIER, ChunkSmem
from numbakern.scans.linear_attention.chunk_tiles import FRAGMENT, QUAD, TILE, TokenTile, WarpState, fragment_offset
from numbakern.scans.linear_attention.layouts import (
    CHUNK,
    GROUP_PAIRS,
    HEAD_LANES,
    LANE_PAIRS,
    MATRIX_BYTES,
    checkpoint_planes,
)
from numbakern.scans.linear_attention.recurrence import Phases
from numbakern.scans.varlen import Varlen
from numbakern.tiles.elements import Elements, fill

_PLANE = Elements(dtypes.BFLOAT16, FRAGMENT)


@device
def transpose(words: Registers) -> None:
    """Transpose a warp's 16×16 matrix of halves."""
    words[0], words[3] = movmatrix(words[0]), movmatrix(words[3])
    words[1], words[2] = movmatrix(words[2]), movmatrix(words[1])


@dataclass(frozen=True)
class CheckpointedState(WarpState):
    """A warp's 16 rows or columns of h or dh, which the passes by values save and the pass by keys restores."""

    @property
    def planes(self) -> int:
        return checkpoint_planes(self.tile.dtype)

    @property
    def checkpoint_words(self) -> int:
        return 4 * self.planes * self.squares

    @device
    def decay(self, h: Registers, upper: float, lower: float) -> None:
        """Multiply by a factor for each of the thread's two rows."""
        for i in unrolled(self.H.count):
            h[i] *= lower if i & 2 else upper

    @device
    def save(self, h: Registers, checkpoints: Tensor4, index: int, head: int, row: int, dim_k: int) -> None:
        """Write 16 rows, so that `fetch` finds 16 columns. A square is kept as the lanes' fragments."""
        address = (
            opaque(at(checkpoints, index, head, 0, 0) + (row >> 4) * self.planes * MATRIX_BYTES) + fragment_offset()
        )
        low, high, words = TILE.registers(), TILE.registers(), registers(4, u32)
        for n in unrolled(self.squares):
            square = part(h, FRAGMENT * n)
            for plane in unrolled(self.planes):
                _PLANE.pack(words, low if plane else square)
                _PLANE.unpack(high, words)
                for i in unrolled(FRAGMENT):
                    low[i] = square[i] - high[i]
                transpose(words)
                if 16 * n < dim_k:
                    _PLANE.put(address + n * checkpoints.strides[2] + plane * MATRIX_BYTES, words)

    @device
    def fetch(self, words: Registers, checkpoints: Tensor4, index: int, head: int, key: int, dim_v: int) -> None:
        """Start the loads for `restore`."""
        address = opaque(at(checkpoints, index, head, key >> 4, 0)) + fragment_offset()
        fill(words, self.checkpoint_words, 0)
        for i in unrolled(self.planes * self.squares):
            if 16 * (i // self.planes) < dim_v:
                _PLANE.fetch(part(words, 4 * i), address + i * MATRIX_BYTES)

    @device
    def restore(self, h: Registers, words: Registers) -> None:
        low = TILE.registers()
        for n in unrolled(self.squares):
            _PLANE.unpack(part(h, FRAGMENT * n), part(words, 4 * self.planes * n))
            if self.planes > 1:
                _PLANE.unpack(low, part(words, 8 * n + 4))
                for i in unrolled(FRAGMENT):
                    h[FRAGMENT * n + i] += low[i]
            else:  # a state that starts as bits would stay in integer registers, to be moved in each iteration
                for i in unrolled(FRAGMENT):
                    h[FRAGMENT * n + i] += f32(0)


# Mamba-3's rotation of a chunk in shared memory.
#
# It serves calls with no state at either end. Only differences of phases matter then, so the backward pass by values
# counts them from 0 at the sequence's end. It leaves those at the start of each chunk for the other passes.
#
# One warp takes a chunk, and its pairs of keys in groups of 32. A lane has four pairs of four tokens.

LANE_TOKENS, LANE_KEYS = CHUNK * HEAD_LANES // LANES, 2 * LANE_PAIRS
_STORED, _PHASES = Run(dtypes.FLOAT32, LANE_PAIRS, vector=True), Phases(dtypes.FLOAT32)


@device
def lane_token(i: int) -> int:
    return i32((lane() >> 3) * LANE_TOKENS + i)


@device
def lane_pair(group: int) -> int:
    """The lane's first pair of a group."""
    return i32(GROUP_PAIRS * group + LANE_PAIRS * (lane() & HEAD_LANES - 1))


@device
def gather_dts(dts: Registers, dt: float) -> None:
    """Collect the Δ of the lane's tokens. Lane t has the `dt` of token t."""
    for i in unrolled(LANE_TOKENS):
        dts[i] = shfl_idx(dt, lane_token(i))


@device
def sum_over_tokens(sums: Registers, others: Registers, later: bool) -> None:
    """Sum over the lanes that have the same pairs. `others` gets the part of the earlier tokens, or the `later`."""
    fill(others, LANE_PAIRS, f32(0))
    for level in unrolled(2):
        for j in unrolled(LANE_PAIRS):
            other = shfl_xor(sums[j], HEAD_LANES << level)
            sums[j] += other
            if (lane() & HEAD_LANES << level == 0) == later:
                others[j] += other


@device
def rotate_keys(keys: Registers, phase: Registers, sign: float) -> None:
    """Rotate a token's q and then its k, or their gradients."""
    for j in unrolled(LANE_PAIRS):
        cosine, sine = libdevice.fast_cosf(phase[j]), sign * libdevice.fast_sinf(phase[j])
        for which in unrolled(2):
            pair = part(keys, LANE_KEYS * which + 2 * j)
            pair[0], pair[1] = pair[0] * cosine - pair[1] * sine, pair[0] * sine + pair[1] * cosine


@device
def first_phases(phases: Tensor4, varlen: Varlen, block: Block) -> int:
    """The address of the phases of the segment's first chunk."""
    return at(
        phases,
        first_checkpoint(varlen, block.sequence, CHUNK) + (block.seqlen - block.remaining >> 4),
        block.head,
        0,
        0,
    )


@dataclass(frozen=True)
class Rotation(Static):
    """The lane's angles pass through registers as `words`: by group, and in each by token."""

    key_tile: TokenTile
    angle_tile: TokenTile
    queries: bool
    """Whether there is a tile of q beside that of k."""

    @property
    def groups(self) -> int:
        return self.angle_tile.columns // GROUP_PAIRS

    @property
    def words(self) -> int:
        return self.groups * LANE_TOKENS * self.angles.words

    @property
    def keys(self) -> Elements:
        return Elements(self.key_tile.dtype, LANE_KEYS, "shared")

    @property
    def angles(self) -> Elements:
        return Elements(self.angle_tile.dtype, LANE_PAIRS, "shared")

    @property
    def global_angles(self) -> Run:
        return Run(self.angle_tile.dtype, LANE_PAIRS, vector=True)

    @device
    def store_angles(self, tile: int, words: Registers) -> None:
        for group in unrolled(self.groups):
            for i in unrolled(LANE_TOKENS):
                self.angles.put(self._angle_at(tile, group, i), self.words_of(words, group, i))

    @device
    def load_angles(self, words: Registers, tile: int) -> None:
        for group in unrolled(self.groups):
            for i in unrolled(LANE_TOKENS):
                self.angles.fetch(self.words_of(words, group, i), self._angle_at(tile, group, i))

    @device
    def fetch_phases(self, phases: Registers, address: int, pairs: int) -> None:
        for group in unrolled(self.groups):
            pair = lane_pair(group)
            _STORED.load(part(phases, LANE_PAIRS * group), address + 4 * pair, 0, i32(pairs - pair))

    @device
    def cumsum(self, within: Registers, angle_sum: Registers, words: Registers, dts: Registers, group: int) -> None:
        """Sum the angles from the chunk's start: `within` to each of the lane's tokens, and `angle_sum` to its end."""
        angles, earlier = registers(LANE_PAIRS, f32), registers(LANE_PAIRS, f32)
        fill(angle_sum, LANE_PAIRS, f32(0))
        for i in unrolled(LANE_TOKENS):
            self.angles.unpack(angles, self.words_of(words, group, i))
            for j in unrolled(LANE_PAIRS):
                angle_sum[j] += angles[j] * dts[i]
                within[LANE_PAIRS * i + j] = angle_sum[j]
        sum_over_tokens(angle_sum, earlier, False)
        for i in unrolled(LANE_TOKENS * LANE_PAIRS):
            within[i] += earlier[i % LANE_PAIRS]

    @device
    def rotate(self, q: int, k: int, words: Registers, dts: Registers, phases: Registers) -> None:
        """Rotate the tiles in place, from the `phases` at the chunk's start."""
        within, angle_sum = registers(LANE_TOKENS * LANE_PAIRS, f32), registers(LANE_PAIRS, f32)
        for group in unrolled(self.groups):
            self.cumsum(within, angle_sum, words, dts, group)
            self._rotate_group(q, k, group, part(phases, LANE_PAIRS * group), within)
        syncwarp()

    @device
    def rotate_from_end(
        self,
        smem: ChunkSmem,
        slot: int,
        chunk: int,
        words: Registers,
        dts: Registers,
        phases: Registers,
        target: int,
        pairs: int,
    ) -> None:
        """`rotate` for all the producers together, which take `phases` back over their chunks, last first.

        Of the phases at the start of the warp's `chunk`, the first `pairs` are written to `target`.
        """
        within, angle_sum = registers(LANE_TOKENS * LANE_PAIRS, f32), registers(LANE_PAIRS, f32)
        start = registers(LANE_PAIRS, f32)
        for group in unrolled(self.groups):
            pair, phase = lane_pair(group), part(phases, LANE_PAIRS * group)
            self.cumsum(within, angle_sum, words, dts, group)
            if lane() < HEAD_LANES:
                QUAD.store(smem.workspace(chunk) + smem.angle_sums + 4 * pair, angle_sum)
            bar_sync(ROTATION_BARRIER, LANES * smem.chunks)
            for other in unrolled(smem.chunks):
                QUAD.load(angle_sum, smem.workspace(other) + smem.angle_sums + 4 * pair)
                for j in unrolled(LANE_PAIRS):
                    phase[j] -= angle_sum[j]
                    start[j] = phase[j] if other == 0 or other == chunk else start[j]
            for j in unrolled(LANE_PAIRS):
                phase[j] = _PHASES.wrap(phase[j])
            _STORED.store(target + 4 * pair, 0, i32(pairs - pair if lane() < HEAD_LANES else 0), start)
            self._rotate_group(i32(slot + smem.q), i32(slot + smem.k), group, start, within)
        syncwarp()

    @device
    def _rotate_group(self, q: int, k: int, group: int, start: Registers, within: Registers) -> None:
        keys, column = registers(2 * LANE_KEYS, f32), i32(2 * lane_pair(group))
        if self._narrow and column >= self.key_tile.columns:
            return
        fill(keys, 2 * LANE_KEYS, f32(0))
        for i in unrolled(LANE_TOKENS):
            offset = self.key_tile.address(0, lane_token(i), column)
            for which in unrolled(1 + self.queries):
                self.keys.load(part(keys, LANE_KEYS * which), offset + (q if which else k))
            for j in unrolled(LANE_PAIRS):
                within[LANE_PAIRS * i + j] += start[j]
            rotate_keys(keys, part(within, LANE_PAIRS * i), f32(1))
            for which in unrolled(1 + self.queries):
                self.keys.store(offset + (q if which else k), part(keys, LANE_KEYS * which))

    @device
    def _angle_at(self, tile: int, group: int, i: int) -> int:
        return self.angle_tile.address(tile, lane_token(i), lane_pair(group))

    @device
    def words_of(self, words: Registers, group: int, i: int) -> Registers:
        return part(words, (LANE_TOKENS * group + i) * self.angles.words)

    @property
    def _narrow(self) -> bool:
        """Whether the tiles end within a group."""
        return self.key_tile.columns < 2 * self.angle_tile.columns
