"""An `Array` as text. NumPy formats it, from only the elements that are shown."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbakern.runtime.strided import Strided


def shown(x: Strided, threshold: Any = None, edgeitems: Any = None) -> NDArray[Any]:
    """A NumPy array that prints as `x` would. Of an array that is summarized, it holds only the edges."""
    settings = np.get_printoptions()
    threshold = settings["threshold"] if threshold is None else threshold
    edge = max(settings["edgeitems"] if edgeitems is None else edgeitems, 1)
    shape: list[int] = []
    strides, kept = [], []
    for extent, stride in zip(x.shape, x.strides, strict=True):
        cut = x.size > threshold and extent > 2 * edge
        shape += [2, edge] if cut else [extent]  # a long axis becomes its two ends
        strides += [(extent - edge) * stride, stride] if cut else [stride]
        kept.append(2 * edge if cut else extent)
    edges = np.asarray(x._derive(0, tuple(shape), tuple(strides), x.dtype)).reshape(kept)
    # NumPy counts the far edge from the end, and takes the name and the shape that it prints from the class.
    return edges.view(type("Array", (np.ndarray,), {"shape": x.shape, "size": x.size}))
