"""Reading lengths, positions and page tables on the device, and reporting bad ones. `checks` has the messages."""

from typing import Any, NamedTuple

from numba import cuda

from numbakern.attention.checks import Faults, LengthFaults
from numbakern.attention.params import Indices, PagedKV, SeqlenInfo
from numbakern.base import dtypes
from numbakern.compiler.language import Registers, at, device, i32, i64, part
from numbakern.ptx.arithmetic import divide
from numbakern.tiles.elements import Elements
from numbakern.tiles.status import report

_INT32, _INT64 = Elements(dtypes.INT32), Elements(dtypes.INT64)
_LARGEST = 2**31 - 1


class PageLookup(NamedTuple):
    """What it takes to find a key, and to report a page that does not exist."""

    paged_kv: PagedKV
    seqlens: SeqlenInfo
    faults: Faults


@device
def index_at(indices: Indices, row: int, column: int) -> int:
    """An entry as an int32. One that does not fit stays out of every range."""
    address = at(indices.array, row, column)
    if indices.is_int64:
        return i32(min(max(_INT64.read(address), -1), _LARGEST))
    return i32(_INT32.read(address))


@device
def exact_index_at(indices: Indices, row: int, column: int) -> int:
    """An entry as an int64, for checks and their messages."""
    address = at(indices.array, row, column)
    return _INT64.read(address) if indices.is_int64 else i64(_INT32.read(address))


@device
def find_page(paged_kv: PagedKV, batch: int, token: int) -> tuple[int, int, bool]:
    """The page that holds a sequence's token, its slot there, and whether that page exists."""
    entry, slot = divide(token, paged_kv.page_size)
    page = index_at(paged_kv.table, batch, entry)
    return page, slot, (page >= 0) & (page < paged_kv.pages)


@device
def fetch_page(words: Registers, paged_kv: PagedKV, batch: int, token: int) -> None:
    """The first half of `find_page`, which does not wait: it loads the entry's first and last int32."""
    address = at(paged_kv.table.array, batch, divide(token, paged_kv.page_size)[0])
    _INT32.fetch(words, address)
    _INT32.fetch(part(words, 1), address + 4 * paged_kv.table.is_int64)


@device
def fetched_page(words: Registers, paged_kv: PagedKV, token: int) -> tuple[int, int, bool]:
    """The second half of `find_page`."""
    fits = (words[1] == 0) | (paged_kv.table.is_int64 == 0)
    return words[0], divide(token, paged_kv.page_size)[1], fits & (words[0] >= 0) & (words[0] < paged_kv.pages)


@device
def report_page(seqlens: SeqlenInfo, paged_kv: PagedKV, faults: Faults, batch: int, key: int) -> None:
    """The page of this key does not exist. That is no fault if it lies before every query's window, as tiles do read
    such keys. Nor is it if the sequence's lengths are bad, which is the error to tell.
    """
    queries = exact_index_at(seqlens.q_lengths, batch, 0) if seqlens.q_lengths.array.address else i64(seqlens.seqlen_q)
    if faults.q.falls:  # the queries are packed
        queries = exact_index_at(seqlens.q_lengths, batch + 1, 0) - queries
    keys, entry = exact_index_at(seqlens.kv_lengths, batch, 0), divide(key, paged_kv.page_size)[0]
    sound = (queries > 0) & (queries <= seqlens.seqlen_q) & (keys <= seqlens.seqlen_k)
    if sound & ((entry + 1) * paged_kv.page_size > keys - queries - seqlens.window_left):
        report(faults.page, exact_index_at(paged_kv.table, batch, entry), paged_kv.pages - 1)


@device
def check_lengths(seqlens: SeqlenInfo, faults: Faults, thread: int, threads: int) -> None:
    """In each attention kernel, `threads` threads of every block call this, and divide the sequences among them."""
    if faults.q.out_of_range:
        entry = i32(cuda.blockIdx.x * threads + thread) if cuda.blockIdx.x * threads <= seqlens.batch else i32(-1)
        while (entry >= 0) & (entry < seqlens.batch + (faults.q.falls != 0)):
            check_entry(seqlens.q_lengths, entry, seqlens.seqlen_q, faults.q)
            if entry < seqlens.batch + (faults.kv.falls != 0):
                check_entry(seqlens.kv_lengths, entry, seqlens.seqlen_k, faults.kv)
            entry = i32(min(entry + cuda.gridDim.x * threads, seqlens.batch + 1))


@device
def check_entry(lengths: Indices, entry: int, room: int, faults: LengthFaults) -> None:
    if lengths.array.address:
        value = exact_index_at(lengths, entry, 0)
        if (value < 0) | (value > room):
            report(faults.out_of_range, value, room)
        elif faults.falls:
            before = exact_index_at(lengths, max(entry - 1, 0), 0)
            if (entry == 0) & (value != 0):
                report(faults.starts_late, value, 0)
            elif (value < before) & (before <= room):
                report(faults.falls, value, before)


def build_check_lengths(threads: int) -> Any:
    """The checks alone, for a call that has no queries or no keys."""

    @cuda.jit(launch_bounds=threads)
    def attention_check_lengths(seqlens: SeqlenInfo, paged_kv: PagedKV, faults: Faults) -> None:
        check_lengths(seqlens, faults, cuda.threadIdx.x, threads)
        batch = cuda.blockIdx.x * threads + cuda.threadIdx.x
        if (faults.page != 0) & (batch < seqlens.batch):
            for key in range(
                0, min(index_at(seqlens.kv_lengths, batch, 0), seqlens.seqlen_k), max(paged_kv.page_size, 1)
            ):
                if not find_page(paged_kv, batch, key)[2]:
                    report_page(seqlens, paged_kv, faults, batch, key)

    return attention_check_lengths
