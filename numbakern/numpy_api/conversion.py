"""An `Array` as lists, as a file, and as text with NumPy's keywords."""

from typing import Any

import numpy as np

from numbakern.arrays.protocols import implements
from numbakern.call.creation import asnumpy
from numbakern.runtime.array import Array, register
from numbakern.runtime.printing import shown


def tolist(x: Array) -> Any:
    """The elements as nested lists of Python scalars. This waits for the GPU.

    >>> nk.asarray([[1, 2], [3, 4]]).tolist()
    [[1, 2], [3, 4]]
    """
    return asnumpy(x).tolist()


def tofile(x: Array, file: Any, /, sep: str = "", format: str = "%s") -> None:
    """Write the elements in C order, as bytes or as text between `sep`s. This waits for the GPU.

    >>> nk.arange(3.0).tofile("values.bin")
    >>> np.fromfile("values.bin")
    array([0., 1., 2.])
    """
    asnumpy(x).tofile(file, sep, format)


def _array2string(a: Array, **keywords: Any) -> str:
    return np.array2string(shown(a, keywords.get("threshold"), keywords.get("edgeitems")), **keywords)


implements(np.array2string, _array2string)
implements(np.array_str, lambda a, **keywords: np.array_str(shown(a), **keywords))
implements(np.array_repr, lambda arr, **keywords: np.array_repr(shown(arr), **keywords))
register(tolist=tolist, tofile=tofile)
