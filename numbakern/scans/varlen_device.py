"""Sequences in a kernel: addresses and loads of tokens, their bounds, the check of `cu_seqlens`, and the padding."""

from dataclasses import dataclass
from typing import Annotated, Any

from numba import cuda

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.compiler.language import Registers, Static, device, i32, i64, part, registers, u32, unrolled
from numbakern.compiler.parameters import Address
from numbakern.ptx import memory
from numbakern.ptx.arithmetic import mad_wide, opaque
from numbakern.ptx.bits import load_word
from numbakern.ptx.memory import store_if
from numbakern.scans.varlen import MOST_PADDED, PADDING_BLOCKS, THREADS, TokenRows, TokenTensor, Varlen
from numbakern.tiles import status
from numbakern.tiles.elements import Elements, fill

_INT32, _INT64 = Elements(dtypes.INT32), Elements(dtypes.INT64)
_store_vector, _store_half = memory.store("global", 16), memory.store("global", 2)
_load_half = load_word(2)


@device
def token_at(tensor: TokenTensor, batch: int, token: int, head: int, channel: int) -> int:
    """The address of one element."""
    row = mad_wide(tensor.address + batch * tensor.batch_stride, token, tensor.token_stride)
    return row + head * tensor.head_stride + channel * tensor.channel_stride


@dataclass(frozen=True)
class Column(Static):
    """A thread's `count` elements of one array for one chunk, `spacing` tokens apart."""

    dtype: DType
    count: int
    spacing: int

    @property
    def words(self) -> int:
        return self.count * self._one.words

    @device
    def fetch(self, words: Registers, address: int, stride: int, token: int, last: int) -> None:
        """Start the loads. Past the `last` token they read that again."""
        for i in unrolled(self.count):
            clamped = min(i32(token + i * self.spacing), last)
            self._fetch_one(words, i, mad_wide(address, clamped, stride))

    @device
    def fetch_inside(self, words: Registers, address: int, stride: int, token: int) -> None:
        """`fetch` where no token is past the last, in half the instructions."""
        at = mad_wide(address, token, stride)
        for i in unrolled(self.count):
            self._fetch_one(words, i, at)
            at = opaque(at + i64(stride) * self.spacing)

    @device
    def value(self, words: Registers, index: int) -> float:
        values = registers(1, self._one.value)
        self._one.unpack(values, part(words, index * self._one.words))
        return values[0]

    @device
    def store(self, address: int, value: float, wanted: bool) -> None:
        values, words = registers(1, self._one.value), registers(self._one.words, u32)
        values[0] = value
        self._one.pack(words, values)
        self._store_if(address, words, wanted)

    @device
    def _fetch_one(self, words: Registers, index: int, address: int) -> None:
        if self._one.size == 2:
            words[index] = _load_half(address)
        else:
            self._one.fetch(part(words, index * self._one.words), address)

    @property
    def _one(self) -> Elements:
        return Elements(self.dtype)

    @property
    def _store_if(self) -> Any:
        return store_if(self.dtype.itemsize)


@device
def read_index(address: int, is_int64: int) -> int:
    return _INT64.read(address) if is_int64 else i64(_INT32.read(address))


@device
def _entry(varlen: Varlen, index: int) -> int:
    return read_index(varlen.cu_seqlens + index * varlen.stride, varlen.is_int64)


@device
def read_cu_seqlens(varlen: Varlen, index: int) -> int:
    """Entry `index` of `cu_seqlens`. It is clamped to the time axis, since a kernel runs on after a fault."""
    return i32(min(max(_entry(varlen, index), 0), varlen.length))


@device
def sequence_bounds(varlen: Varlen, sequence: int) -> tuple[int, int, int]:
    """The sequence's row of the batch, its first token, and its length. Its row of the state is `sequence` itself."""
    if varlen.cu_seqlens == 0:
        return i32(sequence), i32(0), varlen.length
    start = read_cu_seqlens(varlen, sequence)
    return i32(0), start, i32(max(read_cu_seqlens(varlen, sequence + 1) - start, 0))


@device
def _padding_thread() -> tuple[int, int]:
    """The thread's number among those that check and pad, and their count."""
    threads = i64(cuda.blockDim.x)
    return cuda.blockIdx.x * threads + cuda.threadIdx.x, min(i64(cuda.gridDim.x), PADDING_BLOCKS) * threads


@device
def fault_at(varlen: Varlen, index: int) -> tuple[int, int, int]:
    """The arguments of `status.report` for one entry. The first is 0 if the entry is valid."""
    value, faults = _entry(varlen, index), varlen.faults
    if index == 0:
        return faults.start if value else 0, value, 0
    before = _entry(varlen, index - 1)
    if value < before:
        return faults.order, value, before
    return faults.end if value > varlen.length else 0, value, i64(varlen.length)


@device
def zero_padding(varlen: Varlen, rows: TokenRows) -> None:
    first = read_cu_seqlens(varlen, varlen.sequences) * rows.nbytes
    (thread, threads), end = _padding_thread(), varlen.length * rows.nbytes
    size, zeros, plane = 2 if (rows.address | rows.nbytes) & 15 else 16, registers(4, u32), i32(0)
    fill(zeros, 4, 0)
    while plane < rows.planes:
        offset = first + thread * size
        while offset < end:
            if size == 16:
                _store_vector(rows.address + plane * end + offset, zeros)
            else:
                _store_half(rows.address + plane * end + offset, zeros)
            offset += threads * size
        plane = i32(plane + 1)


@device
def check_and_pad(varlen: Varlen) -> None:
    """Every thread of an op's kernel starts with this, so that a packed call needs no further launch.

    A thread that finds a bad entry of `cu_seqlens` reports the first one, so that the error does not depend on timing.
    """
    if varlen.faults.start and cuda.blockIdx.x < PADDING_BLOCKS:
        index, threads = _padding_thread()
        while index <= varlen.sequences:
            if fault_at(varlen, index)[0]:
                first = i64(0)
                while first < index and fault_at(varlen, first)[0] == 0:
                    first += 1
                fault, value, limit = fault_at(varlen, first)
                status.report(fault, value, limit)
                break
            index += threads
        zero_padding(varlen, varlen.result)


def build_padding(_: None) -> Any:
    @cuda.jit(launch_bounds=THREADS)
    def pad_tokens(varlen: Varlen, arrays: Annotated[tuple[TokenRows, ...], (TokenRows,) * MOST_PADDED]) -> None:
        """Check `cu_seqlens`, and zero the padding of several arrays at once."""
        check_and_pad(varlen)
        for i in unrolled(MOST_PADDED):
            zero_padding(varlen, arrays[i])

    return pad_tokens


def build_reversal(_: None) -> Any:
    @cuda.jit(launch_bounds=THREADS)
    def mirror_boundaries(result: Address, varlen: Varlen) -> None:
        """result = length - cu_seqlens[::-1]"""
        index = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
        if index <= varlen.sequences:
            from_end = varlen.length - read_cu_seqlens(varlen, varlen.sequences - index)
            _INT32.write(result + index * _INT32.size, from_end)

    return mirror_boundaries
