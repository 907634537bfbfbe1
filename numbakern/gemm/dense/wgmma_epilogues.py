"""What becomes of the Hopper GEMM's accumulator: the sum over a cluster's splits, and the two kinds of epilogue."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from numbakern.base.dtypes import FLOAT32, DType
from numbakern.compiler.language import Registers, Static, at, device, f32, i32, part, registers, u32, unrolled
from numbakern.gemm.epilogue import Epilogue
from numbakern.gemm.params import EpilogueConfig, EpilogueParams
from numbakern.ptx import sync
from numbakern.ptx.arithmetic import divide, opaque, opaque_float
from numbakern.ptx.warp import LANES, WARPGROUP, lane, movmatrix, shfl, warp
from numbakern.tiles.accumulator import Accumulator, fragment_column, fragment_row, quad_lane
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.wgmma import TmaStore

Origin = tuple[int, int, int]
"""The matrix, row and column of the result at which a warp's tile, or one of its subtiles, starts."""

_shfl_bfly = shfl("bfly", 1)


@dataclass(frozen=True)
class AccumulatorStore(Static):
    """Stores `elements` straight from an accumulator of `dtype`.

    Were a float stored as it is, NVVM would carry the accumulator through the mainloop as integers. ptxas then either
    serializes the wgmmas, or copies registers that they are still writing.
    """

    elements: Elements
    dtype: DType

    @device
    def store(self, address: int, acc: Registers) -> None:
        values = registers(self.elements.count, f32) if self._floats else acc
        if self._floats:
            for i in unrolled(self.elements.count):
                values[i] = opaque_float(acc[i])
        self.elements.store(address, values)

    @property
    def _floats(self) -> bool:
        return bool(self.dtype == FLOAT32)


