"""The definition of each format in NumPy. The kernels give the same bits, so every rounding here is deliberate."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numbakern.base.dtypes import FLOAT16, FLOAT32, FLOAT64, INT8, UINT8, DType
from numbakern.base.integers import round_up
from numbakern.quantization import formats
from numbakern.quantization.formats import SUPER_BLOCK, Format
from numbakern.quantization.scheme import Parts, Scheme

Values = NDArray[Any]
f32 = np.float32


def pack(codes: NDArray[Any], bits: int, interleave: int = 1) -> NDArray[np.uint8]:
    """Pack codes of 1, 2 or 4 bits along the last axis, low bits first, padded with zeros. See `formats.Field`."""
    per_byte, lines = 8 // bits, codes.shape[:-1]
    padded = np.zeros((*lines, round_up(codes.shape[-1], per_byte * interleave)), np.uint8)
    padded[..., : codes.shape[-1]] = codes
    nbytes = padded.shape[-1] // per_byte
    planes = padded.reshape(*lines, nbytes // interleave, per_byte, interleave)
    packed = planes[..., 0, :].copy()
    for plane in range(1, per_byte):
        packed |= planes[..., plane, :] << plane * bits
    return packed.reshape(*lines, nbytes)


def unpack(packed: NDArray[Any], bits: int, interleave: int = 1) -> NDArray[np.uint8]:
    """The inverse of `pack`, with the padding."""
    lines, nbytes = packed.shape[:-1], packed.shape[-1]
    chunks = packed.reshape(*lines, nbytes // interleave, interleave)
    planes = [chunks >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return np.stack(planes, axis=-2).reshape(*lines, nbytes * 8 // bits)


class _Groups:
    """Moves between one value for each element, laid out as `Scheme.stack`, and one for each group."""

    def __init__(self, scheme: Scheme, is_data: Any = True) -> None:
        self.extents, self.group, self.is_data = scheme.stack[1:], scheme.group, is_data

    def sizes(self) -> Values:
        """The elements of each group that are not padding, or 1 if there are none."""
        is_data = np.broadcast_to(self.is_data, np.broadcast_shapes(np.shape(self.is_data), (1, *self.extents)))
        return np.maximum(self.reduce(np.add, is_data, np.int64), 1)

    def reduce(self, combine: np.ufunc, values: Values, dtype: Any = None) -> Values:
        for axis in (1, 0):
            starts = np.arange(0, self.extents[axis], self.group[axis])
            values = combine.reduceat(values, starts, axis=axis + 1, dtype=dtype)
        return values

    def broadcast(self, values: Values) -> Values:
        """The result broadcasts against the elements."""
        for axis in (0, 1):
            if values.shape[axis + 1] not in (1, self.extents[axis]):
                values = values.take(np.arange(self.extents[axis]) // self.group[axis], axis=axis + 1)
        return values

    def absmax(self, x: Values) -> Values:
        return self.reduce(np.maximum, np.abs(x))

    def divide(self, x: Values, scales: Values) -> Values:
        """The quotients, which are zeros where the scale is zero or not finite."""
        divisors = self.broadcast(scales.astype(f32))
        return np.divide(x, divisors, out=np.zeros_like(x), where=np.isfinite(divisors) & (divisors != 0))


class _Fit(NamedTuple):
    """What a rule finds. Levels are not yet rounded to codes."""

    levels: Values
    scales: Values
    zeros: Values | None = None
    global_scale: Values | None = None


def _finite(scales: Values, dtype: DType = FLOAT32) -> Values:
    """The scales in `dtype`, with one and the same NaN for every scale that is not finite there."""
    rounded = scales.astype(dtype)
    return np.where(np.isfinite(rounded), rounded, np.asarray(np.nan, dtype))


def _absmax_scale(absmax: Values, largest: int, dtype: DType = FLOAT32) -> Values:
    scales = _finite(absmax / f32(largest), dtype)
    if dtype == FLOAT32:
        bits = scales.view(np.uint32)
        bits += (bits < formats.COARSE_SCALE_BITS) & (absmax > 0)
        bits -= np.isinf(scales * f32(largest))  # the largest code must stay finite
    return scales


def _absmax(x: Values, format: Format, groups: _Groups, threshold: float) -> _Fit:
    absmax = groups.absmax(x)
    if format.rule == "floored absmax":
        absmax[absmax == 0] = formats.ABSMAX_OF_ZEROS
    scales = _absmax_scale(absmax, format.largest, format.scale)
    return _Fit(groups.divide(x, scales), scales)


def _range(x: Values, format: Format, groups: _Groups, threshold: float) -> _Fit:
    above, below = (np.abs(np.maximum(groups.reduce(np.maximum, side), 0)) for side in (x, -x))
    scales = _finite((above + below) / f32(format.largest), format.scale)
    zeros = np.where(scales > 0, np.minimum(np.rint(below / scales.astype(f32)), format.largest), 0)
    return _Fit(np.rint(groups.divide(x, scales)) + groups.broadcast(zeros), scales, zeros)


def _two_levels(x: Values, format: Format, groups: _Groups, threshold: float) -> _Fit:
    absmax = groups.absmax(x)
    global_scale = _absmax_scale(absmax.max(axis=(1, 2), keepdims=True), format.largest * formats.LARGEST_E4M3)
    wanted = np.where(global_scale == 0, 0, absmax / f32(format.largest) / global_scale)
    scales = _finite(np.minimum(wanted, formats.LARGEST_E4M3), format.scale)
    return _Fit(groups.divide(x, scales.astype(f32) * global_scale), scales, global_scale=global_scale)


def _power_of_two(x: Values, format: Format, groups: _Groups, threshold: float) -> _Fit:
    absmax = groups.absmax(x)
    exponents = np.maximum((absmax.view(np.int32) >> 23) - formats.E2M1_EXPONENT, 0)  # biased, as e8m0's are
    scales = np.where(np.isfinite(absmax), exponents, 255).astype(np.uint8).view(format.scale)
    return _Fit(groups.divide(x, scales), scales)


def _mean(x: Values, format: Format, groups: _Groups, threshold: float) -> _Fit:
    scales = _finite(groups.reduce(np.add, np.abs(x), np.float64) / groups.sizes())
    x = np.where(groups.broadcast(np.isnan(scales)), 0, x)
    if format.bits == 1:
        return _Fit(np.where(x >= 0, f32(1), f32(-1)), scales)
    return _Fit(np.where(np.abs(x) < groups.broadcast(f32(threshold) * scales), 0, np.sign(x)), scales)


def _times_inverse(x: Values, scales: Values, groups: _Groups) -> Values:
    """GGUF multiplies by the inverse of the scale as it was before it was rounded to float16."""
    inverses = groups.broadcast(f32(1) / scales)
    return np.where(np.isfinite(inverses), x * inverses, 0)


def _gguf_absmax(x: Values, format: Format, groups: _Groups, threshold: float) -> _Fit:
    scales = _finite(groups.absmax(x) / f32(format.largest))
    levels = _times_inverse(x, scales, groups)
    return _Fit(np.trunc(levels + np.copysign(np.float64(0.5), levels)), scales)


def _gguf_extreme(x: Values, format: Format, groups: _Groups, threshold: float) -> _Fit:
    blocks = x.reshape(*x.shape[:2], -1, format.gguf_block)
    extremes = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=-1, keepdims=True), axis=-1)[..., 0]
    scales = _finite(extremes / f32(format.largest))
    return _Fit(np.trunc(_times_inverse(x, scales, groups) + f32(format.bias + 0.5)) - format.bias, scales)


def _gguf_range(x: Values, format: Format, groups: _Groups, threshold: float) -> _Fit:
    least = groups.reduce(np.minimum, x)
    least = np.where(groups.reduce(np.logical_or, np.signbit(x)), -np.abs(least), least)  # -0 is less than 0
    scales = _finite(np.abs(groups.reduce(np.maximum, x) - least) / f32(format.largest))
    levels = np.trunc(_times_inverse(x - groups.broadcast(least), scales, groups) + f32(0.5))
    return _Fit(levels, scales, np.where(np.isnan(scales), 0, least))


_RULES: dict[str | None, Callable[[Values, Format, _Groups, float], _Fit]] = {
    "absmax": _absmax,
    "floored absmax": _absmax,
    "range": _range,
    "two levels": _two_levels,
    "power of two": _power_of_two,
    "mean": _mean,
    "gguf absmax": _gguf_absmax,
    "gguf extreme": _gguf_extreme,
    "gguf range": _gguf_range,
}


def _codes(levels: Values, format: Format) -> Values:
    """The nearest codes, with ties to even, saturating."""
    if format.code == UINT8:
        codes = np.clip((np.rint(levels) + format.bias) / format.gain, 0, 2**format.bits - 1).astype(np.uint8)
    else:
        clipped = np.clip(np.rint(levels) if format.code == INT8 else levels, -format.largest, format.largest)
        codes = clipped.astype(format.code)
    return codes if format.bits == 8 else pack(codes.view(np.uint8), format.bits)


def _at_fixed_scale(x: Values, scheme: Scheme, scale: np.float32) -> Parts:
    with np.errstate(all="ignore"):
        codes = _codes(np.asarray(x, f32) / scale, scheme.format)
    codes.view(np.uint8)[np.isnan(x)] = formats.FP8_NAN
    return Parts(codes, np.full(scheme.specs.scales.shape, scale))


def _check_magnitude(x: Values, format: Format, may_be_tiny: bool) -> None:
    """Raise if the largest finite magnitude is too small for the format, or too large for float32."""
    if least := format.least_absmax(x.dtype):
        magnitudes = np.abs(x if x.dtype == FLOAT64 else np.asarray(x, f32))
        absmax = magnitudes.max(initial=0, where=np.isfinite(magnitudes))
        if 0 < absmax < least and not may_be_tiny:
            raise ValueError(formats.TOO_SMALL)
        if np.isinf(f32(absmax)):
            raise ValueError(formats.TOO_LARGE)


def _check_float16_scales(x: Values, fit: _Fit, groups: _Groups) -> None:
    """Raise if a group of finite values has a scale or a minimum beyond float16."""
    lost = ~np.isfinite(fit.scales.astype(FLOAT16))
    if fit.zeros is not None:
        lost |= ~np.isfinite(fit.zeros.astype(FLOAT16))
    if lost.any() and np.isfinite(groups.absmax(x)[lost]).any():
        raise ValueError(formats.TOO_LARGE)


def check_row_counts(row_counts: Values, rows: int) -> None:
    for value in row_counts[(row_counts < 0) | (row_counts > rows)][:1]:
        raise ValueError(f"quantize: {formats.BAD_ROW_COUNT.format(value=value, limit=rows)}")


def data_rows(row_counts: Values, rows: int) -> NDArray[np.bool_]:
    """Whether each row lies before its matrix's count, in the shape (..., rows, 1)."""
    check_row_counts(row_counts, rows)
    return (np.arange(rows) < row_counts[..., None])[..., None]


