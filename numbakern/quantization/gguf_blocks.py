"""Lossless conversion of GGUF's blocks to parts. Blocks mix scales with codes, so no wide load would be aligned."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbakern.quantization.formats import FORMATS, FP8_NAN, Field, Format
from numbakern.quantization.reference import pack, unpack
from numbakern.quantization.repacking import Bytes, as_records, deinterleave, in_pieces
from numbakern.quantization.scheme import Parts, Scheme

LAYOUTS = {name: format.gguf for name, format in FORMATS.items() if format.gguf} | {
    "mxfp4": (Field("scales", 1), Field("codes", 16, interleave=16)),
    "nvfp4": (Field("scales", 4), Field("codes", 32, interleave=8)),
}
"""A block of each format that GGUF has. Its mxfp4 and nvfp4 have the default groups, and no global scale."""

_SIX_BITS, _NIBBLES = "scales and zeros", "scale and zero nibbles"
_SCALE_BITS = {"low scales": 4, "high scales": 2}
_SCALE_BIAS = 32
"""It is taken from a 6-bit scale that is stored as its low and its high bits."""


def _block(format: Format) -> tuple[int, int]:
    """The elements and the bytes of a block."""
    sizes = {field.part: field.nbytes for field in LAYOUTS[format.name]}
    return sizes["codes"] * 8 // format.low_bits, sum(sizes.values())


def _bits(format: Format, field: Field) -> int:
    return {"codes": format.low_bits, "high_codes": format.high_bits, **_SCALE_BITS}[field.part]


def blocks_shape(scheme: Scheme) -> tuple[int, ...]:
    """The shape of the bytes, whose last axis holds one row's blocks."""
    format, (elements, nbytes) = scheme.format, _block(scheme.format)
    if scheme.group_size != format.group_size or scheme.shape[-1] % elements:
        raise ValueError(
            f"the array is {scheme}; GGUF needs groups of {format.group_size}, and rows of a multiple of {elements}"
        )
    return (*scheme.shape[:-1], scheme.shape[-1] // elements * nbytes)


def check(shape: tuple[int, ...], scheme: Scheme) -> None:
    """Raise unless bytes of this shape are flat or have the scheme's rows. A transposed shape has as many bytes."""
    wanted, format = blocks_shape(scheme), scheme.format
    purpose = f"for {format.name} of shape {scheme.shape}"
    if math.prod(shape) != math.prod(wanted):
        raise ValueError(f"data has {math.prod(shape)} bytes; expected {math.prod(wanted)} {purpose}")
    elements, nbytes = _block(format)
    by_block = (*wanted[:-1], scheme.shape[-1] // elements, nbytes)
    stacked_rows = min(len(shape), len(wanted)) <= 2 and shape[-1:] == wanted[-1:]
    if len(shape) != 1 and shape not in (wanted, by_block) and not stacked_rows:
        raise ValueError(
            f"data has shape {shape}; expected {wanted}, or flat bytes, {purpose}. "
            "Give the shape in NumPy's order, which is the reverse of a GGUF file's"
        )


def split(data: Bytes, scheme: Scheme) -> Parts:
    """The parts that `data` holds, as new arrays."""
    format, blocks = scheme.format, np.ascontiguousarray(data).reshape(-1, _block(scheme.format)[1])
    parts = Parts(*(spec and np.empty(*spec) for spec in scheme.specs))
    if format.global_scale:
        parts.global_scale[...] = 1

    def work(piece: slice) -> None:
        targets, start = {name: part[piece] for name, part in _by_block(parts, len(blocks)).items()}, 0
        for field in LAYOUTS[format.name]:
            raw = blocks[piece, start : start + field.nbytes]
            start += field.nbytes
            target = targets.setdefault(field.part, np.empty(raw.shape, np.uint8))
            copy = target if field.interleave == 1 else np.empty_like(target)
            as_records(copy)[...] = as_records(raw)
            if copy is not target:
                deinterleave(target, copy, _bits(format, field), field.interleave)
        _split_scales(targets)
        if format.global_scale:  # GGUF's e4m3 has no sign, and reads NaN's code as zero
            scales = targets["scales"]
            scales[scales == FP8_NAN] = 0
            scales &= 0x7F

    in_pieces(work, len(blocks), blocks.shape[1])
    return parts


def join(parts: Parts, scheme: Scheme) -> Bytes:
    format, shape = scheme.format, blocks_shape(scheme)
    if format.global_scale and not ((parts.global_scale == 1).all() and (parts.scales >= 0).all()):
        raise ValueError("the array has a global_scale, or scales that are NaN or negative; GGUF's nvfp4 holds neither")
    if not (count := math.prod(shape) // _block(format)[1]):
        return np.empty(shape, np.uint8)
    sources, fields = _by_block(parts, count), []
    for field in LAYOUTS[format.name]:
        raw = sources[field.part] if field.part in sources else _joined_scales(field.part, sources)
        if field.interleave > 1:
            raw = pack(unpack(raw, _bits(format, field)), _bits(format, field), field.interleave)
        fields.append(raw)
    return np.concatenate(fields, axis=1).reshape(shape)


def _by_block(parts: Parts, count: int) -> dict[str, Bytes]:
    """The bytes of each part, with a row for each block."""

    def rows(part: NDArray[Any]) -> Bytes:
        return np.ascontiguousarray(part, part.dtype.newbyteorder("=")).view(np.uint8).reshape(count, -1)

    return {name: rows(part) for name, part in parts._replace(global_scale=None)._asdict().items() if part is not None}


# q4_k and q5_k have eight scales and eight zeros of 6 bits. Bytes 0-3 hold the first four scales, and 4-7 the first
# four zeros. The other four of each have their top 2 bits above those, and their low 4 in a nibble of bytes 8-11.


def _split_scales(blocks: dict[str, Bytes]) -> None:
    """Give each scale and zero of a super-block a byte."""
    if _SIX_BITS in blocks:
        words = blocks[_SIX_BITS].view("<u4")
        for index, name in enumerate(("scales", "zeros")):
            first, target = words[:, index], blocks[name].view("<u4")
            target[:, 0] = first & 0x3F3F3F3F
            target[:, 1] = first >> 2 & 0x30303030 | words[:, 2] >> 4 * index & 0x0F0F0F0F
    elif _NIBBLES in blocks:
        blocks["scales"][...], blocks["zeros"][...] = blocks[_NIBBLES] & 15, blocks[_NIBBLES] >> 4
    elif "low scales" in blocks:
        low, high = blocks["low scales"].astype("<u2"), blocks["high scales"].astype("<u4")
        high = (high | high << 12) & 0x000F000F
        low, high = (low | low << 4) & 0x0F0F, (high << 4 | high << 10) & 0x30303030
        blocks["scales"][...] = (low.view(np.uint8) | high.view(np.uint8)) - _SCALE_BIAS


def _joined_scales(part: str, blocks: dict[str, Bytes]) -> Bytes:
    scales = blocks["scales"]
    if part in _SCALE_BITS:
        biased = scales + _SCALE_BIAS
        return pack(biased & 15 if part == "low scales" else biased >> 4, _SCALE_BITS[part])
    zeros = blocks["zeros"]
    if part == _NIBBLES:
        return scales | zeros << np.uint8(4)
    firsts = [values[:, :4] | values[:, 4:] >> 4 << 6 for values in (scales, zeros)]
    return np.hstack([*firsts, scales[:, 4:] & 15 | zeros[:, 4:] << 4])
