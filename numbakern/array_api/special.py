"""The ufuncs of `scipy.special`, which SciPy looks for in a namespace. Given an `Array`, they are lent.

Without them SciPy would copy the array to the host, with no warning, even where CuPy has the function.
"""

import inspect
import sys

import numpy as np

_PORTABLE = ("rel_entr", "xlogy")
"""SciPy can compute these with the standard's elementwise functions."""


def __getattr__(name: str) -> np.ufunc:
    found = inspect.unwrap(getattr(sys.modules.get("scipy.special"), name))
    if not isinstance(found, np.ufunc) or name in _PORTABLE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return found
