"""Integer weights as GPTQ and AWQ pack them, as parts. All of it runs on the host.

Both hold a matrix transposed, (K, N), in int32 words, with `value = (code - zero_point) * scale` for each group of K.

    GPTQ    `qweight` is packed along K and `qzeros` along N, each as a stream of bits, low bits first
    AWQ     both are packed along N, and a word's nibbles hold the columns 0, 2, 4, 6, 1, 3, 5, 7
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numbakern.base.dtypes import FLOATS, INT32, INTEGERS, UINT32, require_dtype
from numbakern.base.integers import ceil_div
from numbakern.compiler import host
from numbakern.quantization.formats import FORMATS, SYMMETRIC, GroupSize
from numbakern.quantization.repacking import Bytes, in_pieces, transpose_nibbles
from numbakern.quantization.scheme import Parts, Scheme, scheme_for

Words = NDArray[np.uint32]
Indices = NDArray[Any]

_GPTQ_BITS, _GPTQ_FORMATS = (2, 3, 4, 8), ("gptq", "gptq_v2")
_AWQ_NIBBLES = np.array([0, 4, 1, 5, 2, 6, 3, 7])
"""The nibble of a word in which each of its eight columns lies."""


class Weight(NamedTuple):
    scheme: Scheme
    parts: Parts
    column_order: Indices | None = None


def from_gptq(
    qweight: Any, qzeros: Any, scales: Any, g_idx: Any, bits: int, group_size: int | None, checkpoint_format: str
) -> Weight:
    if bits not in _GPTQ_BITS:
        raise ValueError(f"bits is {bits!r}; expected one of {_GPTQ_BITS}")
    if checkpoint_format not in _GPTQ_FORMATS:
        raise ValueError(f"checkpoint_format is {checkpoint_format!r}; expected one of {', '.join(_GPTQ_FORMATS)}")
    qweight, qzeros, (groups, n) = as_words("qweight", qweight), as_words("qzeros", qzeros), _scales_shape(scales)
    k = len(qweight) * 32 // bits if g_idx is None else g_idx.size
    _require_shape("qweight", qweight, (ceil_div(k * bits, 32), n), scales)
    _require_shape("qzeros", qzeros, (groups, ceil_div(n * bits, 32)), scales)
    group, order = grouping(k, groups, group_size, g_idx)

    # The first format stores each zero point less 1. Its writers subtract from whole words, so a 0 borrows.
    less_one, by_words = checkpoint_format == "gptq", bits != 3
    if less_one and by_words:
        qzeros = qzeros + np.uint32(0xFFFFFFFF // (2**bits - 1))
    zeros = (fields(qzeros.T, np.arange(n), bits) + (less_one and not by_words)) & 2**bits - 1
    return integer_weight(repacked(qweight, k, bits, order), k, bits, scales.T, zeros, group, order)


def from_awq(qweight: Any, qzeros: Any, scales: Any, group_size: int | None) -> Weight:
    qweight, qzeros, (groups, n) = as_words("qweight", qweight), as_words("qzeros", qzeros), _scales_shape(scales)
    k = len(qweight)
    if k % 8 or n % 8:
        raise ValueError(f"the matrix is {n} by {k}; expected multiples of 8")
    _require_shape("qweight", qweight, (k, n // 8), scales)
    _require_shape("qzeros", qzeros, (groups, n // 8), scales)

    codes = np.empty((n, k // 8), np.uint32)

    def along_k(band: slice) -> None:
        words = qweight.reshape(k // 8, 8, n // 8)[band].copy()
        host.for_each(transpose_nibbles, len(words), words)
        for column, nibble in enumerate(_AWQ_NIBBLES):
            host.copy_transposed(codes[column::8, band], words[:, nibble])

    in_pieces(along_k, k // 8, 4 * n, multiple=32)
    word, nibble = np.arange(n) // 8, _AWQ_NIBBLES[np.arange(n) % 8]
    zeros = fields(qzeros.T, 8 * word + nibble, 4)
    return integer_weight(codes, k, 4, scales.T, zeros, grouping(k, groups, group_size)[0])


def integer_weight(
    words: Words, k: int, bits: int, scales: Any, zeros: Any, group: GroupSize, order: Indices | None = None
) -> Weight:
    """The cheapest format that holds the values exactly. Each row of `words` has codes of 4 bits, or 8 if need be."""
    codes: Bytes = np.ascontiguousarray(words.view(np.uint8)[..., : k if bits > 4 else ceil_div(k, 2)])
    is_half = bits <= 4 and scales.dtype == np.float16
    zeros, scales = (
        np.array(zeros, np.uint8, order="C"),
        np.array(scales, np.float16 if is_half else np.float32, order="C"),
    )
    with np.errstate(over="ignore"):
        halves = scales.astype(np.float16)
    if bits > 4 and (zeros == 128).all():
        codes ^= 0x80
        format, parts = FORMATS["int8"], Parts(codes.view(np.int8), scales)
    elif bits > 4 or not (is_half or np.array_equal(halves, scales, equal_nan=True)):
        format, parts = FORMATS["uint8" if bits > 4 else "uint4"], Parts(codes, scales, zeros)
    elif (zeros == SYMMETRIC["int4"].bias).all():
        format, parts = SYMMETRIC["int4"], Parts(codes, halves)
    else:
        format, parts = FORMATS["int4"], Parts(codes, halves, zeros)
    scheme = scheme_for(format, (*codes.shape[:-1], k), group, "the weight")
    scheme.check(parts)
    return Weight(scheme, parts, order)


def fields(words: Words, positions: Indices, bits: int) -> Words:
    """The fields with these numbers, of the streams of bits that run down the columns of `words`."""
    word, shift = np.divmod(positions * bits, 32)
    found, shift = words[word], shift.astype(np.uint32)[:, None]
    found >>= shift
    if 32 % bits:
        found |= words[np.minimum(word + 1, len(words) - 1)] << 32 - shift
    found &= 2**bits - 1
    return found


def repacked(words: Words, k: int, bits: int, order: Indices | None) -> Words:
    """A row for each stream of bits down a column, with its codes put in `order`, and widened to 4 or 8 bits."""
    wide, positions = 4 if bits <= 4 else 8, np.arange(k) if order is None else order
    result = np.empty((words.shape[1], ceil_div(k * wide, 32)), np.uint32)
    source, target = np.divmod(positions.astype(np.int64) * bits, 32), np.divmod(np.arange(k) * wide, 32)
    moves = np.stack([*source, *target, np.full(k, bits)], axis=1)

    def work(columns: slice) -> None:
        # A vectorized loop leaves at least one element to scalar code, so one more column spares it a whole round.
        given = words[:, columns]
        slab = moved = np.empty((len(words), given.shape[1] + 1), np.uint32)
        if given.strides[0] == given.itemsize:
            host.copy_transposed(slab[:, :-1], given.T)
        else:
            slab[:, :-1] = given
        if bits != wide or order is not None:
            moved = np.zeros((result.shape[1], slab.shape[1]), np.uint32)
            host.for_each(_move_field, k, moved, slab, moves)
        host.copy_transposed(result[columns], moved[:, :-1])

    in_pieces(work, len(result), result[:1].nbytes, multiple=128)
    return result


def _move_field(i: int, result: Any, words: Any, moves: Any) -> None:
    """A field of 3 bits may run on into the next word."""
    source, shift, target, place = moves[i, 0], np.uint32(moves[i, 1] & 31), moves[i, 2], np.uint32(moves[i, 3] & 31)
    mask, rest = np.uint32((1 << (moves[i, 4] & 15)) - 1), np.uint32(32 - moves[i, 1] & 31)
    columns = min(result.shape[1], words.shape[1])  # they are equal, but this rules out the checks of `n`
    for n in range(columns):
        result[target, n] |= np.uint32((words[source, n] >> shift & mask) << place)
    if shift + moves[i, 4] > 32:
        for n in range(columns):
            result[target, n] |= np.uint32((words[source + 1, n] << rest & mask) << place)


def grouping(k: int, groups: int, group_size: int | None, g_idx: Any = None) -> tuple[int, Indices | None]:
    """A group's length and, for activation order, the order of the columns in which each group's are neighbours."""
    if g_idx is None:
        return group_length(k, groups, [] if group_size is None else [k if group_size == -1 else group_size]), None
    require_dtype("g_idx", g_idx.dtype, INTEGERS)
    order, length = np.argsort(g_idx, axis=None, kind="stable").astype(np.int32), max(int((g_idx == 0).sum()), 1)
    if g_idx.shape != (k,) or ceil_div(k, length) != groups or (g_idx[order] != np.arange(k) // length).any():
        raise ValueError(f"g_idx is {g_idx}; expected {groups} groups of equal length, of which the last may be short")
    return length, None if (order == np.arange(k)).all() else order


def group_length(extent: int, groups: int, stated: Iterable[int] = ()) -> int:
    """Of the `stated` lengths the one that cuts `extent` into so many groups. With none, an even or a usual one."""
    if groups == 1:
        return max(extent, 1)
    lengths = set(stated) or {2**i for i in range(31)} | (
        {extent // groups} if groups and not extent % groups else set()
    )
    fitting = sorted(length for length in lengths if length > 0 and ceil_div(extent, length) == groups)
    if len(fitting) != 1:
        choice = f"one of {fitting}" if fitting else "a length that gives so many"
        raise ValueError(f"{extent} elements have {groups} scales; expected a group_size that is {choice}")
    return fitting[0]


def as_words(name: str, array: Any) -> Words:
    require_dtype(name, array.dtype, (INT32, UINT32))
    if array.ndim != 2:
        raise ValueError(f"{name} has shape {array.shape}; expected two axes")
    return array.view(np.uint32)


def _scales_shape(scales: Any) -> tuple[int, int]:
    require_dtype("scales", scales.dtype, FLOATS)
    if scales.ndim != 2 or not scales.size:
        raise ValueError(f"scales has shape {scales.shape}; expected (groups, N), with at least one of each")
    return scales.shape


def _require_shape(name: str, array: Any, shape: tuple[int, int], scales: Any) -> None:
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}; expected {shape}, as scales has shape {scales.shape}")
