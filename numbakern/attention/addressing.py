"""How this family's kernels find a token's row, and read lengths, pages and positions."""

from typing import NamedTuple

from numbakern.base import dtypes
from numbakern.compiler.language import Registers, device, i32, i64, part
from numbakern.compiler.parameters import I32, I64, Address
from numbakern.ptx.arithmetic import divide
from numbakern.tiles.elements import Elements

_NARROW, _WIDE = Elements(dtypes.INT32), Elements(dtypes.INT64)
_LARGEST = 2**31 - 1


class Heads(NamedTuple):
    """An array of (batch, heads, tokens, ...), with strides in bytes. An axis of length 1 has the stride 0."""

    address: Address
    batch_stride: I64
    head_stride: I64
    token_stride: I64


class Indices(NamedTuple):
    """A vector or a matrix of int32 or int64. The address is 0 if it was not given."""

    address: Address
    row_stride: I64
    column_stride: I64
    wide: I32


class Pages(NamedTuple):
    table: Indices
    size: I32
    total: I32


@device
def row_of(array: Heads, batch: int, head: int, token: int) -> int:
    return array.address + batch * array.batch_stride + head * array.head_stride + token * array.token_stride


@device
def index_at(indices: Indices, row: int, column: int) -> int:
    """As an int32. One that does not fit stays out of every range."""
    address = indices.address + row * indices.row_stride + column * indices.column_stride
    if indices.wide:
        return i32(min(max(_WIDE.read(address), -1), _LARGEST))
    return i32(_NARROW.read(address))


@device
def exact_index_at(indices: Indices, row: int, column: int) -> int:
    """As an int64, for checks and their messages."""
    address = indices.address + row * indices.row_stride + column * indices.column_stride
    return _WIDE.read(address) if indices.wide else i64(_NARROW.read(address))


@device
def clamp(value: int, least: int, most: int) -> int:
    return max(min(i32(value), i32(most)), i32(least))


@device
def find_page(pages: Pages, batch: int, token: int) -> tuple[int, int, bool]:
    """The page that holds a sequence's token, its slot there, and whether that page exists."""
    entry, slot = divide(token, pages.size)
    page = index_at(pages.table, batch, entry)
    return page, slot, (page >= 0) & (page < pages.total)


@device
def fetch_page(words: Registers, pages: Pages, batch: int, token: int) -> None:
    """The first half of `find_page`, which does not wait: it loads the entry's first and last int32."""
    table = pages.table
    address = table.address + batch * table.row_stride + divide(token, pages.size)[0] * table.column_stride
    _NARROW.fetch(words, address)
    _NARROW.fetch(part(words, 1), address + 4 * table.wide)


@device
def fetched_page(words: Registers, pages: Pages, token: int) -> tuple[int, int, bool]:
    """The second half."""
    fits = (words[1] == 0) | (pages.table.wide == 0)
    return words[0], divide(token, pages.size)[1], fits & (words[0] >= 0) & (words[0] < pages.total)
