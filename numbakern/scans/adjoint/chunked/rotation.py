"""Mamba-3's rotation of a chunk in shared memory, by one warp, for calls with no state at either end.

Only differences of phases matter then, so the backward pass by rows counts them from 0 at the sequence's end. It
leaves those at the start of each chunk for the other passes.

The pairs of keys are taken in groups of 32. A team of lanes has four of the chunk's tokens, and a lane four pairs.
"""

from dataclasses import dataclass

from numba.cuda import libdevice

from numbakern.base import dtypes
from numbakern.compiler.language import Registers, Static, device, f32, i32, part, registers, unrolled
from numbakern.ptx.sync import bar_sync
from numbakern.ptx.warp import LANES, lane, shfl_idx, shfl_xor, syncwarp
from numbakern.scans.adjoint.chunked.layout import GROUP_PAIRS
from numbakern.scans.adjoint.frame import LANE_PAIRS, TEAM
from numbakern.scans.adjoint.spans import first_slot
from numbakern.scans.chunked.layout import CHUNK
from numbakern.scans.chunked.tiles import QUAD, Chunk, TokenTile
from numbakern.scans.recurrent.access import Place, Run, at
from numbakern.scans.recurrent.parameters import Tensor
from numbakern.scans.recurrent.phases import Phases
from numbakern.scans.varlen import Varlen
from numbakern.tiles.elements import Elements, fill

TEAM_TOKENS, LANE_KEYS = CHUNK * TEAM // LANES, 2 * LANE_PAIRS
CHUNK_WARPS = 1
"""The name of the barrier between the warps that have a chunk each."""
_STORED, _PHASES = Run(dtypes.FLOAT32, LANE_PAIRS, vector=True), Phases(dtypes.FLOAT32)


@device
def own_token(i: int) -> int:
    return i32((lane() >> 3) * TEAM_TOKENS + i)


@device
def own_pair(group: int) -> int:
    """The lane's first."""
    return i32(GROUP_PAIRS * group + LANE_PAIRS * (lane() & TEAM - 1))


@device
def own_steps(steps: Registers, step: float) -> None:
    """Lane t has the `step` of token t."""
    for i in unrolled(TEAM_TOKENS):
        steps[i] = shfl_idx(step, own_token(i))


@device
def add_over_teams(totals: Registers, others: Registers, later: bool) -> None:
    """Sum the lane's `totals` over the warp's teams. `others` gets the part of the earlier teams, or the `later`."""
    fill(others, LANE_PAIRS, f32(0))
    for level in unrolled(2):
        for j in unrolled(LANE_PAIRS):
            other = shfl_xor(totals[j], TEAM << level)
            totals[j] += other
            if (lane() & TEAM << level == 0) == later:
                others[j] += other


@device
def rotate_keys(keys: Registers, phase: Registers, sign: float) -> None:
    """A token's q and then its k, or their gradients."""
    for j in unrolled(LANE_PAIRS):
        cosine, sine = libdevice.fast_cosf(phase[j]), sign * libdevice.fast_sinf(phase[j])
        for which in unrolled(2):
            pair = part(keys, LANE_KEYS * which + 2 * j)
            pair[0], pair[1] = pair[0] * cosine - pair[1] * sine, pair[0] * sine + pair[1] * cosine


