"""`arange` as an elementwise function: `y[i] = first + i * (second - first)`, rounded at each step as NumPy's is.

The position `i` is an element's address in a view with a stride of one byte, less the view's own address.
"""

from typing import Any

from numbakern.base import dtypes
from numbakern.compiler.language import device
from numbakern.inline.elementwise_kernel import elementwise_kernel
from numbakern.inline.plans import ElementwiseConfig
from numbakern.ptx import exact


def build(config: ElementwiseConfig) -> Any:
    dtype = config.sources[-1].given
    cast, integers = dtype.type, dtype.kind != "f"
    multiply = exact.multiply_float64 if dtype == dtypes.FLOAT64 else exact.multiply

    @device
    def term(address: int, origin: int, first: Any, second: Any) -> Any:
        i = address - origin
        if integers:
            return first + i * (second - first)
        return first if i == 0 else second if i == 1 else first + multiply(cast(i), second - first)

    return elementwise_kernel(config, term)
