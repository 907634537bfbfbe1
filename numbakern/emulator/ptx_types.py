"""PTX's types as NumPy holds them. Floats narrower than 32 bits are carried as their bits."""

from typing import Any

import ml_dtypes
import numpy as np

from numbakern.emulator.parser import number

Array = np.ndarray[Any, np.dtype[Any]]

WARP = 32
WARPGROUP = 128
POISON = 0xFF
"""The byte that fills whatever has no defined value. It makes a NaN in every float format."""

INTEGERS = tuple(f"{sign}{bits}" for sign in "bus" for bits in (8, 16, 32, 64))
FLOATS = ("f16", "f16x2", "bf16", "bf16x2", "f32", "f64")

DTYPES: dict[str, np.dtype[Any]] = {
    **{kind: np.dtype(f"{'i' if kind[0] == 's' else 'u'}{int(kind[1:]) // 8}") for kind in INTEGERS},
    **dict.fromkeys(("e4m3", "e5m2"), np.dtype(np.uint8)),
    **dict.fromkeys(("f16", "bf16", "e4m3x2", "e5m2x2"), np.dtype(np.uint16)),
    **dict.fromkeys(("f16x2", "bf16x2", "tf32"), np.dtype(np.uint32)),
    "f32": np.dtype(np.float32),
    "f64": np.dtype(np.float64),
    "pred": np.dtype(np.bool_),
}
TYPE_NAMES = frozenset(DTYPES) | {"s4", "u4", "s2", "u2"}

FLOAT_FORMATS: dict[str, np.dtype[Any]] = {
    "e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "e5m2": np.dtype(ml_dtypes.float8_e5m2),
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f32": np.dtype(np.float32),
    "f64": np.dtype(np.float64),
}

UNITS: dict[int, np.dtype[Any]] = {
    size: np.dtype(f"u{size}" if size <= 8 else f"V{size}") for size in (1, 2, 4, 8, 16, 32)
}
"""An opaque dtype for each size of access."""

TF32_BITS = np.uint32(0xFFFFE000)

_TABLES = {
    kind: np.arange(256, dtype=np.uint8).view(FLOAT_FORMATS[kind]).astype(np.float32) for kind in ("e4m3", "e5m2")
}


def element(kind: str) -> str:
    """The type of each half of a packed pair, or the type itself."""
    return kind.removesuffix("x2")


def bit_count(kind: str) -> int:
    return 8 * DTYPES[kind].itemsize


def unsigned(kind: str) -> str:
    """The unsigned type of the same size."""
    return f"u{bit_count(kind)}"


def poisoned(shape: int | tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """A new array with no defined value."""
    values = np.zeros(shape, dtype)
    if dtype.kind != "b":
        values.view(np.uint8).fill(POISON)
    return values


def widen(bits: Array, kind: str) -> Array:
    """The numbers that `bits` hold as elements of type `kind`, low ones first. Narrow floats become float32."""
    if kind in _TABLES:
        return _TABLES[kind].take(bits.view(np.uint8))
    if kind in ("f16", "bf16"):
        return bits.view(FLOAT_FORMATS[kind]).astype(np.float32)
    if kind == "tf32":
        return (bits.view(np.uint32) & TF32_BITS).view(np.float32)
    if kind in ("s4", "u4"):
        pairs = bits.view(DTYPES[kind[0] + "8"])
        return np.stack([pairs << 4 >> 4, pairs >> 4], axis=-1).reshape(*pairs.shape[:-1], -1)
    return bits.view(DTYPES[kind])


def literal(text: str, kind: str) -> Array:
    """The value of a constant as type `kind`, in an array of one element."""
    dtype, prefix = DTYPES[kind], text[:2].lower()
    if (prefix, dtype.itemsize) in (("0f", 4), ("0d", 8)):
        return np.array([int(text[2:], 16)], UNITS[dtype.itemsize]).view(dtype)
    value = number(text)
    if dtype.kind in "fb":
        return np.array([value], dtype)
    if isinstance(value, float):
        return np.array([value], FLOAT_FORMATS.get(kind, f"f{dtype.itemsize}")).view(dtype)
    return np.array([value % (1 << bit_count(kind))], UNITS[dtype.itemsize]).view(dtype)