@dataclass(frozen=True)
class SubtileEpilogue(Static):
    """The epilogue of a warp's subtile, with few and early loads: `fetch` its raw terms, and `apply` them later.

    A lane fetches one pair of the bias, and 16-byte vectors of the residual. Unless `config.coalesced`, nothing is
    fetched, and each lane reads the terms of its own values when it needs them.
    """

    config: EpilogueConfig
    tma_store: TmaStore

    @property
    def pairs(self) -> Epilogue:
        return Epilogue(self.config, 2)

    @property
    def words(self) -> int:
        """The registers that a lane fetches for one subtile."""
        return max(self._bias_words + 4 * self._vectors, 1)

    @device
    def fetch(self, terms: Registers, subtile: int, out: EpilogueParams, origin: Origin) -> None:
        words, (batch, m0, n0) = part(terms, subtile * self.words), origin
        if self._bias_words > 0:
            self._bias.fetch(words, self.pairs.clamped(out.bias, self._bias, out, batch, 0, n0 + 2 * lane()))
        if self._vectors > 0:
            for i in unrolled(self._vectors):
                row, column = self.tma_store.vector(i)
                address = self.pairs.clamped(out.residual, self._residual, out, batch, m0 + row, n0 + column)
                self._residual.fetch(part(words, self._bias_words + 4 * i), address)

    @device
    def apply(
        self, values: Registers, words: Registers, buffer: int, store_iter: int, out: EpilogueParams, origin: Origin
    ) -> None:
        """Apply the epilogue in place. `buffer` and `store_iter` are those of the subtile's TMA store."""
        if self._coalesced:
            if self._vectors > 0:  # this comes first, as its branch keeps the assembler from putting off the loads
                self.tma_store.to_accumulator_order(buffer, store_iter, part(words, self._bias_words))
            self._activate(values, words, out)
            if self._vectors > 0:
                self._add_residual(values, part(words, self._bias_words), out)
        elif not self.pairs.is_identity:
            for i in unrolled(self._tile.count // 2):
                row, column = self._tile.slot_row(i & 1), self._tile.slot_column(i & -2)
                self.pairs.apply(part(values, 2 * i), out, origin[0], origin[1] + row, origin[2] + column)

    @device
    def apply_glu(self, gate: Registers, up: Registers, out: EpilogueParams, origin: Origin) -> None:
        for i in unrolled(self._tile.count // 2):
            row, column = origin[1] + self._tile.row(2 * i), origin[2] + self._tile.column(2 * i)
            self.pairs.apply_glu(part(gate, 2 * i), part(up, 2 * i), out, origin[0], row, column)

    @device
    def store_ragged(self, values: Registers, out: EpilogueParams, origin: Origin) -> None:
        """Store the rows before `out.m` without TMA, which would stop only at the tensor's edge."""
        for i in unrolled(self._tile.count // 2):
            row, column = origin[1] + self._tile.row(2 * i), origin[2] + self._tile.column(2 * i)
            self._aligned_pairs.store(part(values, 2 * i), out, origin[0], row, column)

    @device
    def _activate(self, values: Registers, words: Registers, out: EpilogueParams) -> None:
        for fragment in unrolled(self._tile.count // 4):
            bias = registers(2, self.pairs.value)
            if self._bias_words > 0:
                packed, unpacked = registers(self._bias_words, u32), registers(2, self._bias.value)
                self._shfl_idx(packed, words, 4 * fragment + quad_lane())
                self._bias.unpack(unpacked, packed)
                bias[0], bias[1] = unpacked[0], unpacked[1]
            for i in unrolled(4):
                values[4 * fragment + i] = self.pairs.activated(values[4 * fragment + i], bias[i & 1], out)

    @device
    def _add_residual(self, values: Registers, words: Registers, out: EpilogueParams) -> None:
        residual = registers(8, self._residual.value)
        for i in unrolled(self._vectors):
            self._residual.unpack(residual, part(words, 4 * i))
            for j in unrolled(8):
                values[8 * i + j] = self.pairs.with_residual(values[8 * i + j], residual[j], out)

    @property
    def _aligned_pairs(self) -> Epilogue:
        return Epilogue(replace(self.config, vector_width=2), 2)

    @property
    def _tile(self) -> Accumulator:
        return Accumulator(16, self.tma_store.columns)

    @property
    def _coalesced(self) -> bool:
        return self.config.coalesced

    @property
    def _bias_words(self) -> int:
        return self._bias.words if self._coalesced and self.config.bias is not None else 0

    @property
    def _vectors(self) -> int:
        return self._tile.count // 8 if self._coalesced and self.config.residual is not None else 0

    @property
    def _bias(self) -> Elements:
        assert self.config.bias is not None
        return Elements(self.config.bias, 2)

    @property
    def _residual(self) -> Elements:
        assert self.config.residual is not None
        return Elements(self.config.residual, 8)

    @property
    def _shfl_idx(self) -> Callable[[Registers, Registers, int], None]:
        return shfl("idx", self._bias_words)


@dataclass(frozen=True)
class SwapAbEpilogue(Static):
    """The epilogue of a warp's tile `C` under swap-AB, where a column of the tile is contiguous in the result.

    With `config.coalesced`, the result has a half type and takes vectors of 4. Each 16×8 fragment is then transposed
    in registers, so that a store fills whole sectors.
    """

    config: EpilogueConfig
    C: Accumulator

    @device
    def finish(self, acc: Registers, out: EpilogueParams, origin: Origin) -> None:
        (batch, m0, n0), words, sent = origin, registers(2, u32), registers(1, u32)
        for i in unrolled(0 if self._single.is_identity else self.C.count):
            self._single.apply(part(acc, i), out, batch, m0 + self.C.row(i), n0 + self.C.column(i))

        odd = lane() & 1
        row = i32(m0 + (8 * odd + 2 * (lane() & 2) if self._in_vectors else fragment_row()))
        column = i32(n0 + (fragment_row() if self._in_vectors else fragment_column()))
        first, rows, columns = opaque(at(out.result, batch, row, column)), i32(out.m - row), i32(out.n - column)
        for i in unrolled(self.C.count):
            slot = self.C.row_slot(i)
            down, across = 8 * (slot & 1) + self.C.row_step * (slot >> 1), self.C.column_offset(self.C.column_slot(i))
            address, inside = (
                first + across * out.result.strides[2] + down * self._one.elements.size,
                (down < rows) & (across < columns),
            )
            if not self._in_vectors:
                if inside:
                    self._one.store(address, part(acc, i))
            elif i & 3 == 0:
                self._four.pack(words, part(acc, i))
                upper, lower = movmatrix(words[0]), movmatrix(words[1])
                sent[0] = upper if odd else lower
                _shfl_bfly(sent, sent, 1)
                words[0], words[1] = sent[0] if odd else upper, lower if odd else sent[0]
                if inside:
                    self._four.put(address, words)

    @property
    def _in_vectors(self) -> bool:
        return self.config.coalesced

    @property
    def _single(self) -> Epilogue:
        return Epilogue(self.config, 1)

    @property
    def _one(self) -> AccumulatorStore:
        return AccumulatorStore(Elements(self.config.dtype), self.config.accumulator)

    @property
    def _four(self) -> Elements:
        return Elements(self.config.dtype, 4)


@dataclass(frozen=True)
class ClusterReduce(Static):
    """Split-K within a cluster. Warp w of the block of rank `w % splits` adds up the accumulators of every warp w."""

    dtype: DType
    count: int
    consumers: int

    @device
    def gather(self, acc: Registers, buffer: int, splits: int) -> bool:
        """Returns whether this warp then has the sums. The consumers must later call `sync.cluster_wait`.

        `buffer` is the pipeline's stages, which are free once every consumer has left its mainloop.
        """
        mine = i32(buffer + (warp() * self.count // 4 * LANES + lane()) * self._own.nbytes)
        sync.bar_sync(1, self.consumers * WARPGROUP)
        for i in unrolled(self.count // 4):
            self._published.store(mine + i * LANES * self._own.nbytes, part(acc, 4 * i))
        sync.cluster_sync()

        sums_here, partial = divide(warp(), splits)[1] == sync.cluster_rank(), registers(4, self._own.value)
        if sums_here:
            fill(acc, self.count, 0)
            for rank in range(splits):
                theirs = sync.mapa(mine, rank)
                for i in unrolled(self.count // 4):
                    self._remote.load(partial, theirs + i * LANES * self._own.nbytes)
                    for j in unrolled(4):
                        acc[4 * i + j] += partial[j]
        sync.cluster_arrive()
        return sums_here

    @property
    def _own(self) -> Elements:
        return Elements(self.dtype, 4, "shared")

    @property
    def _published(self) -> AccumulatorStore:
        return AccumulatorStore(self._own, self.dtype)

    @property
    def _remote(self) -> Elements:
        return Elements(self.dtype, 4, "shared::cluster")
