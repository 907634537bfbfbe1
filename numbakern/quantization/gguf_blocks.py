"""Lossless conversion of GGUF's blocks to parts. Blocks mix scales with codes, so no wide load would be aligned."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbakern.quantization.formats import Field, Format
from numbakern.quantization.reference import pack, unpack
from numbakern.quantization.scheme import Parts, Scheme

Bytes = NDArray[np.uint8]

_JOINT = "scales and zeros"


def blocks_shape(scheme: Scheme) -> tuple[int, ...]:
    """The shape of the bytes, whose last axis holds one row's blocks."""
    format = scheme.format
    return (*scheme.shape[:-1], scheme.shape[-1] // format.gguf_block * sum(field.nbytes for field in format.gguf))


def check(shape: tuple[int, ...], scheme: Scheme) -> None:
    """Raise unless bytes of this shape are flat or have the scheme's rows. A transposed shape has as many bytes."""
    wanted, format = blocks_shape(scheme), scheme.format
    purpose = f"for {format.name} of shape {scheme.shape}"
    if math.prod(shape) != math.prod(wanted):
        raise ValueError(f"data has {math.prod(shape)} bytes; expected {math.prod(wanted)} {purpose}")
    by_block = (*wanted[:-1], scheme.shape[-1] // format.gguf_block, sum(field.nbytes for field in format.gguf))
    stacked_rows = min(len(shape), len(wanted)) <= 2 and shape[-1:] == wanted[-1:]
    if len(shape) != 1 and shape not in (wanted, by_block) and not stacked_rows:
        raise ValueError(
            f"data has shape {shape}; expected {wanted}, or flat bytes, {purpose}. "
            "Give the shape in NumPy's order, which is the reverse of a GGUF file's"
        )


def split(data: Bytes, scheme: Scheme) -> Parts:
    """The parts that `data` holds, as new arrays."""
    format, start = scheme.format, 0
    blocks = data.reshape(-1, sum(field.nbytes for field in format.gguf))
    found: dict[str, Bytes] = {}
    for field in format.gguf:
        raw = blocks[:, start : start + field.nbytes]
        start += field.nbytes
        if field.part == _JOINT:
            found["scales"], found["zeros"] = _split_six_bits(raw)
        else:
            found[field.part] = raw if field.interleave == 1 else _repacked(raw, format, field, field.interleave, 1)
    specs = scheme.specs._asdict()
    return Parts(
        **{
            name: np.array(raw, order="C").view(specs[name].dtype).reshape(specs[name].shape)
            for name, raw in found.items()
        }
    )


def join(parts: Parts, scheme: Scheme) -> Bytes:
    format = scheme.format
    count = math.prod(scheme.shape) // format.gguf_block

    def by_block(part: NDArray[Any], nbytes: int) -> Bytes:
        return np.ascontiguousarray(part, part.dtype.newbyteorder("<")).view(np.uint8).reshape(count, nbytes)

    fields = []
    for field in format.gguf:
        if field.part == _JOINT:
            fields.append(_join_six_bits(by_block(parts.scales, 8), by_block(parts.zeros, 8)))
        else:
            raw = by_block(getattr(parts, field.part), field.nbytes)
            fields.append(raw if field.interleave == 1 else _repacked(raw, format, field, 1, field.interleave))
    return np.concatenate(fields, axis=1).reshape(blocks_shape(scheme))


def _repacked(raw: Bytes, format: Format, field: Field, old: int, new: int) -> Bytes:
    bits = format.low_bits if field.part == "codes" else format.high_bits
    return pack(unpack(raw, bits, old), bits, new)


# A K-quant has eight scales and eight zeros of 6 bits. Bytes 0-3 hold the first four scales and bytes 4-7 the first
# four zeros. The other four of each have their top 2 bits above those, and their low 4 in a nibble of bytes 8-11.


def _split_six_bits(raw: Bytes) -> list[Bytes]:
    firsts, nibbles = (raw[:, :4], raw[:, 4:8]), (raw[:, 8:] & 15, raw[:, 8:] >> 4)
    return [np.hstack([first & 63, first >> 6 << 4 | low]) for first, low in zip(firsts, nibbles, strict=True)]


def _join_six_bits(scales: Bytes, zeros: Bytes) -> Bytes:
    firsts = [values[:, :4] | values[:, 4:] >> 4 << 6 for values in (scales, zeros)]
    return np.hstack([*firsts, scales[:, 4:] & 15 | zeros[:, 4:] << 4])
