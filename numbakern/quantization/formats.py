"""Every format, as data. In each one an element's value is `level(code) * scale + minimum`, in float32."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import ml_dtypes
import numpy as np

from numbakern.base.dtypes import FLOAT16, FLOAT32, FLOAT64, FP8_E4M3, FP8_E5M2, INT8, UINT8, DType
from numbakern.base.stable_ids import stable_ids

GroupSize = int | tuple[int, int] | Literal["row", "tensor"]

E2M1, E8M0 = np.dtype(ml_dtypes.float4_e2m1fn), np.dtype(ml_dtypes.float8_e8m0fnu)

SUPER_BLOCK = 256
"""The elements that share a K-quant's `block_scales`."""

IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
"""The codebook of GGUF's non-linear 4-bit types."""


@stable_ids(interleave="span")
class Field(NamedTuple):
    """A range of bytes in a GGUF block, and the part that it holds."""

    part: str
    nbytes: int
    interleave: int = 1
    """So many neighbouring codes under 8 bits take the low bits of a byte each, before the next take higher bits."""


@dataclass(frozen=True)
class Format:
    name: str
    bits: int
    """The bits of one code. Of 3, 5 or 6, the low 2 or 4 are in `codes` and the rest in `high_codes`."""
    code: DType
    """What the bits of a code spell: an unsigned integer, an int8, or a small float. Or what the `codebook` holds."""
    scale: DType
    group_size: GroupSize
    """The default group."""
    rule: str | None
    """The name of the way in which `quantize` finds scales and codes. None if the format can only be read."""
    largest: int = 0
    """The level to which the rule maps a group's largest magnitude, or its range."""
    bias: int = 0
    gain: int = 1
    """An unsigned code's level is `gain * code - bias`."""
    zeros: Literal["point", "minimum", "scaled minimum"] | None = None
    """What `zeros` holds: a uint8 that takes the plane of `bias`, the float16 minimum, or a uint8 that gives the
    minimum when it is multiplied by minus the second of the `block_scales`."""
    global_scale: bool = False
    """Whether each matrix has a float32 that multiplies its scales."""
    block_scales: int = 0
    """How many float16 each `SUPER_BLOCK` has. The first multiplies its scales."""
    gguf: tuple[Field, ...] = field(default=(), repr=False)
    """The layout of a block, if the format is GGUF's own."""
    codebook: bool = False
    """Whether a code is an index into `IQ4_LEVELS`."""

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def low_bits(self) -> int:
        """The bits of each code that are in `codes`."""
        return 1 << self.bits.bit_length() - 1

    @property
    def high_bits(self) -> int:
        """The bits of each code that are in `high_codes`."""
        return self.bits - self.low_bits

    @property
    def has_zeros(self) -> bool:
        return self.zeros is not None

    @property
    def has_zero_points(self) -> bool:
        return self.zeros == "point"

    @property
    def codes_dtype(self) -> DType:
        return self.code if self.bits == 8 else UINT8

    @property
    def zeros_dtype(self) -> DType:
        return FLOAT16 if self.zeros == "minimum" else UINT8

    @property
    def scale_bytes(self) -> int:
        return self.scale.itemsize

    @property
    def zeros_bytes(self) -> int:
        return self.zeros_dtype.itemsize

    @property
    def gguf_block(self) -> int:
        """The elements of a GGUF block."""
        return SUPER_BLOCK if self.block_scales else 32

    def least_absmax(self, dtype: DType) -> float:
        """The largest finite magnitude of an array of `dtype` must reach this, unless it is 0.

        Below it, even the largest float16 scale would have fewer significant bits than a code, an e8m0 scale would
        stop at its least value, and a float64 would lose digits as it is rounded to float32.
        """
        if self.scale == FLOAT16:
            return 2.0**-10 if self.bits == 8 else 2.0**-16
        return 2.0**-125 if self.scale == E8M0 else 2.0**-126 if dtype == FLOAT64 else 0.0


def _small_block(name: str, bits: int, rule: str | None, *, largest: int = 0, bias: int = 0) -> Format:
    """One of GGUF's 4-bit and 5-bit types for 32 elements. Those with no bias have a minimum."""
    fields = [Field("scales", 2)]
    fields += [] if bias else [Field("zeros", 2)]
    fields += [Field("high_codes", 4)] if bits == 5 else []
    layout = (*fields, Field("codes", 16, interleave=16))
    return Format(name, bits, UINT8, FLOAT16, 32, rule, largest, bias, zeros=None if bias else "minimum", gguf=layout)


def _super_block(name: str, bits: int) -> Format:
    """GGUF's 4-bit or 5-bit K-quant."""
    high = [Field("high_codes", 32, interleave=32)] if bits == 5 else []
    layout = (Field("block_scales", 4), Field("scales and zeros", 12), *high, Field("codes", 128, interleave=32))
    return Format(name, bits, UINT8, UINT8, 32, None, zeros="scaled minimum", block_scales=2, gguf=layout)


