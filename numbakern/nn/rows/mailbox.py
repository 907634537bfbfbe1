"""How the blocks of a cluster tell each other the summaries of their pieces, through shared memory alone."""

from dataclasses import dataclass

from numba import cuda

from numbakern.base.dtypes import DType
from numbakern.call.view import VECTOR_BYTES
from numbakern.compiler.language import Static, device, i32, part, registers, reinterpret, u32, unrolled
from numbakern.nn.rows.plans import SUMMARY_FIELDS
from numbakern.nn.rows.statistics import Summary
from numbakern.ptx import mbarrier
from numbakern.ptx.sync import cluster_arrive, cluster_wait
from numbakern.tiles.teams import Teams, place


@dataclass(frozen=True)
class Mailbox(Static):
    """At its `address` is a barrier, and from the next vector on a summary for each team and piece.

    A block waits for all its mail, so none is sent to a block that has gone.
    """

    dtype: DType

    @property
    def summary_bytes(self) -> int:
        return SUMMARY_FIELDS * self.dtype.itemsize

    @property
    def _real(self) -> type:
        return self.dtype.type

    @device
    def open(self, address: int, teams: Teams, pieces: int) -> None:
        """Early on, so that `exchange` finds every block ready."""
        if cuda.threadIdx.x == 0:
            mbarrier.init(address, 1)
            mbarrier.arrive_expect_tx(address, teams.per_block * pieces * self.summary_bytes)
            mbarrier.fence_init()
        cluster_arrive()

    @device
    def exchange(self, address: int, own: Summary, teams: Teams, piece: int, pieces: int) -> int:
        """The address of the summaries of all the pieces of this team's row."""
        team, peer = place(teams)
        first = i32(address + VECTOR_BYTES + team * pieces * self.summary_bytes)
        words = registers(self.summary_bytes // 4, u32)
        fields = reinterpret(words, self._real)
        fields[0], fields[1], fields[2], fields[3] = own
        cluster_wait()
        while peer < pieces:
            for i in unrolled(self.summary_bytes // VECTOR_BYTES):
                mbarrier.st_async(
                    first + piece * self.summary_bytes + i * VECTOR_BYTES, part(words, 4 * i), address, peer
                )
            peer = i32(peer + teams.size)
        mbarrier.wait(address, 0)
        return first
