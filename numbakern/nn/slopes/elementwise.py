"""An activation's slope, as an elementwise kernel: times a cotangent, or beside the activation itself."""

from typing import Any

from numbakern.base import dtypes
from numbakern.compiler.language import device
from numbakern.inline.elementwise_kernel import elementwise_kernel
from numbakern.tiles.activations import activation_function
from numbakern.tiles.slopes import times_slope


def build(config: Any) -> Any:
    name, forward = config.operation
    dtype = dtypes.computed_as(config.sources[0].given)
    function, sloped, one = activation_function(name, dtype), times_slope(name, dtype), dtype.type(1)
    if forward:
        return elementwise_kernel(config, device(lambda x, residual: (function(x) + residual, sloped(x, one))))
    return elementwise_kernel(config, sloped)