def quantize(
    x: Values,
    scheme: Scheme,
    threshold: float = formats.DEFAULT_THRESHOLD,
    scale: float | None = None,
    may_be_tiny: bool = False,
    row_counts: Values | None = None,
) -> Parts:
    """The parts of `x`, which is first rounded to float32."""
    is_data: Any = True
    if row_counts is not None:
        is_data = data_rows(row_counts, x.shape[-2])
        x, is_data = np.where(is_data, x, np.zeros((), x.dtype)), is_data.reshape(*scheme.stack[:2], 1)
    if not x.size:
        return Parts(*(spec and np.zeros(*spec) for spec in scheme.specs))
    format = scheme.format
    if scale is not None:
        return _at_fixed_scale(x, scheme, f32(scale))
    with np.errstate(all="ignore"):
        _check_magnitude(x, format, may_be_tiny)
        x, groups = np.asarray(x, f32).reshape(scheme.stack), _Groups(scheme, is_data)
        fit = _RULES[format.rule](x, format, groups, threshold)
        if format.scale == FLOAT16:
            _check_float16_scales(x, fit, groups)
        found = Parts(_codes(fit.levels, format), *fit[1:])
        pairs = zip(found, scheme.specs, strict=True)
        return Parts(*(spec and part.astype(spec.dtype, copy=False).reshape(spec.shape) for part, spec in pairs))


