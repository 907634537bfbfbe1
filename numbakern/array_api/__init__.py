"""The array API standard, 2025.12, on `nk.Array`. It is what `x.__array_namespace__()` returns.

NumPy's main namespace follows the standard, and its functions run our definitions when they are given an `Array`. So
most names here are NumPy's own. The others make an array from nothing, or have another signature in the standard.
"""

import typing as _typing

import numpy as _np

from numbakern.array_api import fft, linalg
from numbakern.array_api.creation import arange, asarray, eye, from_dlpack, linspace
from numbakern.array_api.functions import argsort, clip, matmul, sort, vecdot
from numbakern.array_api.inspection import DTYPES as _DTYPES
from numbakern.array_api.inspection import __array_namespace_info__, finfo, iinfo, isdtype
from numbakern.base.version import __version__
from numbakern.call.creation import empty, full, ones, zeros

__array_api_version__ = "2025.12"

_NUMPYS = """
e inf nan newaxis pi
empty_like full_like meshgrid ones_like tril triu zeros_like astype can_cast result_type
abs acos acosh add asin asinh atan atan2 atanh bitwise_and bitwise_invert bitwise_left_shift bitwise_or
bitwise_right_shift bitwise_xor ceil conj copysign cos cosh divide equal exp expm1 floor floor_divide greater
greater_equal hypot imag isfinite isinf isnan less less_equal log log10 log1p log2 logaddexp logical_and logical_not
logical_or logical_xor maximum minimum multiply negative nextafter not_equal positive pow real reciprocal remainder
round sign signbit sin sinh sqrt square subtract tan tanh trunc
take take_along_axis matrix_transpose tensordot
broadcast_arrays broadcast_shapes broadcast_to concat expand_dims flip moveaxis permute_dims repeat reshape roll squeeze
stack tile unstack
argmax argmin count_nonzero nonzero searchsorted where isin unique_all unique_counts unique_inverse unique_values
cumulative_prod cumulative_sum max mean min prod std sum var all any diff
"""
_BEYOND_THE_STANDARD = """
cumprod cumsum einsum isclose median nanargmax nanargmin nancumprod nancumsum nanmax nanmean nanmedian nanmin nanprod
nanquantile nanstd nansum nanvar pad quantile transpose
"""
"""xarray and scikit-learn look for these in an array's namespace."""

_NAMES = {name: getattr(_np, name) for name in (_NUMPYS + _BEYOND_THE_STANDARD).split()} | _DTYPES
globals().update(_NAMES)

__all__ = ["__array_api_version__", "__array_namespace_info__", "__version__", "fft", "linalg"]
__all__ += ["arange", "asarray", "empty", "eye", "from_dlpack", "full", "linspace", "ones", "zeros"]
__all__ += ["argsort", "clip", "finfo", "iinfo", "isdtype", "matmul", "sort", "vecdot"]
__all__ += list(_NAMES)

if _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> _typing.Any: ...
