"""Scalar arguments, and their place in promotion."""

from typing import Any

import numpy as np

from numbakern.base import dtypes, options
from numbakern.base.dtypes import DType
from numbakern.call.runtime_scalars import SCALARS

Kind = DType | type
"""A dtype, or the type of a Python scalar, which is weak as in NumPy 2: it has a kind but no precision."""


def is_scalar(value: Any) -> bool:
    """Inside `capture` a 0-d array is no scalar, since it could change before a replay."""
    if type(value) is np.ndarray:
        return not value.ndim and options.current.get().capture is None
    return isinstance(value, SCALARS)


def kind_of(name: str, value: Any) -> Kind:
    if isinstance(value, np.generic | np.ndarray | bool):
        return dtypes.as_dtype(name, np.asarray(value).dtype, dtypes.NUMBERS)
    return next(kind for kind in (int, float, complex) if isinstance(value, kind))


def promote(*kinds: Kind) -> DType:
    """NumPy's promotion, in which a weak scalar counts only if it is of a higher kind than every array."""
    strong = [kind for kind in kinds if not isinstance(kind, type)]
    weak = [kind() for kind in kinds if isinstance(kind, type)]
    if not strong:
        return np.result_type(*weak)
    common = dtypes.promote(*strong)
    if common == dtypes.BFLOAT16:
        return dtypes.COMPLEX64 if any(isinstance(value, complex) for value in weak) else common
    return np.result_type(common, *weak)