def _levels(parts: Parts, scheme: Scheme) -> Values:
    format, codes, columns = scheme.format, parts.codes, scheme.shape[-1]
    if format.bits < 8:
        codes = unpack(codes, format.low_bits)[..., :columns]
        if format.high_bits:
            codes |= unpack(parts.high_codes, format.high_bits)[..., :columns] << format.low_bits
    if format.codebook:
        codes = np.array(formats.IQ4_LEVELS, INT8).take(codes)
    levels = codes.view(format.code).astype(f32).reshape(scheme.stack)
    return levels * f32(format.gain) - f32(format.bias) if format.bias else levels


def dequantize(parts: Parts, scheme: Scheme) -> Values:
    """The values, in float32."""
    if not parts.codes.size:
        return np.zeros(scheme.shape, f32)
    format, groups = scheme.format, _Groups(scheme)
    with np.errstate(all="ignore"):
        levels, scales = _levels(parts, scheme), parts.scales.astype(f32).reshape(scheme.groups)
        zeros: Any = format.zeros and parts.zeros.astype(f32).reshape(scheme.groups)
        if format.global_scale:
            scales *= np.reshape(parts.global_scale, (-1, 1, 1))
        if format.block_scales:
            factors = parts.block_scales.astype(f32).reshape(*scheme.stack[:2], -1, format.block_scales)
            factors = factors.repeat(SUPER_BLOCK // scheme.group[1], axis=2)
            scales *= factors[..., 0]
            if format.zeros:
                zeros *= -factors[..., 1]
        if format.zeros == "point":
            levels -= groups.broadcast(zeros)
        levels *= groups.broadcast(scales)
        if format.zeros not in (None, "point"):
            levels += groups.broadcast(zeros)
    return levels.reshape(scheme.shape)
