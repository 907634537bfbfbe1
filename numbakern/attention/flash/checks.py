"""Reporting bad lengths, `cu_seqlens` and pages from the device. `values` has the rules and the messages.

Each attention kernel calls these beside its own work. The kernel here serves a call that has no keys to attend to.
"""

from typing import Any, NamedTuple

from numba import cuda

from numbakern.attention.addressing import Indices, Pages, exact_index_at
from numbakern.attention.flash.sequences import Sequences
from numbakern.compiler.language import device, i32, i64
from numbakern.compiler.parameters import Address
from numbakern.ptx.arithmetic import divide
from numbakern.tiles.status import report


class LengthFaults(NamedTuple):
    out_of_range: Address
    starts_late: Address
    falls: Address
    """The last two are 0 unless the sequences are packed."""


class Faults(NamedTuple):
    q: LengthFaults
    kv: LengthFaults
    page: Address


@device
def check_lengths(sequences: Sequences, faults: Faults, thread: int, threads: int) -> None:
    """By `threads` threads of every block, which share the sequences out."""
    if faults.q.out_of_range:
        entry = i32(cuda.blockIdx.x * threads + thread) if cuda.blockIdx.x * threads <= sequences.batch else i32(-1)
        while (entry >= 0) & (entry < sequences.batch + (faults.q.falls != 0)):
            _check_entry(sequences.q_lengths, entry, sequences.queries, faults.q)
            _check_entry(sequences.kv_lengths, entry, sequences.keys, faults.kv)
            entry = i32(min(entry + cuda.gridDim.x * threads, sequences.batch + 1))


@device
def _check_entry(lengths: Indices, entry: int, room: int, faults: LengthFaults) -> None:
    if lengths.address:
        value = exact_index_at(lengths, entry, 0)
        if (value < 0) | (value > room):
            report(faults.out_of_range, value, room)
        elif faults.falls:
            before = exact_index_at(lengths, max(entry - 1, 0), 0)
            if (entry == 0) & (value != 0):
                report(faults.starts_late, value, 0)
            elif (value < before) & (before <= room):
                report(faults.falls, value, before)


@device
def report_page(sequences: Sequences, pages: Pages, faults: Faults, batch: int, key: int) -> None:
    """The page of this key does not exist. That is no fault if it lies before every query's window, as tiles do read
    such keys. Nor is it if the sequence's lengths are bad, which is the error to tell.
    """
    queries = exact_index_at(sequences.q_lengths, batch, 0) if sequences.q_lengths.address else i64(sequences.queries)
    keys, entry = exact_index_at(sequences.kv_lengths, batch, 0), divide(key, pages.size)[0]
    sound = (queries > 0) & (queries <= sequences.queries) & (keys <= sequences.keys)
    if sound & ((entry + 1) * pages.size > keys - queries - sequences.left):
        report(faults.page, exact_index_at(pages.table, batch, entry), pages.total - 1)


def build(threads: int) -> Any:
    @cuda.jit(launch_bounds=threads)
    def attention_checks(sequences: Sequences, pages: Pages, faults: Faults) -> None:
        check_lengths(sequences, faults, cuda.threadIdx.x, threads)
        batch = cuda.blockIdx.x * threads + cuda.threadIdx.x
        if (faults.page != 0) & (batch < sequences.batch):  # there are no pages at all
            keys = exact_index_at(sequences.kv_lengths, batch, 0)
            if (keys > 0) & (keys <= sequences.keys):
                report_page(sequences, pages, faults, batch, keys - 1)

    return attention_checks