_Q8_0 = (Field("scales", 2), Field("codes", 32))
_Q2_K = (Field("scale and zero nibbles", 16), Field("codes", 64, interleave=32), Field("block_scales", 4))
_Q3_K = (
    Field("high_codes", 32, interleave=32),
    Field("codes", 64, interleave=32),
    Field("low scales", 8, interleave=8),
    Field("high scales", 4, interleave=4),
    Field("block_scales", 2),
)
_IQ4_NL = (Field("scales", 2), Field("codes", 16, interleave=16))
_IQ4_XS = (
    Field("block_scales", 2),
    Field("high scales", 2),
    Field("low scales", 4),
    Field("codes", 128, interleave=16),
)
_Q6_K = (
    Field("codes", 128, interleave=64),
    Field("high_codes", 64, interleave=32),
    Field("scales", 16),
    Field("block_scales", 2),
)

FORMATS = {
    format.name: format
    for format in (
        Format("int8", 8, INT8, FLOAT32, "row", "absmax", 127),
        Format("int4", 4, UINT8, FLOAT16, 32, "range", 15, zeros="point"),
        Format("fp8_e4m3", 8, FP8_E4M3, FLOAT32, "row", "floored absmax", 448),
        Format("fp8_e5m2", 8, FP8_E5M2, FLOAT32, "row", "floored absmax", 57344),
        Format("nvfp4", 4, E2M1, FP8_E4M3, 16, "two levels", 6, global_scale=True),
        Format("mxfp4", 4, E2M1, E8M0, 32, "power of two", 6),
        Format("ternary", 2, UINT8, FLOAT32, "tensor", "mean", bias=1),
        Format("binary", 1, UINT8, FLOAT32, "tensor", "mean", bias=1, gain=2),
        Format("q8_0", 8, INT8, FLOAT16, 32, "gguf absmax", 127, gguf=_Q8_0),
        _small_block("q4_0", 4, "gguf extreme", largest=-8, bias=8),
        _small_block("q4_1", 4, "gguf range", largest=15),
        _small_block("q5_0", 5, None, bias=16),
        _small_block("q5_1", 5, None),
        Format("q2_k", 2, UINT8, UINT8, 16, None, zeros="scaled minimum", block_scales=2, gguf=_Q2_K),
        Format("q3_k", 3, UINT8, INT8, 16, None, bias=4, block_scales=1, gguf=_Q3_K),
        _super_block("q4_k", 4),
        _super_block("q5_k", 5),
        Format("q6_k", 6, UINT8, INT8, 16, None, bias=32, block_scales=1, gguf=_Q6_K),
        Format("iq4_nl", 4, INT8, FLOAT16, 32, None, gguf=_IQ4_NL, codebook=True),
        Format("iq4_xs", 4, INT8, INT8, 32, None, block_scales=1, gguf=_IQ4_XS, codebook=True),
        Format("uint4", 4, UINT8, FLOAT32, 32, None, 15, zeros="point"),
        Format("uint8", 8, UINT8, FLOAT32, 32, None, 255, zeros="point"),
    )
}

SYMMETRIC = {"int4": replace(FORMATS["int4"], rule="absmax", largest=7, bias=8, zeros=None)}
"""What `symmetric=True` selects, for the formats that have both kinds."""

ABSMAX_OF_ZEROS = np.float32(1e-10)
"""What the rule "floored absmax" takes for a group of zeros, so that no scale is 0."""
COARSE_SCALE_BITS = 256
"""A float32 scale whose bits are below this is so coarse that it is rounded up, lest it cut off its group's values."""
_REMEDY = "Scale x by a constant first. Within float32's range, int8, fp8_e4m3, fp8_e5m2 and nvfp4 take any values"
TOO_SMALL = f"all of x is too small for this format, whose scales would underflow. {_REMEDY}"
TOO_LARGE = f"x holds a value that is too large for this format, whose scale would overflow. {_REMEDY}"
BAD_ROW_COUNT = "row_counts holds {value}; expected values from 0 to {limit}, the rows of a matrix of x"
LARGEST_E4M3 = 448
FP8_NAN = 0x7F
"""The code that stands for every NaN, in both fp8 formats."""
E2M1_EXPONENT = 2
"""The exponent of the largest e2m1 value."""
DEFAULT_THRESHOLD = 0.5


def format_named(name: Any, symmetric: Any = None) -> Format:
    """Read the arguments `format` and `symmetric`."""
    if not isinstance(name, str):
        raise TypeError(f"format is {name!r}; expected the name of one: {', '.join(FORMATS)}")
    if name not in FORMATS:
        raise ValueError(f"format is {name!r}; expected one of {', '.join(FORMATS)}")
    format = FORMATS[name]
    if symmetric is None:
        return format
    if not isinstance(symmetric, bool | np.bool_):
        raise TypeError(f"symmetric is {symmetric!r}; expected True, False or None")
    if symmetric and name in SYMMETRIC:
        return SYMMETRIC[name]
    if symmetric != (format.zeros is None):
        raise ValueError(f"symmetric is {symmetric}; expected {not symmetric}, which {name} always is")
    return format