@device
def first_phases(phases: Tensor, varlen: Varlen, place: Place) -> int:
    """The address of those of the segment's first chunk."""
    return at(phases, first_slot(varlen, place.sequence, CHUNK) + (place.total - place.left >> 4), place.head, 0, 0)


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
        return self.groups * TEAM_TOKENS * self.angles.words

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
    def put_angles(self, tile: int, words: Registers) -> None:
        for group in unrolled(self.groups):
            for i in unrolled(TEAM_TOKENS):
                self.angles.put(self._angle_at(tile, group, i), self.words_of(words, group, i))

    @device
    def get_angles(self, words: Registers, tile: int) -> None:
        for group in unrolled(self.groups):
            for i in unrolled(TEAM_TOKENS):
                self.angles.fetch(self.words_of(words, group, i), self._angle_at(tile, group, i))

    @device
    def fetch_phases(self, phases: Registers, address: int, pairs: int) -> None:
        for group in unrolled(self.groups):
            pair = own_pair(group)
            _STORED.load(part(phases, LANE_PAIRS * group), address + 4 * pair, 0, i32(pairs - pair))

    @device
    def sweep(self, turned: Registers, total: Registers, words: Registers, steps: Registers, group: int) -> None:
        """The turn from the chunk's start to each of the lane's tokens, and to its end."""
        angles, earlier = registers(LANE_PAIRS, f32), registers(LANE_PAIRS, f32)
        fill(total, LANE_PAIRS, f32(0))
        for i in unrolled(TEAM_TOKENS):
            self.angles.unpack(angles, self.words_of(words, group, i))
            for j in unrolled(LANE_PAIRS):
                total[j] += angles[j] * steps[i]
                turned[LANE_PAIRS * i + j] = total[j]
        add_over_teams(total, earlier, False)
        for i in unrolled(TEAM_TOKENS * LANE_PAIRS):
            turned[i] += earlier[i % LANE_PAIRS]

    @device
    def turn(self, q: int, k: int, words: Registers, steps: Registers, phases: Registers) -> None:
        """Rotate the tiles in place, from the `phases` at the chunk's start."""
        turned, total = registers(TEAM_TOKENS * LANE_PAIRS, f32), registers(LANE_PAIRS, f32)
        for group in unrolled(self.groups):
            self.sweep(turned, total, words, steps, group)
            self._turn_group(q, k, group, part(phases, LANE_PAIRS * group), turned)
        syncwarp()

    @device
    def turn_back(
        self,
        chunk: Chunk,
        slot: int,
        own: int,
        words: Registers,
        steps: Registers,
        phases: Registers,
        target: int,
        pairs: int,
    ) -> None:
        """The same for all the preparing warps together, which take `phases` back over their chunks, last first.

        Of those at the start of the warp's `own` chunk, the first `pairs` are written to `target`.
        """
        turned, total = registers(TEAM_TOKENS * LANE_PAIRS, f32), registers(LANE_PAIRS, f32)
        start = registers(LANE_PAIRS, f32)
        for group in unrolled(self.groups):
            pair, phase = own_pair(group), part(phases, LANE_PAIRS * group)
            self.sweep(turned, total, words, steps, group)
            if lane() < TEAM:
                QUAD.store(chunk.workspace(own) + chunk.turned + 4 * pair, total)
            bar_sync(CHUNK_WARPS, LANES * chunk.chunks)
            for other in unrolled(chunk.chunks):
                QUAD.load(total, chunk.workspace(other) + chunk.turned + 4 * pair)
                for j in unrolled(LANE_PAIRS):
                    phase[j] -= total[j]
                    start[j] = phase[j] if other == 0 or other == own else start[j]
            for j in unrolled(LANE_PAIRS):
                phase[j] = _PHASES.wrap(phase[j])
            _STORED.store(target + 4 * pair, 0, i32(pairs - pair if lane() < TEAM else 0), start)
            self._turn_group(i32(slot + chunk.q), i32(slot + chunk.k), group, start, turned)
        syncwarp()

    @device
    def _turn_group(self, q: int, k: int, group: int, start: Registers, turned: Registers) -> None:
        keys, column = registers(2 * LANE_KEYS, f32), i32(2 * own_pair(group))
        if self._narrow and column >= self.key_tile.columns:
            return
        fill(keys, 2 * LANE_KEYS, f32(0))
        for i in unrolled(TEAM_TOKENS):
            offset = self.key_tile.address(0, own_token(i), column)
            for which in unrolled(1 + self.queries):
                self.keys.load(part(keys, LANE_KEYS * which), offset + (q if which else k))
            for j in unrolled(LANE_PAIRS):
                turned[LANE_PAIRS * i + j] += start[j]
            rotate_keys(keys, part(turned, LANE_PAIRS * i), f32(1))
            for which in unrolled(1 + self.queries):
                self.keys.store(offset + (q if which else k), part(keys, LANE_KEYS * which))

    @device
    def _angle_at(self, tile: int, group: int, i: int) -> int:
        return self.angle_tile.address(tile, own_token(i), own_pair(group))

    @device
    def words_of(self, words: Registers, group: int, i: int) -> Registers:
        return part(words, (TEAM_TOKENS * group + i) * self.angles.words)

    @property
    def _narrow(self) -> bool:
        """Whether the tiles end within a group."""
        return self.key_tile.columns < 2 * self.angle_tile.columns
