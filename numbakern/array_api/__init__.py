"""The array API standard, 2025.12, on `nk.Array`. It is what `x.__array_namespace__()` returns.

NumPy's main namespace follows the standard, and its functions run our definitions when they are given an `Array`. So
most names here are NumPy's own. The others make an array from nothing, or have another signature in the standard.
"""

import typing as _typing

import numpy as _np

from numbakern.array_api import fft, linalg, special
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
imag real round take take_along_axis matrix_transpose tensordot
broadcast_arrays broadcast_shapes broadcast_to concat expand_dims flip moveaxis permute_dims repeat reshape roll squeeze
stack tile unstack
argmax argmin count_nonzero nonzero searchsorted where isin unique_all unique_counts unique_inverse unique_values
cumulative_prod cumulative_sum max mean min prod std sum var all any diff
"""
_UFUNCS = [name for name, value in vars(_np).items() if isinstance(value, _np.ufunc) and not value.signature]
_BEYOND_THE_STANDARD = """
angle cross cumprod cumsum einsum fix gradient isclose iscomplex isreal lib median nanargmax nanargmin nancumprod
nancumsum nanmax nanmean nanmedian nanmin nanprod nanquantile nanstd nansum nanvar pad quantile transpose
"""
"""xarray and scikit-learn look for these in an array's namespace, and for the ufuncs under NumPy's names."""

_NAMES = {name: getattr(_np, name) for name in (*_NUMPYS.split(), *_UFUNCS, *_BEYOND_THE_STANDARD.split())} | _DTYPES
globals().update(_NAMES)

__all__ = ["__array_api_version__", "__array_namespace_info__", "__version__", "fft", "linalg", "special"]
__all__ += ["arange", "asarray", "empty", "eye", "from_dlpack", "full", "linspace", "ones", "zeros"]
__all__ += ["argsort", "clip", "finfo", "iinfo", "isdtype", "matmul", "sort", "vecdot"]
__all__ += list(_NAMES)

if _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> _typing.Any: ...
